"""task_cancel="once": a waiter's Task.cancel() reaches an asyncio job as what it is."""

import asyncio
import contextlib
import threading

import anyio
import pytest
from support import BACKSTOP, parked, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def once():
    async with loopgroup.EventLoopGroup(1, task_cancel="once", max_sleep=None) as group:
        yield group


class Session:
    """Ordinary asyncio code. Its clean-up awaits until it is let go."""

    def __init__(self):
        self.events, self.may_save = [], threading.Event()

    async def run(self, *_item, task_status=None):
        try:
            self.events.append("began")
            await asyncio.sleep(BACKSTOP)
        except asyncio.CancelledError as cancellation:
            self.seen = cancellation.args, asyncio.current_task().cancelling()
            raise
        finally:
            self.events.append("saving")
            await asyncio.sleep(0.001)
            while not self.may_save.is_set():
                await asyncio.sleep(0.001)
            self.events.append("saved")

    async def reaches(self, event):
        await until(lambda: event in self.events)


async def await_future(group, fn):
    return await group.submit(fn)


async def await_periodic(group, fn):
    return await group.schedule_at_fixed_rate(0, 0.001, fn)


async def leave_task_group(group, fn):
    async with group.create_task_group() as tasks:
        tasks.start_soon(fn)


async def stay_in_task_group(group, fn):
    async with group.create_task_group() as tasks:
        tasks.start_soon(fn)
        await asyncio.sleep(BACKSTOP)


async def start_child(group, fn):
    async with group.create_task_group() as tasks:
        await tasks.start(fn)


async def read_results(group, fn):
    async with group.as_completed(fn, [1]) as results:
        await anext(results)


WAYS = {
    "run": lambda group, fn: group.run(fn),
    "run within run": lambda group, fn: group.run(group.run, fn),
    "run_on_each": lambda group, fn: group.run_on_each(fn),
    "run_on_host": lambda group, fn: group.run(group.run_on_host, fn),
    "future": await_future,
    "periodic": await_periodic,
    "leaving a task group": leave_task_group,
    "inside a task group": stay_in_task_group,
    "start": start_child,
    "as_completed": read_results,
}
EACH_WAY = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


@EACH_WAY
async def test_clean_up_that_awaits_runs_to_its_end(once, way):
    session = Session()
    waiter = asyncio.create_task(way(once, session.run))
    await session.reaches("began")
    waiter.cancel("why")
    await session.reaches("saving")
    await once.run(asyncio.sleep, 0.003)
    assert not waiter.done()
    session.may_save.set()
    await asyncio.wait([waiter])
    assert waiter.cancelled() and waiter.cancelling() == 1
    assert session.events == ["began", "saving", "saved"] and session.seen == (("why",), 1)


@EACH_WAY
@pytest.mark.parametrize("second", ["Task.cancel()", "a scope"])
async def test_a_further_cancellation_makes_it_repeat(once, way, second):
    session, scope = Session(), anyio.CancelScope()

    async def wait():
        with scope:
            await way(once, session.run)

    waiter = asyncio.create_task(wait())
    await session.reaches("began")
    waiter.cancel()
    await session.reaches("saving")
    (scope if second == "a scope" else waiter).cancel()
    await asyncio.wait([waiter])
    assert waiter.cancelled() and session.events == ["began", "saving"]


async def test_it_repeats_after_the_shutdown_timeout():
    session, clock = Session(), ManualClock()

    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            session.events.append("began")
            await asyncio.Event().wait()
        with contextlib.suppress(asyncio.CancelledError):
            session.events.append("saving")
            await asyncio.Event().wait()
        return "too late"

    options = {"task_cancel": "once", "shutdown_timeout": 60, "clock": clock}
    async with loopgroup.EventLoopGroup(1, **options) as group:
        waiter = asyncio.create_task(group.run(stubborn))
        await session.reaches("began")
        waiter.cancel()
        await session.reaches("saving")
        await clock.advance(59)
        assert group.statistics()[0].unfinished_jobs == 1
        await clock.advance(1)
        await asyncio.wait([waiter])
        assert waiter.cancelled()


@pytest.mark.parametrize("reaction", ["raise", "return", "fail", "task group"])
async def test_under_asyncio_timeout_it_ends_as_if_awaited_directly(once, reaction):
    async def outcome_of(call):
        session = Session()
        session.may_save.set()

        async def work():
            if reaction == "task group":
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(session.run())
            try:
                await session.run()
            except asyncio.CancelledError:
                if reaction == "return":
                    return "partial"
                if reaction == "fail":
                    raise KeyError from None
                raise

        async def expire():
            await session.reaches("began")
            timeout.reschedule(0)

        expiry = asyncio.create_task(expire())
        try:
            async with asyncio.timeout(None) as timeout:
                result = await call(work)
        except (TimeoutError, KeyError) as error:
            result = type(error)
        await expiry
        await asyncio.sleep(0.001)  # No cancellation is left over.
        return result, session.events, asyncio.current_task().cancelling()

    assert await outcome_of(once.run) == await outcome_of(lambda work: work())


@pytest.mark.parametrize(
    ("options", "canceller"),
    [({}, "task"), ({"task_cancel": "once"}, "scope")],
    ids=["by default", "by a scope"],
)
async def test_otherwise_it_repeats_from_the_start(options, canceller):
    session, scope = Session(), anyio.CancelScope()

    async def wait():
        with scope:
            await group.run(session.run)

    async with loopgroup.EventLoopGroup(1, **options) as group:
        waiter = asyncio.create_task(wait())
        await session.reaches("began")
        (scope if canceller == "scope" else waiter).cancel()
        await asyncio.wait([waiter])
    assert session.events == ["began", "saving"]


async def test_a_trio_job_is_cancelled_by_its_scope():
    async with loopgroup.EventLoopGroup(1, task_cancel="once", library="trio") as group:
        future = group.submit(anyio.sleep_forever)
        await until(future.running)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await future
        assert future.cancelled()


async def test_a_queued_job_is_withdrawn(once):
    session = Session()
    with parked(once.loops[0]), pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await once.run(session.run)
    assert await once.run(len, session.events) == 0


async def test_two_waiters_of_one_future_cancel_it_once_and_are_both_cancelled(once):
    session = Session()
    future = once.submit(session.run)

    async def wait():
        await future

    waiters = [asyncio.create_task(wait()) for _ in range(2)]
    await asyncio.sleep(0)
    await session.reaches("began")
    for waiter in waiters:
        waiter.cancel()
    await session.reaches("saving")
    session.may_save.set()
    await asyncio.wait(waiters)
    assert all(waiter.cancelled() for waiter in waiters) and "saved" in session.events


async def test_an_abandoned_job_cleans_up_too(once):
    session = Session()
    waiter = asyncio.create_task(once.run(session.run, abandon_on_cancel=True))
    await session.reaches("began")
    waiter.cancel()
    await asyncio.wait([waiter])
    session.may_save.set()
    await session.reaches("saved")


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="'repeat' or 'once', not 'twice'"):
        loopgroup.EventLoopGroup(task_cancel="twice")
