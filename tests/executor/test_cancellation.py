"""What a cancelled wait does to the work."""

import asyncio
import threading

import anyio
import pytest
from support import BACKSTOP, block_until, parked, until

pytestmark = pytest.mark.anyio


class Endless:
    """Async work whose clean-up takes a few turns, and may fail."""

    def __init__(self, error=None):
        self.started, self.cleaned_up = threading.Event(), threading.Event()
        self.error = error

    async def __call__(self):
        try:
            self.started.set()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.01)
            self.cleaned_up.set()
            if self.error:
                raise self.error


async def cancelled_when(condition, work, then=lambda: None):
    """Await `work()` in a scope that is cancelled once `condition()` holds."""
    results = []

    async def cancel():
        await until(condition)
        scope.cancel()
        await anyio.wait_all_tasks_blocked()
        then()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        with anyio.CancelScope() as scope:
            try:
                results.append(await work())
            except KeyError as error:
                results.append(error)
            await anyio.lowlevel.checkpoint()
    assert scope.cancelled_caught
    return results


async def test_a_cancelled_scope_submits_nothing(group):
    with anyio.move_on_after(-1) as scope:
        await group.run(pytest.fail)
    assert scope.cancelled_caught
    assert sum(loop.turns for loop in group.statistics()) == 0


async def test_a_queued_job_is_withdrawn(loop):
    ran = []
    with parked(loop):
        await cancelled_when(
            lambda: loop.statistics().pending_jobs, lambda: loop.run(ran.append, 1)
        )
        assert loop.statistics().pending_jobs == 0
    await loop.run(int)
    assert not ran


async def test_a_pending_timer_is_withdrawn(loop):
    future = loop.schedule(3600, int)
    await cancelled_when(lambda: True, lambda: future)
    assert future.cancelled() and loop.statistics().scheduled_jobs == 0


async def test_a_running_function_is_awaited_and_its_result_returned(loop):
    started, release = threading.Event(), threading.Event()

    def work():
        started.set()
        return release.wait(BACKSTOP)

    assert await cancelled_when(started.is_set, lambda: loop.run(work), release.set) == [True]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_an_async_function_is_cancelled_and_its_clean_up_awaited(make_group, library):
    async with make_group(library=library) as group:
        work = Endless()
        assert await cancelled_when(work.started.is_set, lambda: group.run(work)) == []
        assert work.cleaned_up.is_set()


async def test_an_error_in_clean_up_is_raised(loop):
    work = Endless(KeyError())
    assert await cancelled_when(work.started.is_set, lambda: loop.run(work)) == [work.error]


async def test_a_periodic_job_stops_and_its_run_is_cancelled(loop):
    work = Endless()
    future = loop.schedule_at_fixed_rate(0, 1, work)
    await cancelled_when(work.started.is_set, lambda: future)
    assert work.cleaned_up.is_set() and future.cancelled()


async def test_cancelling_the_wait_for_termination_ends_only_the_wait(group, loop):
    for future in (group.termination_future, loop.termination_future):
        await cancelled_when(lambda: True, lambda future=future: future)
        assert not future.cancel() and not future.done()
    assert await loop.run(int) == 0


async def test_abandoned_work_is_awaited_by_the_group_and_its_error_logged(make_group, logs):
    started, release = threading.Event(), threading.Event()

    def work():
        started.set()
        release.wait(BACKSTOP)
        raise KeyError("late")

    async with make_group() as group:
        await cancelled_when(started.is_set, lambda: group.run(work, abandon_on_cancel=True))
        release.set()
    assert len(logs.take("late")) == 1


def test_a_host_may_end_as_its_abandoned_jobs_finish(group, host):
    async def abandon():
        with anyio.move_on_after(0.0001):
            await group.run(anyio.sleep, 0.0001, abandon_on_cancel=True)

    for _ in range(250):
        anyio.run(abandon, backend=host)
    block_until(lambda: not any(loop.unfinished_jobs for loop in group.statistics()))


@pytest.mark.parametrize("turns", range(8))
async def test_run_cancelled_at_any_moment_runs_whole_or_not_at_all(loop, turns):
    async def cancel_soon():
        for _ in range(turns):
            await anyio.sleep(0)
        tasks.cancel_scope.cancel()

    for _ in range(20):
        ran, results = [], []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_soon)
            results.append(await loop.run(ran.append, None))
        await loop.run(int)
        assert ran == results


def test_task_cancel_waits_however_often_it_is_repeated_and_drops_the_result(loop):
    started, release = threading.Event(), threading.Event()

    async def main():
        task = asyncio.create_task(loop.run(lambda: started.set() or release.wait(BACKSTOP)))
        await until(started.is_set)
        for _ in range(3):
            task.cancel()
            await anyio.wait_all_tasks_blocked()
            assert not task.done()
        release.set()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_asyncio_timeout_waits_for_clean_up(loop):
    work = Endless()

    async def main():
        future = loop.submit(work)
        await until(work.started.is_set)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await future
        assert work.cleaned_up.is_set()

    asyncio.run(main())


def test_task_cancel_is_armed_again_when_clean_up_raises(loop):
    work, caught = Endless(KeyError()), []

    async def survive():
        try:
            await loop.run(work)
        except KeyError as error:
            caught.append(error)
        await asyncio.sleep(BACKSTOP)

    async def main():
        task = asyncio.create_task(survive())
        await until(work.started.is_set)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and caught == [work.error]

    asyncio.run(main())


def test_a_timeout_that_an_error_has_left_cancels_nothing_after_it(loop):
    work = Endless(KeyError())

    async def main():
        future = loop.submit(work)
        await until(work.started.is_set)
        with pytest.raises(KeyError):
            async with asyncio.timeout(0):
                await future
        return await asyncio.sleep(0.001, "undisturbed")

    assert asyncio.run(main()) == "undisturbed"


def test_task_cancel_is_not_lost_behind_a_scopes_cancellation(loop):
    work = Endless()

    async def main():
        scopes = []

        async def wait():
            with anyio.CancelScope() as entered:
                scopes.append(entered)
                await loop.run(work)

        task = asyncio.create_task(wait())
        await until(work.started.is_set)
        scopes[0].cancel()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_task_cancel_survives_arriving_while_a_scope_waits_for_clean_up(loop):
    started, release = threading.Event(), threading.Event()

    async def wait():
        future = loop.submit(lambda: started.set() or release.wait(BACKSTOP))
        await until(started.is_set)
        with anyio.move_on_after(0):
            waiting.set()
            await future

    async def main():
        task = asyncio.create_task(wait())
        await waiting.wait()
        await anyio.wait_all_tasks_blocked()
        task.cancel()
        await anyio.wait_all_tasks_blocked()
        release.set()
        await asyncio.wait([task])
        assert task.cancelled()

    waiting = asyncio.Event()
    asyncio.run(main())
