"""Shortages, signals and fork(), which affect a whole process."""

import os

import pytest
from test_process import run

import loopgroup
from loopgroup._group import sizing

SHORTAGES = """
import contextlib, functools, logging, resource, socket
logging.disable()

@contextlib.contextmanager
def no_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    with contextlib.ExitStack() as hogs:
        with contextlib.suppress(OSError):
            while True:
                last = hogs.enter_context(open(os.devnull))
        last.close()
        yield

@contextlib.contextmanager
def no_threads():
    threading.stack_size(1 << 46)
    yield
    threading.stack_size(0)

@contextlib.contextmanager
def high_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
    with contextlib.ExitStack() as hogs:
        for _ in range(1024):
            hogs.enter_context(open(os.devnull))
        yield
"""


@pytest.mark.parametrize(
    ("shortage", "options"),
    [
        ("no_descriptors", "library='trio'"),
        ("no_threads", ""),
        ("high_descriptors", "selector='select'"),
    ],
)
def test_a_passing_shortage_costs_one_connection(host, shortage, options):
    program = f"""
async def greet(stream):
    await stream.send(b"hi")

def ask(client, address):
    client.settimeout(10)
    client.connect(address)
    return client.recv(2)

async def main():
    async with loopgroup.EventLoopGroup(2, {options}) as group, anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_tcp, greet)
        await group.loops[0].run(anyio.sleep, 0.001)
        with socket.socket() as first, socket.socket() as second:
            with {shortage}():
                print(ask(first, server.address))
            print(ask(second, server.address))
        await server.drain()

anyio.run(main, backend=sys.argv[1])
"""
    assert run(SHORTAGES + program, host) == ["b''", "b'hi'"]


@pytest.mark.parametrize("shortage", ["no_descriptors", "no_threads"])
def test_a_passing_shortage_costs_one_job(shortage):
    program = f"""
with loopgroup.EventLoopGroup(1, library="trio", max_sleep=None) as group:
    with {shortage}():
        try:
            group.submit(int).result(10)
        except (OSError, RuntimeError):
            print("failed")
    print(group.submit(anyio.sleep, 0).result(10), bool(group.loops[0].token))
"""
    assert run(SHORTAGES + program) == ["failed", "None True"]


def test_a_trio_guest_outlives_a_shortage_of_threads():
    program = """
import trio
with loopgroup.EventLoopGroup(1, library="trio", max_sleep=None, shutdown_timeout=1) as group:
    group.submit(trio.sleep, 0.01).result()
    signal.alarm(10)
    with no_threads():
        first = group.submit(trio.to_thread.run_sync, time.sleep, 0.01)
        print(type(first.exception()).__name__)
    print(group.submit(trio.sleep, 0.01).result())
"""
    assert run(SHORTAGES + program) == ["RuntimeError", "None"]


def test_a_trio_guest_that_fails_in_its_tick_crashes_the_loop():
    program = """
import logging, trio
logging.disable()

async def break_the_run():
    class Broken(trio.abc.Clock):
        start_clock = deadline_to_sleep_time = current_time = lambda *_: 1 / 0

    trio.lowlevel.current_task()._runner.clock = Broken()
    await trio.sleep_forever()

try:
    with loopgroup.EventLoopGroup(1, library="trio", max_sleep=None) as group:
        for future in [group.submit(trio.sleep_forever), group.submit(break_the_run)]:
            print(type(future.exception(10)).__name__)
except trio.TrioInternalError as error:
    print(type(error.__cause__).__name__)
"""
    assert run(program) == ["LoopClosedError", "LoopClosedError", "ZeroDivisionError"]


def test_a_profilers_signal_is_not_taken_for_a_spinning_selector(selector):
    program = """
import asyncio
signal.signal(signal.SIGALRM, lambda *_: ticks.append(None))
ticks, loop = [], loopgroup.new_event_loop(selector=sys.argv[1])
signal.setitimer(signal.ITIMER_REAL, 0.0001, 0.0001)
while len(ticks) < 2000:
    loop.run_until_complete(asyncio.sleep(0.2))
signal.setitimer(signal.ITIMER_REAL, 0)
print(loop.turn.poller.rebuilds)
loop.close()
"""
    assert run(program, selector) == ["0"]


def test_a_forked_child_cannot_wait_for_its_parents_work(host):
    program = """
import warnings
warnings.simplefilter("ignore", DeprecationWarning)  # About fork() with threads.
with loopgroup.EventLoopGroup(1) as group:
    timer = group.schedule(3600, int)
    group.submit(int).result()  # A thread that is starting may hold one of asyncio's own locks.

    async def await_timer():
        await timer

    if os.fork() == 0:
        signal.alarm(10)
        for wait in (await_timer, timer.wait, group.termination_future.wait):
            try:
                anyio.run(wait, backend=sys.argv[1])
            except loopgroup.LoopClosedError:
                print("refused", flush=True)
        os._exit(0)
    print(os.wait()[1])
"""
    assert run(program, host) == ["refused"] * 3 + ["0"]


def test_a_forked_child_cannot_post_to_its_parents_loop():
    program = """
import asyncio, warnings
warnings.simplefilter("ignore", DeprecationWarning)
with loopgroup.EventLoopGroup(1) as group:
    aio = group.submit(asyncio.get_running_loop).result()
    if os.fork() == 0:
        signal.alarm(10)
        try:
            aio.call_soon_threadsafe(int)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    print(os.wait()[1])
"""
    assert run(program) == ["Event loop is closed", "0"]


def test_a_forked_child_has_fresh_locks():
    program = """
import socket, warnings
from loopgroup._locks import Lock
warnings.simplefilter("ignore", DeprecationWarning)
modules = [each for name, each in sys.modules.items() if name.startswith("loopgroup")]
locks = [each for module in modules for each in vars(module).values() if isinstance(each, Lock)]
holder = threading.Thread(target=lambda: [lock.acquire() for lock in locks])
holder.start()
holder.join()
if os.fork() == 0:
    signal.alarm(10)
    ours, theirs = socket.socketpair()
    with loopgroup.EventLoopGroup(1) as group:
        anyio.run(group.register, ours)
    os._exit(0)
print(len(locks) > 0, os.wait()[1])
"""
    assert run(program) == ["True 0"]


@pytest.fixture
def eight_free_cpus(monkeypatch, tmp_path):
    monkeypatch.setattr(sizing, "_CGROUPS", tmp_path)
    monkeypatch.setattr(sizing, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(sizing, "gil_is_on", lambda: False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.delenv("LOOPGROUP_LOOPS", raising=False)


def test_python_cpu_count_sets_the_default_count(eight_free_cpus, monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")
    with loopgroup.EventLoopGroup() as group:
        assert len(group.loops) == 1


def test_a_quota_on_the_process_own_version_1_cgroup_counts(eight_free_cpus, tmp_path):
    (tmp_path / "membership").write_text("5:memory:/other\n4:cpu,cpuacct:/system/app\n")
    for folder, quota in (("cpu", -1), ("cpu/system/app", 100000)):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "cpu.cfs_quota_us").write_text(f"{quota}\n")
        (tmp_path / folder / "cpu.cfs_period_us").write_text("100000\n")
    with loopgroup.EventLoopGroup() as group:
        assert len(group.loops) == 1
