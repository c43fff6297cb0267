"""Calls that come twice or too late, callbacks that fail, and threads that cannot be had."""

import asyncio
import concurrent.futures
import math
import threading

import anyio
import pytest
from support import BACKSTOP, leaves, parked, until

import loopgroup

pytestmark = pytest.mark.anyio


async def test_a_task_group_serves_once(group):
    async with group.create_task_group() as tasks:
        pass
    with pytest.raises(RuntimeError, match="serves once"):
        await tasks.__aenter__()


async def test_a_child_that_its_loop_refuses_does_not_hold_the_block(group, loop):
    await loop.shutdown_gracefully()
    assert loop.shutdown_gracefully() is loop.termination_future
    async with group.create_task_group() as tasks:
        with pytest.raises(loopgroup.LoopClosedError):
            tasks.start_soon(int, loop=loop)


async def test_a_task_groups_scope_reads_like_the_hosts_own(group):
    with anyio.CancelScope() as outer:
        async with group.create_task_group() as tasks:
            scope = tasks.cancel_scope
            assert (scope.deadline, scope.shield, scope.cancel_called) == (math.inf, False, False)
            scope.shield = True
            outer.cancel()
            assert await group.run(lambda: scope.cancel_called) is False
            scope.deadline = -math.inf
            await anyio.sleep_forever()
    assert scope.cancel_called
    assert scope.cancelled_caught


def test_a_done_callback_must_be_a_function(loop):
    with pytest.raises(TypeError, match="fn must be a function, not NoneType"):
        loop.submit(int).add_done_callback(None, loop=loop)


async def test_started_may_be_called_only_once(group):
    def child(task_status):
        task_status.started()
        task_status.started()

    with pytest.raises(ExceptionGroup) as caught:
        async with group.create_task_group() as tasks:
            await tasks.start(child)
    assert ["called twice" in str(error) for error in leaves(caught.value)] == [True]


async def test_a_child_that_starts_after_its_caller_gave_up_stays_cancelled(group):
    async def child(task_status):
        try:
            await group.loops[0].run(entered.set)
            await anyio.sleep_forever()
        finally:
            task_status.started("late")

    async def give_up():
        await until(entered.is_set)
        scope.cancel()

    entered = threading.Event()
    async with group.create_task_group() as tasks, anyio.create_task_group() as own:
        own.start_soon(give_up)
        with anyio.CancelScope() as scope:
            await tasks.start(child)
    assert scope.cancelled_caught


def test_a_future_times_out_and_is_cancelled_as_the_stock_one_is(loop):
    future = loop.schedule(3600, int)
    with pytest.raises(TimeoutError):
        future.result(0.001)
    assert future.cancel()
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()


def test_a_termination_future_cannot_be_cancelled(group, loop):
    ending = group.termination_future
    ending.request_cancel()
    assert not (ending.cancel() or ending.running() or ending.done())
    assert loop.submit(abs, -1).result() == 1


def test_a_done_callback_that_exits_costs_only_itself(loop, logs):
    def leave(_future):
        raise SystemExit

    with parked(loop):
        loop.submit(int).add_done_callback(leave)
    assert loop.submit(abs, -1).result(BACKSTOP) == 1
    assert logs.take("done callback")


def test_a_failing_on_remove_is_logged_and_the_others_run(make_group, logs):
    removed = []
    first = loopgroup.LoopLocal(lambda: "first", on_remove=removed.append)
    failing = loopgroup.LoopLocal(int, on_remove=lambda value: 1 / value)
    with make_group(1) as group:
        group.submit(lambda: (first.get(), failing.get())).result()
    assert removed == ["first"]
    assert logs.take("on_remove failed")


def test_a_thread_factory_must_return_a_thread(make_group):
    with pytest.raises(TypeError, match="must return an unstarted Thread"):
        make_group(1, thread_factory=lambda target, name: None).submit(int)


def test_a_shutdown_with_no_thread_to_be_had_is_seen_through_by_its_caller(make_group, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    group = make_group(1)
    group.submit(int).result()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    # A loop cannot wait for its own end.
    assert "new thread" in str(group.submit(group.shutdown_gracefully).exception(BACKSTOP))
    assert group.shutdown_gracefully().done()


def test_a_loop_that_crashes_again_while_it_cleans_up_still_ends_its_jobs(make_group, logs):
    async def stop_twice():
        aio = asyncio.get_running_loop()
        aio.stop()
        try:
            await anyio.sleep_forever()
        finally:
            aio.stop()
            stopped_again.set()
            with anyio.CancelScope(shield=True):
                await asyncio.Future()

    stopped_again = threading.Event()
    group = make_group(1)
    future = group.submit(stop_twice)
    assert isinstance(future.exception(BACKSTOP), loopgroup.LoopClosedError)
    assert stopped_again.is_set()
    group.termination_future.result(BACKSTOP)
    assert logs.take("crashed")
    assert logs.take("could not clean up")
    logs.take()  # What asyncio says of the tasks that were left.
