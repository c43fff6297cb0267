"""Whose work it is: a starting child's, a fan-out's, and a shutdown's to finish."""

import asyncio
import threading

import anyio
import pytest
import sniffio
from support import BACKSTOP, block_until, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_starting_child_is_its_callers_until_it_has_started(make_group, library):
    running, go_on, values = threading.Event(), threading.Event(), []

    async def child(task_status):
        running.set()
        while not go_on.is_set():
            await anyio.sleep(0.001)
        await anyio.sleep(0.001)
        task_status.started("value")
        await anyio.sleep_forever()

    async def caller(tasks):
        values.append(await tasks.start(child))

    async with (
        make_group(library=library) as group,
        anyio.create_task_group() as outside,
        group.create_task_group() as tasks,
    ):
        outside.start_soon(caller, tasks)
        await until(running.is_set)
        tasks.cancel_scope.cancel()
        go_on.set()
    assert values == ["value"]


async def test_an_as_completed_block_that_fails_at_once_raises_that_alone(group):
    for _ in range(20):
        with pytest.raises(ZeroDivisionError):
            async with group.as_completed(abs, range(3)):
                raise ZeroDivisionError


@pytest.mark.parametrize("delay", [0, 0.001])
async def test_an_as_completed_block_that_times_out_raises_that_alone(group, delay):
    for _ in range(20):
        with pytest.raises(TimeoutError), anyio.fail_after(delay):
            async with group.as_completed(abs, range(10**9), limit=2) as results:
                async for _ in results:
                    pass


def test_executor_shutdown_runs_all_that_was_submitted_however_long_it_takes(make_group):
    clock = ManualClock()
    group = make_group(1, clock=clock, shutdown_timeout=1)
    futures = [group.submit(anyio.sleep, seconds) for seconds in (5, 18)]
    block_until(futures[1].running)
    group.shutdown(wait=False)
    anyio.run(clock.advance, 18)
    group.shutdown(wait=True)
    assert [future.result(0) for future in futures] == [None, None]


def test_a_done_callback_that_renews_itself_cannot_outlast_the_timeout(make_group, logs):
    group = make_group(1, shutdown_timeout=0.05)
    loop = group.loops[0]

    def again(_=None):
        loop.schedule(3600, int).add_done_callback(again, loop=loop)

    again()
    group.shutdown_gracefully().result(BACKSTOP)
    assert loop.state is loopgroup.LoopState.CLOSED
    logs.take("LoopClosedError")  # The last round's.


async def test_a_jobs_worker_thread_does_not_inherit_the_hosts_library(group):
    async def library():
        return sniffio.current_async_library()

    assert await group.run(asyncio.to_thread, lambda: asyncio.run(library())) == "asyncio"
