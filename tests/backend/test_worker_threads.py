"""The threads behind anyio.to_thread and the default executor."""

import asyncio
import concurrent.futures
import contextvars
import gc
import os
import random
import subprocess
import sys
import sysconfig
import threading
import time
import weakref

import anyio
import pytest
from anyio import from_thread, to_thread
from support import BACKSTOP, block_until, needs_our_backend, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio

MAX_WORKERS = min(32, getattr(os, "process_cpu_count", os.cpu_count)() + 4)
both_ways = pytest.mark.parametrize(
    "in_thread", [to_thread.run_sync, asyncio.to_thread], ids=["anyio", "asyncio"]
)


@pytest.fixture
def anyio_backend(selector):
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


@pytest.fixture
async def aio():
    return asyncio.get_running_loop()


class Gate:
    """A call that blocks until the gate is opened."""

    def __init__(self):
        self.threads = []
        self._opened = threading.Event()
        self.open = self._opened.set

    def __call__(self):
        self.threads.append(threading.current_thread())
        assert self._opened.wait(BACKSTOP)

    async def reached_by(self, count):
        await until(lambda: len(self.threads) >= count)


@pytest.fixture
def gate():
    gate = Gate()
    yield gate
    gate.open()


class Thing:
    pass


def run(main):
    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        return runner.run(main())


def output_of(program):
    done = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program],
        capture_output=True,
        text=True,
        timeout=3 * BACKSTOP,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


# ---- One pool ----


@needs_our_backend
async def test_one_thread_makes_calls_of_both_kinds_that_come_one_by_one():
    ways = [to_thread.run_sync, asyncio.to_thread] * 20
    assert len({await in_thread(threading.current_thread) for in_thread in ways}) == 1


async def test_the_executors_call_has_no_way_back_though_its_thread_once_had():
    assert await to_thread.run_sync(from_thread.run_sync, int) == 0
    for call in (from_thread.check_cancelled, lambda: from_thread.run_sync(int)):
        with pytest.raises(RuntimeError, match="AnyIO worker thread"):
            await asyncio.to_thread(call)


async def test_every_call_with_a_token_runs_though_all_the_others_block():
    barrier = threading.Barrier(40 + MAX_WORKERS, timeout=BACKSTOP)
    for _ in range(3):  # On new threads, and then on idle ones.
        ways = [to_thread.run_sync] * 40 + [asyncio.to_thread] * MAX_WORKERS
        places = await asyncio.gather(*[in_thread(barrier.wait) for in_thread in ways])
        assert sorted(places) == list(range(barrier.parties))


@both_ways
async def test_a_result_does_not_wait_for_the_workers_next_call(in_thread, gate):
    await asyncio.gather(in_thread(int), in_thread(int))
    quick, slow = asyncio.create_task(in_thread(int)), asyncio.create_task(in_thread(gate))
    assert await quick == 0 and not slow.done()
    gate.open()
    await slow


@pytest.mark.parametrize("seed", range(3))
async def test_no_call_is_lost_or_repeated_among_many(seed):
    chance, made, awaited = random.Random(seed), [], []

    def call(name, partner):
        made.append(name)
        if partner is not None:
            partner.wait()
        return name

    async def caller(number):
        for step in range(60):
            in_thread = chance.choice([to_thread.run_sync, asyncio.to_thread])
            names = [(number, step, side) for side in range(chance.choice([1, 1, 2]))]
            partner = threading.Barrier(2, timeout=BACKSTOP) if len(names) == 2 else None
            assert await asyncio.gather(*[in_thread(call, n, partner) for n in names]) == names
            awaited.extend(names)

    with anyio.fail_after(3 * BACKSTOP):
        await asyncio.gather(*map(caller, range(8)))
    assert sorted(made) == sorted(awaited)


# ---- Limits ----


async def test_the_default_limiter_holds_calls_back_and_can_be_raised(gate):
    limiter = to_thread.current_default_thread_limiter()
    assert limiter.total_tokens == 40
    limiter.total_tokens = 2
    calls = [asyncio.create_task(to_thread.run_sync(gate)) for _ in range(4)]
    await gate.reached_by(2)
    assert len(limiter.statistics().borrowers) == 2
    assert limiter.statistics().tasks_waiting == 2
    limiter.total_tokens = 3
    await gate.reached_by(3)
    gate.open()
    await asyncio.gather(*calls)
    assert limiter.borrowed_tokens == 0


@needs_our_backend
async def test_a_limiter_counts_the_calls_of_every_loop(group, gate):
    limiter = anyio.CapacityLimiter(1)

    async def call():
        await to_thread.run_sync(gate, limiter=limiter)

    calls = asyncio.gather(call(), *[loop.run(call) for loop in group.loops])
    await until(lambda: limiter.statistics().tasks_waiting == 2 and gate.threads)
    assert len(gate.threads) == 1
    gate.open()
    await calls


async def test_the_executor_queues_in_order_beyond_max_workers(aio, gate):
    last, order = Gate(), []
    calls = [aio.run_in_executor(None, each) for each in [gate] * (MAX_WORKERS - 1) + [last]]
    queued = [aio.run_in_executor(None, order.append, number) for number in range(5)]
    queued.pop(2).cancel()
    await gate.reached_by(MAX_WORKERS - 1)
    assert await to_thread.run_sync(list, order) == []  # anyio's limit is its own.
    await asyncio.sleep(0)
    last.open()
    block_until(lambda: len(order) == 4)  # With no help from the loop.
    assert order == [0, 1, 3, 4]
    gate.open()
    await asyncio.gather(*calls, *queued)


async def test_the_executor_alone_has_no_more_threads_than_max_workers():
    calls = [asyncio.to_thread(threading.current_thread) for _ in range(300)]
    assert len(set(await asyncio.gather(*calls))) <= MAX_WORKERS


async def test_a_programs_own_default_executor_is_used(aio):
    await asyncio.to_thread(int)
    with concurrent.futures.ThreadPoolExecutor(1, "mine") as mine:
        aio.set_default_executor(mine)
        assert (await asyncio.to_thread(threading.current_thread)).name == "mine_0"
        assert (await to_thread.run_sync(threading.current_thread)).name != "mine_0"


@needs_our_backend  # From 4.17, anyio's own has idle threads from earlier tests.
@both_ways
async def test_a_call_whose_thread_cannot_start_fails_and_is_never_made(
    in_thread, gate, monkeypatch
):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    made = []
    blocked = asyncio.create_task(in_thread(gate))
    await gate.reached_by(1)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        for _ in range(50):
            with pytest.raises(RuntimeError, match="can't start new thread"):
                await in_thread(made.append, "refused")
    await in_thread(made.append, "later")
    gate.open()
    await blocked
    assert made == ["later"]


# ---- What a call takes and gives ----


@both_ways
async def test_a_call_has_a_copy_of_its_callers_context(aio, in_thread):
    variable = contextvars.ContextVar("variable", default="unset")
    variable.set("caller's")
    await in_thread(variable.set, "worker's")
    assert await in_thread(variable.get) == variable.get() == "caller's"
    assert await aio.run_in_executor(None, variable.get) == "unset"


@pytest.mark.parametrize(
    ("in_thread", "raised", "seen"),
    [
        (to_thread.run_sync, KeyError, KeyError),
        (to_thread.run_sync, SystemExit, SystemExit),
        (to_thread.run_sync, StopIteration, RuntimeError),
        (to_thread.run_sync, concurrent.futures.CancelledError, concurrent.futures.CancelledError),
        (asyncio.to_thread, KeyError, KeyError),
        (asyncio.to_thread, SystemExit, SystemExit),
        (asyncio.to_thread, StopIteration, RuntimeError),
        (asyncio.to_thread, concurrent.futures.CancelledError, asyncio.CancelledError),
    ],
)
def test_an_error_reaches_the_caller(in_thread, raised, seen):
    def fail():
        raise raised

    async def main():
        with pytest.raises(seen):
            await in_thread(fail)
        return await in_thread(int)

    assert run(main) == 0


@needs_our_backend
@both_ways
@pytest.mark.parametrize("fails", [False, True])
async def test_nothing_of_a_finished_call_is_kept(in_thread, fails):
    variable, references = contextvars.ContextVar("variable"), []

    def watched():
        references.append(weakref.ref(thing := Thing()))
        return thing

    def call(argument):
        if fails:
            raise KeyError(watched())
        return watched()

    async def caller():
        variable.set(watched())
        try:
            await in_thread(call, watched())
        except KeyError:
            pass

    gc.disable()
    try:
        await asyncio.create_task(caller())
        await asyncio.sleep(0)
        if sysconfig.get_config_var("Py_GIL_DISABLED"):
            gc.collect()  # What a sleeping thread made is freed only by it, or by the collector.
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


# ---- Cancellation ----


@needs_our_backend  # anyio's own does not cancel a task that joins a scope so late.
@pytest.mark.parametrize("own_limiter", [False, True])
async def test_a_cancelled_caller_waits_for_the_call_which_can_look(own_limiter):
    limiter = anyio.CapacityLimiter(1) if own_limiter else None

    def call():
        from_thread.check_cancelled()
        from_thread.run_sync(scope.cancel)
        with pytest.raises(asyncio.CancelledError):
            from_thread.check_cancelled()
        with pytest.raises(asyncio.CancelledError):
            from_thread.run(anyio.sleep_forever)
        return "finished"

    with anyio.CancelScope() as scope:
        result = await to_thread.run_sync(call, limiter=limiter)
        await to_thread.run_sync(pytest.fail, "cancelled, and made all the same")
    assert result == "finished" and scope.cancelled_caught


async def test_the_callers_shield_covers_the_call():
    def call():
        from_thread.check_cancelled()
        return from_thread.run(asyncio.sleep, 0.001, "slept")

    with anyio.CancelScope() as outer, anyio.CancelScope(shield=True):
        outer.cancel()
        result = await to_thread.run_sync(call)
    assert result == "slept"


@needs_our_backend  # Before 4.17, anyio's own does not do these.
@pytest.mark.parametrize("fails", [False, True])
async def test_a_caller_waits_for_the_call_through_task_cancel_too(gate, fails):
    def call():
        gate()
        if fails:
            raise KeyError("which the cancellation replaces")

    task = asyncio.create_task(to_thread.run_sync(call))
    await gate.reached_by(1)
    for message in ("first", "second"):
        task.cancel(message)
        await anyio.wait_all_tasks_blocked()
        assert not task.done()
    gate.open()
    with pytest.raises(asyncio.CancelledError, match="first"), anyio.fail_after(BACKSTOP):
        await task
    assert to_thread.current_default_thread_limiter().borrowed_tokens == 0


@needs_our_backend
@pytest.mark.parametrize("kind", ["default", "ours", "stock"])
async def test_an_abandoned_call_keeps_its_token_and_learns_of_the_cancellation(gate, kind):
    async def new_limiter():
        return anyio.CapacityLimiter(1)

    limiter = await new_limiter() if kind == "ours" else None
    if kind == "stock":
        limiter = await to_thread.run_sync(anyio.run, new_limiter)
    seen = concurrent.futures.Future()

    def call():
        from_thread.run_sync(scope.cancel)
        gate()
        try:
            from_thread.check_cancelled()
        except asyncio.CancelledError:
            seen.set_result("cancelled")
        raise KeyError("which nobody is left to see")

    to_thread.current_default_thread_limiter().total_tokens = 1
    with anyio.CancelScope() as scope:
        await to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    assert scope.cancelled_caught
    assert (limiter or to_thread.current_default_thread_limiter()).borrowed_tokens == 1
    asyncio.get_running_loop().call_later(0.001, gate.open)
    with anyio.fail_after(BACKSTOP):
        assert await to_thread.run_sync(seen.result, 0, limiter=limiter) == "cancelled"


@needs_our_backend
@pytest.mark.parametrize("make", [loopgroup.CapacityLimiter, anyio.CapacityLimiter])
def test_a_call_that_outlives_its_loop_gives_its_token_back(gate, make):
    async def abandon():
        asyncio.create_task(to_thread.run_sync(gate, abandon_on_cancel=True, limiter=limiter))  # noqa: RUF006
        await gate.reached_by(1)

    limiter = make(1)
    run(abandon)
    assert limiter.borrowed_tokens == 1
    gate.open()
    block_until(lambda: limiter.borrowed_tokens == 0)


@needs_our_backend
async def test_a_dump_says_whose_calls_have_the_tokens(make_group, gate):
    async def call_twice():
        limiter = to_thread.current_default_thread_limiter()
        limiter.total_tokens = 1
        async with anyio.create_task_group() as tasks:
            for name in ("first", "second"):
                tasks.start_soon(to_thread.run_sync, gate, name=name)
            await until(lambda: limiter.statistics().tasks_waiting)
            is_waiting.set()

    is_waiting = loopgroup.Event()
    async with make_group(1) as group:
        calls = group.submit(call_twice)
        await is_waiting.wait()
        [holder] = [name for task in group.dump_tasks().loops[0].tasks for name in task.held_by]
        gate.open()
        await calls
    assert holder.startswith("first on ")


# ---- The threads' end ----


def test_a_loops_end_waits_for_the_executors_calls_and_not_for_abandoned_ones(gate, monkeypatch):
    slow, finished, run_thread = Gate(), [], threading.Thread.run
    monkeypatch.setattr(threading.Thread, "run", lambda self: (run_thread(self), linger(self)))

    def linger(thread):
        if thread in slow.threads:
            time.sleep(0.05)

    async def main():
        aio = asyncio.get_running_loop()
        await asyncio.to_thread(int)  # So the abandoned call is on a thread that served it.
        abandoned = asyncio.create_task(to_thread.run_sync(gate, abandon_on_cancel=True))
        await gate.reached_by(1)
        abandoned.cancel()
        for number in range(2 * MAX_WORKERS):
            aio.run_in_executor(None, lambda number=number: (slow(), finished.append(number)))
        aio.call_later(0.01, slow.open)

    run(main)
    assert len(finished) == 2 * MAX_WORKERS
    assert not any(thread.is_alive() for thread in slow.threads)
    assert gate.threads[0].is_alive()


@pytest.mark.parametrize("was_used", [False, True])
async def test_only_the_executor_refuses_calls_after_its_shutdown(aio, was_used):
    if was_used:
        await asyncio.to_thread(int)
    await aio.shutdown_default_executor()
    with pytest.raises(RuntimeError, match="shutdown has been called"):
        aio.run_in_executor(None, int)
    assert await to_thread.run_sync(int) == 0


def test_closing_a_loop_neither_waits_for_calls_nor_drops_them(gate):
    aio = loopgroup.new_event_loop()
    for _ in range(2 * MAX_WORKERS):
        aio.run_in_executor(None, gate)
    aio.close()
    with pytest.raises(RuntimeError, match="closed"):
        aio.run_in_executor(None, int)
    gate.open()
    block_until(lambda: len(gate.threads) == 2 * MAX_WORKERS)


def test_a_stopped_loop_keeps_only_the_executors_threads():
    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        anyios = runner.run(to_thread.run_sync(threading.current_thread))
        block_until(lambda: not anyios.is_alive())
        first = runner.run(asyncio.to_thread(threading.current_thread))
        assert runner.run(asyncio.to_thread(threading.current_thread)) is first


@needs_our_backend
@both_ways
def test_idle_threads_do_not_keep_a_forgotten_loop(in_thread):
    aio = loopgroup.new_event_loop()
    thread = aio.run_until_complete(in_thread(threading.current_thread))
    with pytest.warns(ResourceWarning):
        del aio
        block_until(lambda: gc.collect() >= 0 and not thread.is_alive())


@needs_our_backend  # From 4.17, anyio's own counts real seconds.
async def test_a_call_ends_the_other_threads_that_were_idle_for_ten_seconds(make_group):
    clock, barrier = ManualClock(), threading.Barrier(3, timeout=BACKSTOP)

    def meet():
        barrier.wait()
        return threading.current_thread()

    async def burst():
        return set(await asyncio.gather(*[to_thread.run_sync(meet) for _ in range(3)]))

    async with make_group(1, clock=clock) as group:
        threads = await group.run(burst)
        await clock.advance(9)
        await group.run(to_thread.run_sync, int)
        assert await group.run(burst) == threads
        await clock.advance(10)
        survivor = await group.run(to_thread.run_sync, threading.current_thread)
        await until(lambda: {thread for thread in threads if thread.is_alive()} == {survivor})


@pytest.mark.parametrize("daemon", [False, True])
def test_the_process_ends_after_the_executors_calls_though_the_loop_is_open(daemon):
    program = f"""
import threading, time, loopgroup
aio = loopgroup.new_event_loop()
def call():
    time.sleep(0.01)
    print("made ", end="")
def start():
    for _ in range(40):
        aio.run_in_executor(None, call)
thread = threading.Thread(target=start, daemon={daemon})
thread.start()
thread.join()
"""
    assert output_of(program) == ["made"] * 40


@needs_our_backend
def test_the_process_ends_without_an_abandoned_call_but_after_an_executors_own_thread():
    program = """
import asyncio, threading, time, anyio, loopgroup
def later():
    threading.main_thread().join()
    time.sleep(0.05)
    print("finished")
async def main():
    await anyio.to_thread.run_sync(int)
    await asyncio.to_thread(lambda: threading.Thread(target=later).start())
    with anyio.move_on_after(0.01):
        await anyio.to_thread.run_sync(threading.Event().wait, abandon_on_cancel=True)
asyncio.Runner(loop_factory=loopgroup.new_event_loop).run(main())
"""
    assert output_of(program) == ["finished"]


def test_a_forked_child_gets_threads_of_its_own_and_repeats_no_call():
    program = """
import asyncio, os, sys, threading, loopgroup
aio, gate = loopgroup.new_event_loop(selector="portable"), threading.Event()
calls = [aio.run_in_executor(None, gate.wait) for _ in range(40)]
calls.append(aio.run_in_executor(None, print, "queued"))
if not os.fork():
    gate.set()
    aio.run_until_complete(aio.run_in_executor(None, print, "child"))
    aio.run_until_complete(aio.shutdown_default_executor())
    sys.exit()
assert os.wait()[1] == 0
gate.set()
aio.run_until_complete(asyncio.gather(*calls))
"""
    assert output_of(program) == ["child", "queued"]


def test_a_ctrl_c_at_any_line_of_a_submission_loses_no_worker():
    program = """
import asyncio, signal, sys, threading, loopgroup
signal.signal(signal.SIGINT, signal.default_int_handler)
tried = set()
def trace(frame, event, arg):
    line = frame.f_globals["__name__"], frame.f_lineno
    if event == "line" and line[0] in ("loopgroup._aio.pool", "threading") and line not in tried:
        tried.add(line)
        sys.settrace(None)
        signal.raise_signal(signal.SIGINT)
    return trace
while True:
    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        aio = runner.get_loop()
        aio.run_until_complete(aio.run_in_executor(None, int))
        barrier = threading.Barrier(4, timeout=10)
        gate = threading.Event()
        try:
            sys.settrace(trace)
            for _ in range(2):  # For an idle thread, and for a new one.
                aio.run_in_executor(None, gate.wait)
            sys.settrace(None)
            break
        except KeyboardInterrupt:
            pass
        finally:
            gate.set()
            calls = [aio.run_in_executor(None, barrier.wait) for _ in range(4)]
            aio.run_until_complete(asyncio.gather(*calls))
print(len(tried) > 20, threading.active_count())
"""
    assert output_of(program) == ["True", "1"]
