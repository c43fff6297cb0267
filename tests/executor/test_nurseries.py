"""create_task_group, run_on_each, open_per_loop and as_completed."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import threading
import traceback

import anyio
import pytest
import trio
from support import BACKSTOP, echo, leaves, parked, serving, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


async def fail(error):
    raise error


async def test_children_run_on_every_loop_and_may_start_children(group):
    places = []

    async def branch(depth):
        places.append(loopgroup.current_loop())
        for _ in range(2 if depth else 0):
            tasks.start_soon(branch, depth - 1)

    async with group.create_task_group() as tasks:
        tasks.start_soon(branch, 5)
    assert len(places) == 63 and set(places) == set(group.loops)
    with pytest.raises(RuntimeError, match="not open"):
        tasks.start_soon(int)


async def test_a_failure_cancels_the_rest_and_all_come_in_one_group(group):
    started = threading.Event()

    async def fails_in_clean_up():
        try:
            started.set()
            await anyio.sleep_forever()
        finally:
            raise KeyError

    with pytest.raises(ExceptionGroup) as caught:
        async with group.create_task_group() as tasks:
            tasks.start_soon(fails_in_clean_up, loop=group.loops[0])
            await until(started.is_set)
            tasks.start_soon(fail, ValueError(), loop=group.loops[1])
            await anyio.sleep_forever()
    assert [type(error) for error in caught.value.exceptions] == [ValueError, KeyError]
    assert "in fails_in_clean_up" in "".join(traceback.format_exception(caught.value))


async def test_an_error_in_the_body_cancels_the_children(group):
    with pytest.raises(ExceptionGroup) as caught:
        async with group.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep_forever)
            raise KeyError
    assert [type(error) for error in caught.value.exceptions] == [KeyError]


@pytest.mark.parametrize("by", ["host", "child", "deadline", "outer scope"])
@pytest.mark.parametrize("body_waits", [False, True])
async def test_one_cancel_scope_covers_the_body_and_the_children(group, by, body_waits):
    started, ended = [], []

    async def child():
        try:
            started.append(1)
            await anyio.sleep_forever()
        finally:
            ended.append(1)

    with anyio.CancelScope() as outer:
        async with group.create_task_group() as tasks:
            for _ in range(4):
                tasks.start_soon(child)
            await until(lambda: len(started) == 4)
            if by == "child":
                tasks.start_soon(tasks.cancel_scope.cancel)
            elif by == "deadline":
                tasks.cancel_scope.deadline = anyio.current_time()
            else:
                (tasks.cancel_scope if by == "host" else outer).cancel()
            if body_waits:
                await anyio.sleep_forever()
    assert len(ended) == 4
    assert outer.cancelled_caught == (by == "outer scope")


def test_task_cancel_waits_for_the_children(group):
    futures = []

    async def nursery():
        async with group.create_task_group() as tasks:
            tasks.start_soon(anyio.sleep_forever)
            futures.append(None)

    async def main():
        task = asyncio.create_task(nursery())
        await until(lambda: futures)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        await until(lambda: not any(loop.unfinished_jobs for loop in group.statistics()))

    asyncio.run(main())


async def test_start_returns_what_the_child_reports_and_raises_what_it_fails_with(group):
    async def service(error=None, *, task_status):
        if error:
            raise error
        task_status.started(loopgroup.current_loop())
        await anyio.sleep_forever()

    async def forgetful(*, task_status):
        pass

    async with group.create_task_group() as tasks:
        assert await tasks.start(service, loop=group.loops[1]) is group.loops[1]
        with pytest.raises(KeyError):
            await tasks.start(service, KeyError())
        with pytest.raises(RuntimeError, match="started"):
            await tasks.start(forgetful)
        with anyio.move_on_after(0.01) as scope:
            await tasks.start(lambda task_status: anyio.sleep_forever())
        assert scope.cancelled_caught
        tasks.cancel_scope.cancel()


class Resources:
    def __init__(self, on_enter=None):
        self.entered, self.left = [], []
        self.on_enter = on_enter

    @contextlib.asynccontextmanager
    async def open(self):
        loop, task = loopgroup.current_loop(), anyio.get_current_task()
        if self.on_enter:
            await self.on_enter(loop)
        self.entered.append(loop.index)
        try:
            yield loop
        finally:
            await anyio.sleep(0)
            assert anyio.get_current_task() == task
            self.left.append(loop.index)


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_open_per_loop_enters_on_all_loops_at_once(make_group, library):
    arrived = []

    async def meet(loop):
        arrived.append(loop)
        await until(lambda: len(arrived) == 3)

    resources = Resources(meet)
    async with make_group(3, library=library) as group:
        async with group.open_per_loop(resources.open) as values:
            assert [await loop.run(values.get) for loop in group.loops] == list(group.loops)
            assert not resources.left
        assert sorted(resources.left) == [0, 1, 2]
        with pytest.raises(RuntimeError, match="inside the open_per_loop"):
            await group.run(values.get)


async def test_a_partial_start_is_rolled_back(make_group):
    async def enter(loop):
        if loop.index == 1:
            await anyio.sleep_forever()
        if loop.index == 2:
            await until(lambda: resources.entered)
            raise KeyError

    resources = Resources(enter)
    async with make_group(3) as group:
        with pytest.raises(ExceptionGroup) as caught:
            async with group.open_per_loop(resources.open):
                pytest.fail("entered")
    assert [type(error) for error in leaves(caught.value)] == [KeyError]
    assert resources.entered == resources.left == [0]


async def test_the_bodys_error_leaves_open_per_loop_as_it_is(group):
    resources = Resources()
    with pytest.raises(KeyError):
        async with group.open_per_loop(resources.open):
            raise KeyError
    assert len(resources.left) == 2


async def test_leaving_open_per_loop_is_bounded_by_the_shutdown_timeout(make_group):
    clock, leaving = ManualClock(), threading.Event()

    @contextlib.asynccontextmanager
    async def stubborn():
        yield
        leaving.set()
        await anyio.sleep_forever()

    async def let_time_pass():
        await until(leaving.is_set)
        await clock.advance(3600)

    group = make_group(1, clock=clock, shutdown_timeout=3600)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(let_time_pass)
        with pytest.raises(ExceptionGroup) as caught:
            async with group.open_per_loop(stubborn):
                pass
    assert caught.group_contains(TimeoutError, match="shutdown_timeout")


@pytest.mark.parametrize("turns", [0, 1, 2, 3, 5, 8, 20, 100])
async def test_open_per_loop_cancelled_at_any_moment_leaves_what_it_entered(group, turns):
    async def cancel_soon():
        for _ in range(turns):
            await anyio.sleep(0)
        tasks.cancel_scope.cancel()

    resources = Resources()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_soon)
        async with group.open_per_loop(resources.open):
            await anyio.sleep_forever()
    assert sorted(resources.entered) == sorted(resources.left)


async def test_as_completed_gives_results_as_they_finish_from_the_keys_loop(group):
    async def items():
        for key in range(20):
            yield key

    def place(key):
        return key, loopgroup.current_loop()

    async with contextlib.AsyncExitStack() as stack:
        with parked(group.loop_for(0)):
            results = await stack.enter_async_context(group.as_completed(place, items(), key=int))
            seen = [await anext(results)]
        assert seen[0][0] != 0
        seen += [result async for result in results]
    assert sorted(key for key, _ in seen) == list(range(20))
    assert all(loop is group.loop_for(key) for key, loop in seen)


async def test_unread_results_count_towards_the_limit(group):
    taken = itertools.count()
    async with group.as_completed(abs, taken, limit=5) as results:
        await anext(results)
        await anyio.wait_all_tasks_blocked()
        for loop in group.loops:
            await loop.run(int)
        await anyio.wait_all_tasks_blocked()
    assert next(taken) == 6


async def test_leaving_as_completed_cancels_the_rest(group):
    async with group.as_completed(anyio.sleep, [3600, 0, 3600]) as results:
        await anext(results)
    await until(lambda: not any(loop.unfinished_jobs for loop in group.statistics()))


@pytest.mark.parametrize("source", ["fn", "items", "key"])
async def test_a_failure_ends_as_completed(group, source):
    def invert(number):
        return 1 / number

    fn, items = (invert if source == "fn" else abs), [3, 2, 1, 0]
    with pytest.raises(ExceptionGroup) as caught:
        async with group.as_completed(
            fn,
            map(invert, items) if source == "items" else items,
            key=invert if source == "key" else None,
        ) as results:
            async for _ in results:
                pass
            pytest.fail("it seemed complete")
    assert [type(error) for error in leaves(caught.value)] == [ZeroDivisionError]


async def test_as_completed_keeps_nothing_of_past_items(group):
    counts = []
    async with group.as_completed(abs, range(6000), limit=50) as results:
        async for number in results:
            if number in (1000, 5900):
                gc.collect()
                counts.append(len(gc.get_objects()))
    assert counts[1] - counts[0] < 1500


async def test_trio_runs_on_the_loops_with_its_own_nurseries_sockets_and_scopes(make_group):
    async def client(port):
        replies = []

        async def ask(word):
            async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
                await stream.send_all(word)
                replies.append(bytes(await stream.receive_some()))

        with trio.fail_after(BACKSTOP):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(ask, b"a")
                nursery.start_soon(ask, b"b")
        return sorted(replies)

    async def trio_echo(stream):
        assert trio.lowlevel.in_trio_task()
        await echo(stream)

    async with make_group(library="trio") as group, serving(group.serve_tcp, trio_echo) as server:
        assert await group.run(client, server.port) == [b"a", b"b"]
        assert await group.run(anyio.lowlevel.current_token) is not None
        assert not await group.run(trio.lowlevel.in_trio_task)


async def test_open_per_loop_fails_rather_than_wait_for_a_start_that_was_cancelled(make_group):
    async def shut_down_once_queued():
        await until(lambda: group.statistics()[0].pending_jobs)
        group.shutdown(wait=False, cancel_futures=True)

    group = make_group(1)
    with parked(group.loops[0]):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(shut_down_once_queued)
            with pytest.raises(ExceptionGroup) as caught:
                async with group.open_per_loop(Resources().open):
                    pytest.fail("entered")
    assert [type(error) for error in leaves(caught.value)] == [concurrent.futures.CancelledError]


def test_a_trio_nursery_in_the_body_is_cancelled_without_a_trace(group):
    async def main():
        with trio.move_on_after(0) as scope:
            async with group.create_task_group(), trio.open_nursery() as nursery:
                nursery.start_soon(trio.sleep_forever)
                nursery.start_soon(trio.sleep_forever)
        return scope.cancelled_caught

    assert trio.run(main)


async def test_a_start_that_a_sibling_cuts_short_adds_no_error_of_its_own(group):
    async def never_ready(task_status):
        tasks.start_soon(fail, KeyError())
        await anyio.sleep_forever()

    for _ in range(20):
        with pytest.raises(ExceptionGroup) as caught:
            async with group.create_task_group() as tasks:
                await tasks.start(never_ready)
        assert [type(error) for error in leaves(caught.value)] == [KeyError]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_run_on_each_runs_at_once_and_answers_in_the_loops_order(make_group, library):
    ended = []

    async def last_first(word):
        index = loopgroup.current_loop().index
        await until(lambda: len(ended) == 2 - index)
        ended.append(index)
        return word, index

    async with make_group(3, library=library) as group:
        assert await group.run_on_each(last_first, "a") == [("a", 0), ("a", 1), ("a", 2)]
        assert await group.run_on_each(loopgroup.current_loop) == list(group.loops)
        assert await group.run(group.run_on_each, abs, -1) == [1, 1, 1]


@pytest.mark.parametrize("cause", ["failure", "cancellation"])
async def test_run_on_each_stops_every_call_and_waits_for_it(group, cause):
    started, cleaned = [], []

    async def work():
        started.append(None)
        try:
            if loopgroup.current_loop().index:
                await until(lambda: len(started) == 2)
                await (fail(KeyError()) if cause == "failure" else group.run_on_host(scope.cancel))
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.001)
            cleaned.append(None)

    raises = pytest.RaisesGroup(KeyError) if cause == "failure" else contextlib.nullcontext()
    async with group:
        with raises, anyio.CancelScope() as scope:
            await group.run_on_each(work)
        assert len(cleaned) == 2 and scope.cancelled_caught == (cause == "cancellation")


async def test_run_on_each_in_a_cancelled_scope_runs_nothing(group):
    calls = []
    with anyio.CancelScope() as scope:
        scope.cancel()
        await group.run_on_each(calls.append, None)
    assert scope.cancelled_caught and await group.run_on_each(len, calls) == [0, 0]


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_shutdown_leaves_open_contexts_after_other_work_innermost_first(
    make_group, library
):
    order = []

    @contextlib.asynccontextmanager
    async def context(name):
        yield name
        await anyio.sleep(0.002 * loopgroup.current_loop().index)
        order.append(name)

    async def work():
        await until(lambda: loopgroup.current_loop().state is loopgroup.LoopState.CLOSING)
        await anyio.sleep(0.01)
        order.append(await group.loops[1].run(lambda: f"work with the {outer.get()}"))

    async with (
        make_group(library=library, shutdown_timeout=BACKSTOP) as group,
        group.open_per_loop(lambda: context("database")) as outer,
        group.open_pool(anyio.sleep_forever),
        group.open_per_loop(lambda: context("server")),
    ):
        group.loops[0].execute(work)
        await group.shutdown_gracefully()
        assert order == ["work with the database", *["server"] * 2, *["database"] * 2]


async def test_one_loops_shutdown_leaves_only_its_own_context(make_group):
    resources = Resources()
    async with (
        make_group(shutdown_timeout=BACKSTOP) as group,
        group.open_per_loop(resources.open) as values,
    ):
        await group.loops[1].shutdown_gracefully()
        assert resources.left == [1] and await group.loops[0].run(values.get) is group.loops[0]


async def test_a_failure_to_leave_at_a_shutdown_is_raised_in_the_block(make_group):
    @contextlib.asynccontextmanager
    async def context():
        yield
        raise KeyError

    async with make_group(1, shutdown_timeout=BACKSTOP) as group:
        with pytest.RaisesGroup(KeyError):
            async with group.open_per_loop(context):
                await group.shutdown_gracefully()
