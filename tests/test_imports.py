"""trio is imported only when it is used, and its private names may change."""

import subprocess
import sys

import pytest


def run(program):
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout.splitlines(), child.stderr.splitlines()


def test_a_program_on_asyncio_never_imports_trio():
    output, _ = run("""
import sys, anyio, loopgroup, loopgroup._cli.main, loopgroup.asgi

async def echo(stream):
    async for chunk in stream:
        await stream.send(chunk)

async def main():
    group = loopgroup.current_group()
    async with group.create_task_group() as tasks:
        server = await tasks.start(group.serve_tcp, echo)
        async with await group.connect_tcp("127.0.0.1", server.port) as stream:
            await stream.send(b"x")
            print(await stream.receive())
        group.dump_tasks()
        await group.run(anyio.to_thread.run_sync, loopgroup.LoopLocal(int).get)
        with anyio.move_on_after(0.01):
            await group.run(anyio.sleep_forever)
        tasks.cancel_scope.cancel()

anyio.run(main, backend="loopgroup")
print("TrioStream" in dir(loopgroup), "trio" in sys.modules)
print(issubclass(loopgroup.TrioStream, sys.modules["trio"].abc.HalfCloseableStream))
""")
    assert output == ["b'x'", "True False", "True"]


def test_hashlib_waits_for_a_key():
    output, _ = run("""
import sys, anyio._backends._asyncio, outcome
sys.modules.pop("hashlib", None)
import loopgroup
print("hashlib" in sys.modules)
""")
    assert output == ["False"]


def test_trio_may_be_imported_after_a_group_has_opened():
    output, _ = run("""
import socket, anyio, loopgroup

async def main(group):
    with trio.move_on_after(0.01) as scope:
        await group.run(anyio.sleep_forever)
    print(scope.cancelled_caught)
    ours, theirs = socket.socketpair()
    async with (await group.register(ours)).trio_stream() as stream:
        theirs.send(b"x")
        print(await stream.receive_some())

with loopgroup.EventLoopGroup(1) as group:
    group.submit(anyio.sleep, 0).result()
    import trio
    trio.run(main, group)
""")
    assert output == ["True", "b'x'"]


ON_A_TRIO_HOST_AND_LOOP = """
import loopgroup

async def main():
    clock = loopgroup.testing.ManualClock()
    async with loopgroup.EventLoopGroup(2, library="trio") as group:
        for loop in group.loops:
            await loop.run(trio.sleep, 0.001)
        with trio.move_on_after(0.01):
            await group.run(trio.sleep_forever)
    async with loopgroup.EventLoopGroup(1, library="trio", clock=clock) as group:
        slept = group.submit(trio.sleep, 3600)
        await clock.advance(3600)
        await slept
    print("done")

trio.run(main)
"""
RENAME = """
import importlib.machinery, re

def renamed(loader, name):
    return compile(re.sub(r"\\b{}\\b", "renamed", loader.get_source(name)), loader.path, "exec")

stock = importlib.machinery.SourceFileLoader.get_code
importlib.machinery.SourceFileLoader.get_code = lambda loader, name: (
    renamed if name.startswith("trio._core") else stock
)(loader, name)
import trio
"""


@pytest.mark.parametrize(
    ("name", "cost"),
    [
        ("_next_send_fn", "goes unnoticed"),
        ("_abort_func", "goes unnoticed"),
        ("runq", "helper thread"),
        ("_force_wakeup", "helper thread"),
    ],
)
def test_a_private_name_that_trio_drops_costs_one_feature_and_one_line(name, cost):
    output, [line] = run(RENAME.format(name) + ON_A_TRIO_HOST_AND_LOOP)
    assert output == ["done"]
    assert name in line and cost in line


def test_a_new_argument_in_trio_costs_nothing():
    change = """
import trio
stock = trio._core._run.Runner.reschedule
trio._core._run.Runner.reschedule = lambda *args, reason=None: stock(*args)
"""
    assert run(change + ON_A_TRIO_HOST_AND_LOOP) == (["done"], [])
