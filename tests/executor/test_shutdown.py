"""The end of a loop and of a group."""

import asyncio
import concurrent.futures
import contextlib
import selectors
import threading
import time

import anyio
import pytest
from support import BACKSTOP, block_until, parked, tcp_pair, until

import loopgroup
from loopgroup import LoopClosedError, LoopState, Select
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio
libraries = pytest.mark.parametrize("library", ["asyncio", "trio"])


def test_a_loop_passes_through_each_state(make_group):
    group = make_group(1)
    loop = group.loops[0]
    states = [loop.state]
    with parked(loop):
        states.append(loop.state)
        accepted = [loop.submit(abs, -number) for number in range(3)]
        assert loop.shutdown_gracefully() is loop.termination_future
        states.append(loop.state)
        with pytest.raises(LoopClosedError, match="shutting down"):
            loop.execute(int)
    group.termination_future.result(BACKSTOP)
    assert [*states, loop.state] == list(LoopState)
    assert [future.result(0) for future in accepted] == [0, 1, 2]


async def test_a_closed_group_refuses_everything(make_group):
    async with make_group() as group:
        pass
    assert group.termination_future.done()
    ours, theirs = tcp_pair()
    with ours, theirs:
        for offer in (
            lambda: group.run(int),
            lambda: group.submit(int),
            lambda: group.schedule(1, int),
            lambda: group.register(ours),
            lambda: group.next().execute_after_turn(int),
            lambda: group.next().add_shutdown_hook(int),
            lambda: group.next().token,
        ):
            with pytest.raises(LoopClosedError):
                await offer()
        assert ours.fileno() >= 0


def test_one_loop_can_end_while_the_others_go_on(group):
    first, second = group.loops
    first.shutdown_gracefully().result(BACKSTOP)
    assert second.submit(int).result(BACKSTOP) == 0
    assert not group.termination_future.done()


@libraries
async def test_a_normal_exit_cancels_timers_and_lets_loops_finish_together(make_group, library):
    async def relay(hops):
        await until(lambda: group.loops[2].state is LoopState.CLOSING)
        if hops:
            group.execute(relay, hops - 1)
        else:
            finished.append(group.schedule(0, int))

    finished = []
    async with make_group(3, library=library) as group:
        timers = [group.schedule(3600, int), group.schedule_at_fixed_rate(0, 0.001, int)]
        group.execute(relay, 30)
    assert all(future.cancelled() for future in [*timers, finished[0]])


async def test_outside_work_extends_the_quiet_period(make_group):
    clock = ManualClock()
    group = make_group(clock=clock)
    group.shutdown_gracefully(quiet_period=20, timeout=1000)
    for _ in range(5):
        await clock.advance(19)
        assert await group.run(int) == 0
    await clock.advance(20)
    with pytest.raises(LoopClosedError):
        group.execute(int)
    await group.termination_future


async def test_the_timeout_ends_a_quiet_period_that_never_gets_quiet(make_group):
    clock = ManualClock()
    group = make_group(clock=clock)
    group.shutdown_gracefully(quiet_period=20, timeout=20)
    group.shutdown_gracefully(quiet_period=100, timeout=100)  # The first call wins.
    await clock.advance(15)
    await group.run(int)
    await clock.advance(5)
    with pytest.raises(LoopClosedError):
        group.execute(int)
    await group.termination_future


@libraries
async def test_the_timeout_cancels_work_and_the_block_says_so(make_group, library):
    def again():
        group.execute(again)

    for endless in (anyio.sleep_forever, again):
        with pytest.raises(TimeoutError, match="shutdown_timeout"):
            async with make_group(library=library, shutdown_timeout=0.02) as group:
                group.execute(endless)


def test_a_blocked_function_is_logged_at_the_timeout_and_waited_for(make_group, logs):
    group = make_group(1)
    with parked(group.loops[0]):
        queued = group.submit(int)
        ended = group.shutdown_gracefully(timeout=0.01)
        assert "in park" in logs.wait_for("the wait goes on")[0]
        block_until(queued.cancelled)
        assert not ended.done()
    ended.result(BACKSTOP)


def test_a_blocked_hook_is_logged_at_the_timeout_and_waited_for(make_group, logs):
    released = threading.Event()

    def stuck_hook():
        released.wait(6 * BACKSTOP)

    group = make_group(1)
    group.submit(group.loops[0].add_shutdown_hook, stuck_hook).result(BACKSTOP)
    ended = group.shutdown_gracefully(timeout=0)
    try:
        assert "in stuck_hook" in logs.wait_for("the wait goes on")[0]
        assert not ended.done()
    finally:
        released.set()
    ended.result(BACKSTOP)


async def test_an_exception_does_not_wait_for_a_peer_to_read(make_group):
    ours, theirs = tcp_pair()
    with theirs, pytest.raises(KeyError):
        async with make_group(1, clock=ManualClock(), shutdown_timeout=3600) as group:
            channel = await group.register(ours)
            await group.run(channel.write_and_flush, bytes(32 << 20))
            raise KeyError
    assert ours.fileno() == -1


def test_the_threads_of_a_loops_default_executor_are_joined(make_group):
    workers = []

    def linger():
        workers.append(threading.current_thread())
        time.sleep(0.1)

    with make_group(1) as group:
        group.execute(lambda: asyncio.get_running_loop().run_in_executor(None, linger))
    assert [worker.is_alive() for worker in workers] == [False]


@libraries
async def test_an_exception_cancels_work_at_once_but_lets_it_clean_up(make_group, library):
    cleaned_up = []

    async def endless():
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                cleaned_up.append(await group.run(abs, -1))

    with pytest.raises(KeyError):
        async with make_group(library=library, shutdown_timeout=3600) as group:
            future = group.submit(endless)
            await until(future.running)
            raise KeyError
    assert future.cancelled() and cleaned_up == [1]


@pytest.mark.parametrize("turns", range(6))
async def test_a_block_cancelled_at_any_moment_still_joins_its_threads(make_group, turns):
    async def cancel_soon():
        for _ in range(turns):
            await anyio.sleep(0)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel_soon)
        async with make_group(shutdown_timeout=3600) as group:
            future = group.submit(anyio.sleep_forever)
            await group.run(int)
    assert future.cancelled() and group.termination_future.done()


def test_cancelling_a_sleeper_completes_a_graceful_shutdown(make_group):
    group = make_group()
    sleeper = group.submit(anyio.sleep_forever)
    block_until(sleeper.running)
    ended = group.shutdown_gracefully(timeout=3600)
    sleeper.request_cancel()
    ended.result(BACKSTOP)
    assert sleeper.cancelled()


def test_a_submission_that_races_the_shutdown_runs_or_is_refused(make_group):
    def submit_until_refused(group, futures):
        with contextlib.suppress(LoopClosedError):
            while len(futures) < 2000:
                futures.append(group.submit(int))

    for _ in range(10):
        group, futures = make_group(), []
        threads = [
            threading.Thread(target=submit_until_refused, args=[group, futures]) for _ in range(4)
        ]
        for thread in threads:
            thread.start()
        block_until(lambda futures=futures: futures)
        group.shutdown()
        for thread in threads:
            thread.join()
        assert [future.result(0) for future in futures] == [0] * len(futures)


@libraries
def test_channels_close_then_hooks_run_then_locals_are_removed(make_group, library, logs):
    order = []

    class Watcher(loopgroup.ChannelHandler):
        def channel_inactive(self, ctx):
            order.append("channel")

    async def async_hook():
        await anyio.sleep(0)
        order.append("async hook")
        loop.add_shutdown_hook(lambda: order.append("added hook"))

    local = loopgroup.LoopLocal(lambda: "local", lambda v: order.append((v, loop.in_loop())))
    ours, theirs = tcp_pair()
    with theirs, make_group(1, library=library) as group:
        loop = group.loops[0]
        for hook in (async_hook, lambda: 1 / 0, lambda: order.append("hook")):
            loop.add_shutdown_hook(hook)
        loop.execute(local.get)
        loop.execute(loop.register, ours, lambda c: c.pipeline.add_last(Watcher()))
    assert order == ["channel", "async hook", "hook", "added hook", ("local", True)]
    assert len(logs.take("ZeroDivisionError")) == 1


def test_a_loop_local_has_one_value_a_loop(group):
    local = loopgroup.LoopLocal(object)
    values = [loop.submit(local.get).result(BACKSTOP) for loop in group.loops * 2]
    assert values[:2] == values[2:] and values[0] is not values[1]
    with pytest.raises(RuntimeError, match="not one of a group's loops"):
        local.get()


def test_loop_locals_are_removed_newest_first(make_group):
    removed = []
    pool = loopgroup.LoopLocal(lambda: "pool", removed.append)
    client = loopgroup.LoopLocal(lambda: f"client of the {pool.get()}", removed.append)
    with make_group(1) as group:
        group.execute(client.get)
    assert removed == ["client of the pool", "pool"]


def test_tasks_that_jobs_left_behind_are_cancelled(make_group):
    with make_group(1) as group:
        stray = group.submit(lambda: asyncio.ensure_future(asyncio.sleep(3600))).result(BACKSTOP)
    assert stray.cancelled()


def test_cancelling_all_tasks_does_not_end_a_loop(loop):
    loop.submit(lambda: [task.cancel() for task in asyncio.all_tasks()]).result(BACKSTOP)
    loop.submit(asyncio.sleep, 0.001).result(BACKSTOP)
    assert loop.state is LoopState.RUNNING


@libraries
@pytest.mark.parametrize("part", ["strategy", "selector"])
async def test_a_crashed_loop_fails_its_waiters_and_the_block(make_group, logs, library, part):
    crash, doomed, cleaned_up = ZeroDivisionError("crash"), threading.Event(), []

    def strategy(has_jobs):
        if doomed.is_set():
            raise crash
        return Select.WAIT

    class Fragile(selectors.DefaultSelector):
        def select(self, timeout=None):
            strategy(False)
            return super().select(timeout)

    async def endless():
        try:
            doomed.set()
            await anyio.sleep_forever()
        finally:
            cleaned_up.append(True)

    options = {"select_strategy": strategy} if part == "strategy" else {"selector": Fragile}
    with pytest.raises(ZeroDivisionError):
        async with make_group(1, library=library, **options) as group:
            timer = group.schedule(3600, int)
            with pytest.raises(LoopClosedError, match="crashed") as caught:
                await group.run(endless)
    assert caught.value.__cause__ is timer.exception(0).__cause__ is crash
    assert group.loops[0].termination_future.exception(0) is crash
    assert group.termination_future.result(0) is None
    assert cleaned_up and len(logs.take("crashed")) == 1


def test_stopping_the_asyncio_loop_is_a_crash_and_not_a_hang(make_group, logs):
    with pytest.raises(RuntimeError, match="stopped"), make_group(1) as group:
        group.execute(lambda: asyncio.get_running_loop().stop())
        concurrent.futures.wait([group.termination_future], BACKSTOP)
    assert logs.take("crashed")


@pytest.mark.timeout(300)  # On a crowded machine, each hand-over between threads waits its turn.
def test_many_groups_come_and_go_without_a_trace(selector):
    for number in range(1000):
        with loopgroup.EventLoopGroup(
            2, selector=selector, max_sleep=None, shutdown_timeout=3600
        ) as group:
            futures = [group.submit(int) for _ in range(number % 3)]
        assert all(future.done() for future in futures)


def test_a_ctrl_c_as_the_block_begins_to_close_still_joins_the_threads(make_group):
    def interrupt():
        raise KeyboardInterrupt

    # The callback runs on this thread, in the middle of the shutdown's start.
    group = make_group()
    sleeper = group.submit(anyio.sleep_forever)
    group._threads[0].when_closing(interrupt)
    with pytest.raises(KeyboardInterrupt), group:
        pass
    assert sleeper.cancelled() and group.termination_future.done()


def test_the_timeout_also_bounds_hooks_and_async_generators(make_group):
    async def stubborn():
        try:
            yield
        finally:
            await anyio.sleep_forever()

    async def begin():
        await anext(generator)

    generator, group = stubborn(), make_group(1)
    group.submit(begin).result(BACKSTOP)
    for _ in range(2):
        group.loops[0].add_shutdown_hook(anyio.sleep_forever)
    group.shutdown_gracefully(timeout=0.2).result(BACKSTOP)
    assert generator.ag_frame is None


def test_jobs_that_wait_for_other_work_are_cancelled_with_it_and_do_not_fail(make_group):
    async def wait_for_timer():
        await group.schedule(3600, int)

    async def nested():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_for_timer)
            async with group.as_completed(anyio.sleep, [3600] * 2) as results:
                await anext(results)

    for _ in range(10):
        with contextlib.suppress(KeyError), make_group() as group:
            future = group.submit(nested)
            block_until(lambda g=group: sum(loop.unfinished_jobs for loop in g.statistics()) == 3)
            raise KeyError
        assert future.cancelled()
