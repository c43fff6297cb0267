"""Future, and the Executor contract."""

import asyncio
import concurrent.futures
import threading

import anyio
import pytest
from support import BACKSTOP, parked, until

import loopgroup

pytestmark = pytest.mark.anyio


async def test_a_future_can_be_awaited_anywhere_and_again(group):
    future = group.loops[0].submit(int, "11", base=2)

    async def wait_for_it():
        return await future

    assert await future == await future == 3
    assert [await loop.run(wait_for_it) for loop in group.loops] == [3, 3]


def test_cancel_is_true_only_before_the_start(loop):
    ran = []
    with parked(loop):
        queued = loop.submit(ran.append, 1)
        assert queued.cancel() and queued.cancel() and queued.cancelled()
        assert concurrent.futures.wait([queued], 0).done == {queued}
    started, release = threading.Event(), threading.Event()
    running = loop.submit(lambda: started.set() or release.wait(BACKSTOP))
    assert started.wait(BACKSTOP)
    assert running.running() and not running.cancel()
    release.set()
    assert running.result(BACKSTOP) is True
    assert not running.cancel() and not ran


async def test_a_future_is_cancelled_only_after_its_clean_up(loop):
    cleaning, release = threading.Event(), threading.Event()

    async def endless():
        try:
            await anyio.sleep_forever()
        finally:
            cleaning.set()
            await until(release.is_set)

    future = loop.submit(endless)
    await until(future.running)
    future.request_cancel()
    await until(cleaning.is_set)
    assert not future.done()
    release.set()
    with pytest.raises(concurrent.futures.CancelledError):
        await future
    assert future.cancelled()


async def test_wait_only_observes_but_await_cancels(loop):
    future = loop.submit(anyio.sleep_forever)
    with anyio.move_on_after(0):
        await future.wait()
    await loop.run(anyio.sleep, 0)
    assert future.running()
    with anyio.move_on_after(0):
        await future
    assert future.cancelled()


async def test_a_jobs_own_cancelled_error_does_not_surface_in_the_host(loop):
    async def cancels_itself():
        asyncio.current_task().cancel()
        await asyncio.sleep(BACKSTOP)

    with pytest.raises(concurrent.futures.CancelledError):
        await loop.run(cancels_itself)


def test_a_done_callback_can_run_on_a_given_loop(group):
    first, second = group.loops
    where = concurrent.futures.Future()
    first.submit(int).add_done_callback(
        lambda _: where.set_result(loopgroup.current_loop()), loop=second
    )
    assert where.result(BACKSTOP) is second


def test_a_long_chain_of_callbacks_does_not_overflow_the_stack(loop):
    finished = threading.Event()

    def link(left):
        if not left:
            return finished.set()
        loop.submit(int).add_done_callback(lambda _: link(left - 1))

    loop.execute(link, 3000)
    assert finished.wait(BACKSTOP)


def test_blocking_on_ones_own_loop_is_refused(group, loop):
    for blocking in (
        lambda: loop.submit(int).result(),
        lambda: loop.submit(int).exception(),
        lambda: loop.termination_future.result(),
        lambda: group.termination_future.result(),
        lambda: group.map(int, "1"),
        group.shutdown,
        lambda: group.__exit__(None, None, None),
    ):
        assert isinstance(loop.submit(blocking).exception(BACKSTOP), loopgroup.DeadlockError)
    assert loop.submit(lambda: group.loops[1].submit(int).result()).result(BACKSTOP) == 0


def test_the_group_is_an_executor(group):
    assert list(group.map(pow, [2, 3], [3, 2], timeout=BACKSTOP)) == [8, 9]
    futures = [group.submit(abs, -number) for number in range(10)]
    assert {f.result() for f in concurrent.futures.as_completed(futures, BACKSTOP)} == {*range(10)}

    async def from_asyncio():
        running = asyncio.get_running_loop()
        with pytest.raises(ZeroDivisionError):
            await running.run_in_executor(group, divmod, 1, 0)
        return await running.run_in_executor(group, abs, -1)

    assert asyncio.run(from_asyncio()) == 1


def test_shutdown_can_cancel_what_has_not_started(make_group):
    group = make_group(1)
    with parked(group.loops[0]):
        queued = group.submit(int)
        group.shutdown(wait=False, cancel_futures=True)
        with pytest.raises(RuntimeError):
            group.submit(int)
    group.shutdown()
    assert queued.cancelled()
