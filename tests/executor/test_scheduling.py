"""Timers, on the manual clock and on the real one."""

import asyncio
import concurrent.futures
import gc
import math
import threading
import time
import weakref

import anyio
import pytest
import trio
from support import BACKSTOP, block_until, parked

from loopgroup._bridge.future import is_waited_for
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def timed(make_group, clock):
    with make_group(1, clock=clock) as group:
        yield group


async def test_a_job_runs_at_its_deadline_and_not_before(timed, clock):
    future = timed.schedule(3600, clock.now)
    await clock.advance(3599.999)
    assert not future.done()
    await clock.advance(100)
    assert future.result(0) == 3600


async def test_equal_deadlines_keep_their_order_across_repeats(timed, clock):
    order = []
    timed.schedule_at_fixed_rate(1, 1, order.append, "a")
    timed.schedule(2, order.append, "b")
    timed.schedule_with_fixed_delay(1, 1, order.append, "c")
    timed.schedule(-5, order.append, "now")
    await clock.advance(2)
    assert order == ["now", "a", "c", "a", "b", "c"]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("schedule_at_fixed_rate", [0, 401, 401, 401, 401, 500, 600]),
        ("schedule_with_fixed_delay", [0, 501, 601]),
    ],
)
async def test_fixed_rate_catches_up_and_fixed_delay_does_not(timed, clock, method, expected):
    starts = []

    async def slow_at_first():
        starts.append(clock.now())
        await anyio.sleep(401 if len(starts) == 1 else 0)

    getattr(timed, method)(0, 100, slow_at_first)
    await clock.advance(650)
    assert starts == expected


@pytest.mark.parametrize(
    ("first_run", "expected"),
    [(401, [0, 500, 600]), (400, [0, 400, 500, 600]), (99, [0, 100, 200, 300, 400, 500, 600])],
)
async def test_skipping_drops_missed_runs_and_keeps_the_times(timed, clock, first_run, expected):
    starts = []

    async def slow_at_first():
        starts.append(clock.now())
        await anyio.sleep(first_run if len(starts) == 1 else 0)

    timed.schedule_at_fixed_rate(0, 100, slow_at_first, missed="skip")
    await clock.advance(650)
    assert starts == expected


def test_an_unknown_way_to_miss_a_run_is_refused(timed):
    with pytest.raises(ValueError, match="'catch_up' or 'skip', not 'drop'"):
        timed.schedule_at_fixed_rate(0, 1, print, missed="drop")


@pytest.mark.parametrize("method", ["schedule_at_fixed_rate", "schedule_with_fixed_delay"])
async def test_a_periodic_failure_is_logged_at_once_and_only_once(timed, clock, logs, method):
    async def tick():
        raise KeyError("a bug")

    future = getattr(timed, method)(1, 1, tick)
    await clock.advance(1)
    (logged,) = logs.take("tick failed, and will not run again")
    assert "KeyError: 'a bug'" in logged
    del future
    gc.collect()


@pytest.mark.parametrize("looks", [True, False])
async def test_a_logged_failure_reaches_the_handler_only_if_nobody_looks(timed, clock, logs, looks):
    handled = []
    await timed.run(
        lambda: asyncio.get_running_loop().set_exception_handler(lambda _, c: handled.append(c))
    )
    future = timed.schedule_at_fixed_rate(1, 1, [].pop)
    await clock.advance(1)
    assert len(logs.take("IndexError")) == 1 and not handled
    if looks:
        future.exception()
    del future
    gc.collect()
    assert len(handled) == (0 if looks else 1)


async def test_a_periodic_failure_that_a_task_waits_for_is_not_logged(timed, clock):
    future = timed.schedule_at_fixed_rate(1, 1, [].pop)

    async def wait():
        with pytest.raises(IndexError):
            await future

    waiting = timed.submit(wait)
    await clock.advance(1)
    await waiting


@pytest.mark.parametrize("wait", [lambda f: f.exception(), lambda f: concurrent.futures.wait([f])])
def test_a_periodic_failure_that_a_thread_waits_for_is_not_logged(loop, wait):
    def fail_once_waited_for():
        if futures and is_waited_for(futures[0]):  # No public call shows that a thread waits.
            raise KeyError

    futures = []
    futures.append(future := loop.schedule_at_fixed_rate(0, 0.001, fail_once_waited_for))
    wait(future)
    assert isinstance(future.exception(), KeyError)


async def test_a_periodic_job_that_lets_a_cancellation_out_is_logged(timed, clock, logs):
    async def tick():
        raise asyncio.CancelledError

    future = timed.schedule_at_fixed_rate(1, 1, tick)
    await clock.advance(1)
    assert future.cancelled() and logs.take("tick raised a cancellation")


async def test_an_exception_ends_the_repetition(timed, clock, logs):
    runs = [1, 2]
    future = timed.schedule_at_fixed_rate(1, 1, runs.pop)
    await clock.advance(10)
    assert isinstance(future.exception(0), IndexError) and logs.take("will not run again")
    assert timed.statistics()[0].scheduled_jobs == 0


async def test_a_periodic_job_can_cancel_itself(timed, clock):
    answers = []
    future = timed.schedule_at_fixed_rate(1, 1, lambda: answers.append(future.cancel()))
    await clock.advance(10)
    assert answers == [False] and future.cancelled()


@pytest.mark.parametrize(
    ("library", "sleep"),
    [("asyncio", anyio.sleep), ("asyncio", asyncio.sleep), ("trio", trio.sleep)],
)
async def test_the_manual_clock_drives_sleeps_and_deadlines(make_group, clock, library, sleep):
    async def time_out():
        await sleep(600)
        with anyio.move_on_after(3000):
            await sleep(1e6)
        return clock.now()

    async with make_group(library=library, clock=clock) as group:
        future = group.submit(time_out)
        await clock.advance(3599)
        assert not future.done()
        await clock.advance(1)
        assert future.result(0) == 3600


async def test_the_manual_clock_waits_for_work_that_crosses_loops(make_group, clock):
    async def relay(hops):
        await anyio.sleep(1)
        return await group.run(relay, hops - 1) if hops else clock.now()

    async with make_group(clock=clock) as group:
        future = group.submit(relay, 9)
        await clock.advance(60)
        assert future.result(0) == 10


async def test_fractions_of_a_second_add_up(timed, clock):
    future = timed.schedule(0.8, int)
    for _ in range(8):
        await clock.advance(0.1)
    assert future.done()


def test_cancelled_timers_are_freed_at_once(loop):
    class Argument:
        pass

    with parked(loop):
        argument = Argument()
        freed = weakref.ref(argument)
        future = loop.schedule(3600, id, argument)
        del argument
        future.cancel()
        assert freed() is None

        loop.schedule(1800, int)  # In front, so that the cancelled ones never reach the top.
        gc.collect()
        before = len(gc.get_objects())
        for _ in range(5000):
            loop.schedule(3600, int).cancel()
        gc.collect()
        assert len(gc.get_objects()) - before < 1000
        assert loop.statistics().scheduled_jobs == 1


def test_short_timers_are_never_early_and_never_spin(loop):
    async def sleep_often():
        early, turns = 0, loop.statistics().turns
        for step in range(500):
            delay, began = (1 + step % 9) * 1e-5, time.monotonic()
            early += await loop.schedule(delay, time.monotonic) < began + delay
        return early, loop.statistics().turns - turns

    early, turns = loop.submit(sleep_often).result(3 * BACKSTOP)
    assert early == 0
    assert turns < 500 * 6


@pytest.mark.parametrize("delay", [100 * 365 * 86400, 1e300, math.inf])
def test_a_distant_timer_leaves_the_loop_usable(loop, delay):
    job, sleeper = loop.schedule(delay, int), loop.submit(asyncio.sleep, delay)
    block_until(sleeper.running)
    assert loop.submit(int).result(BACKSTOP) == 0
    sleeper.request_cancel()
    assert job.cancel()
    block_until(sleeper.cancelled)


def test_an_earlier_timer_from_another_thread_shortens_the_sleep(loop):
    rang = threading.Event()
    loop.schedule(3600, int)
    loop.submit(int).result(BACKSTOP)
    loop.schedule(0.001, rang.set)
    assert rang.wait(BACKSTOP)
