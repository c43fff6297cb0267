"""Ctrl-C, fork and interpreter exit, each in a process of its own."""

import subprocess
import sys
import sysconfig

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import anyio, loopgroup

def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

async def endless():
    try:
        await anyio.sleep(0.05)  # For the host to begin its wait.
        ctrl_c()
        await anyio.sleep_forever()
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.02)
        print("cleaned up")

def stuck():
    for _ in range(2):
        time.sleep(0.2)
        ctrl_c()
    time.sleep(3600)

def host(how, work):
    async def main():
        async with loopgroup.EventLoopGroup(2, max_sleep=None, shutdown_timeout=3600) as group:
            if how == "run":
                await group.run(work)
            elif how == "task group":
                async with group.create_task_group() as tasks:
                    tasks.start_soon(work)
            else:
                group.execute(work)

    if sys.argv[1] != "threads":
        return anyio.run(main, backend=sys.argv[1])
    with loopgroup.EventLoopGroup(2, max_sleep=None, shutdown_timeout=3600) as group:
        future = group.submit(work)
        if how == "run":
            future.result()
"""


def run(program, *arguments):
    finished = subprocess.run(
        [sys.executable, "-c", PRELUDE + program, *arguments],
        capture_output=True,
        text=True,
        timeout=40,
    )
    assert (finished.returncode, finished.stderr) == (0, "")
    return finished.stdout.splitlines()


@pytest.mark.parametrize("kind", ["asyncio", "trio", "threads"])
def test_ctrl_c_waits_for_clean_up_and_joins_the_threads(kind):
    program = """
for how in ("run", "task group", "exit"):
    try:
        host(how, endless)
    except KeyboardInterrupt:
        print([t.name for t in threading.enumerate()])
"""
    assert run(program, kind) == ["cleaned up", "['MainThread']"] * 3


@pytest.mark.parametrize("kind", ["asyncio", "trio", "threads"])
def test_a_second_ctrl_c_abandons_the_wait(kind):
    program = """
for how in ("run", "task group", "exit"):
    try:
        host(how, stuck)
    except KeyboardInterrupt:
        print("interrupted")
"""
    assert run(program, kind) == ["interrupted"] * 3


def test_a_ctrl_c_that_fails_to_wake_the_main_thread_is_still_noticed():
    program = """
import _thread

def ctrl_c():
    _thread.interrupt_main()  # Leaves things as a signal does that lands just before the sleep.

for how in ("run", "exit"):
    try:
        host(how, endless)
    except KeyboardInterrupt:
        print("interrupted")

with loopgroup.EventLoopGroup(1, max_pending=1) as group:
    release = threading.Event()
    group.execute(lambda: (time.sleep(0.2), ctrl_c(), release.wait()))
    try:
        group.map(int, range(2))
    except KeyboardInterrupt:
        print("interrupted")
    release.set()
"""
    assert run(program, "threads") == ["cleaned up", "interrupted"] * 2 + ["interrupted"]


@pytest.mark.parametrize("call", ["submit(int)", "asyncio_loop.call_soon_threadsafe(int)"])
def test_a_ctrl_c_amid_submissions_is_raised_and_the_loop_goes_on(selector, call):
    program = f"""
import asyncio, random

def flood(delay):
    signal.setitimer(signal.ITIMER_REAL, delay)
    while signal.getitimer(signal.ITIMER_REAL)[0]:
        {call}
    for _ in range(1000):
        time.sleep(0.01)
    sys.exit("the interrupt was swallowed")

signal.signal(signal.SIGALRM, signal.default_int_handler)
delays, answers = random.Random(0), 0
with loopgroup.EventLoopGroup(1, selector=sys.argv[1], max_sleep=None) as group:
    submit = group.submit
    asyncio_loop = submit(asyncio.get_running_loop).result()
    for _ in range(300):
        try:
            flood(delays.uniform(20e-6, 200e-6))
        except KeyboardInterrupt:
            answers += submit(int, 1).result(10)
print(answers)
"""
    assert run(program, selector) == ["300"]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_a_group_left_open_does_not_hold_up_the_exit(selector, library):
    program = """
group = loopgroup.EventLoopGroup(3, selector=sys.argv[1], library=sys.argv[2])
group.execute(anyio.sleep_forever)
group.schedule_at_fixed_rate(0, 0.0001, int)
print(group.submit(int).result())
"""
    assert run(program, selector, library) == ["0"]


def test_a_forked_child_is_refused_and_the_parent_unharmed(selector):
    program = """
import gc, socket, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # About fork() with threads.
ours, theirs = socket.socketpair()
with loopgroup.EventLoopGroup(2, selector=sys.argv[1], max_sleep=None) as group:
    loop = group.loops[0]
    channel = loop.submit(loop.register, ours).result()
    timer = loop.schedule(3600, int)
    if os.fork() == 0:
        uses = [lambda: each.submit(int) for each in group.loops]
        for use in (*uses, timer.result, channel.close, group.shutdown):
            try:
                use()
            except loopgroup.LoopClosedError as error:
                print("fork" in str(error))
        with loopgroup.EventLoopGroup(1) as fresh:
            print(fresh.submit(bool, 1).result())
        sys.exit()
    print(os.wait()[1], flush=True)
    theirs.send(b"still here")
    print(group.loops[1].submit(channel.stream().receive).result(10))
"""
    assert run(program, selector) == ["True"] * 6 + ["0", "b'still here'"]


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="this build has a GIL")
@pytest.mark.native
def test_importing_the_native_selector_leaves_the_gil_off():
    program = """
with loopgroup.EventLoopGroup(1, selector="epoll"):
    print(sys._is_gil_enabled())
"""
    assert run(program) == ["False"]
