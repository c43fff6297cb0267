"""What our scopes and task groups promise beyond anyio's own, whose suite tests the rest."""

import asyncio
import contextlib
import gc
import inspect
import math
import random
import signal
import subprocess
import sys
import threading
import weakref

import anyio
import anyio.lowlevel
import pytest
from support import BACKSTOP, block_until, needs_our_backend, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = [pytest.mark.anyio, needs_our_backend]


def on_our_loop(main):
    with asyncio.Runner(loop_factory=loopgroup.new_event_loop) as runner:
        return runner.run(asyncio.wait_for(main(), BACKSTOP))


# ---- Delivery ----


async def in_asyncios_task_group(go_on):
    async def child():
        try:
            await anyio.sleep_forever()
        finally:
            await go_on.wait()

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(child())


async def in_a_loop(go_on):
    while not go_on.is_set():
        with contextlib.suppress(asyncio.CancelledError):
            await go_on.wait()


async def in_another_task(go_on):
    await asyncio.create_task(in_a_loop(go_on))


async def behind_a_shield(go_on):
    async def child():
        with anyio.CancelScope(shield=True):
            await go_on.wait()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(child)


@pytest.mark.parametrize(
    "resist", [in_asyncios_task_group, in_a_loop, in_another_task, behind_a_shield]
)
async def test_a_task_that_cannot_end_yet_leaves_its_loop_idle(make_group, resist):
    clock, go_on = ManualClock(), loopgroup.Event()
    group = make_group(1, clock=clock)

    async def work():
        with anyio.move_on_after(1) as scope:
            try:
                await resist(go_on)
            finally:
                await anyio.sleep(0.0001)  # A new place, so there is no waiting for the back-off.
        return scope.cancelled_caught

    future = group.submit(work)
    await clock.advance(1)  # Which returns only once the loop is idle.
    turns = group.statistics()[0].turns
    await clock.advance(0.05)
    assert turns < 200
    assert group.statistics()[0].turns - turns < 300
    assert go_on.statistics().tasks_waiting == 1
    go_on.set()
    with anyio.fail_after(BACKSTOP):
        assert await future


def test_a_task_that_swallows_many_cancellations_keeps_getting_them():
    async def main():
        with anyio.CancelScope() as scope:
            scope.cancel()
            for _ in range(80):
                with pytest.raises(asyncio.CancelledError, match=r"^Cancelled via cancel scope "):
                    await anyio.sleep_forever()
            for _ in range(80):  # A checkpoint is never spared.
                with pytest.raises(asyncio.CancelledError):
                    await anyio.lowlevel.checkpoint()
        return asyncio.current_task().cancelling()

    assert on_our_loop(main) == 0


def test_waits_that_are_shorter_than_the_back_off_are_cancelled_in_the_end():
    async def main():
        loop, swallowed = asyncio.get_running_loop(), 0
        with anyio.CancelScope() as scope:
            scope.cancel()
            while swallowed < 60:
                future = loop.create_future()
                loop.call_later(0, lambda f=future: f.done() or f.set_result(None))
                try:
                    await future
                except asyncio.CancelledError:
                    swallowed += 1
        return swallowed

    assert on_our_loop(main) == 60


def test_a_child_of_a_cancelled_group_is_cancelled_though_its_parent_has_a_shield():
    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
                child = tasks.start_soon(anyio.sleep_forever)
                await child.wait()
        return child.status.name

    assert on_our_loop(main) == "CANCELLED"


def test_a_childs_own_cancellation_does_not_hide_its_parents_task_cancel():
    async def child(outer, parent):
        with anyio.CancelScope() as inner:
            inner.cancel()
            try:
                await anyio.sleep_forever()
            finally:
                outer.cancel()
                parent.cancel()

    async def parent():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(child, tasks.cancel_scope, asyncio.current_task())

    async def main():
        task = asyncio.create_task(parent())
        await asyncio.wait([task])
        return task.cancelled()

    assert on_our_loop(main)


def test_checkpoint_if_cancelled_returns_if_a_shield_goes_up_meanwhile():
    async def main():
        with anyio.CancelScope() as outer, anyio.CancelScope() as inner:
            asyncio.get_running_loop().call_soon(setattr, inner, "shield", True)
            outer.cancel()
            await anyio.lowlevel.checkpoint_if_cancelled()
            return "went on"

    assert on_our_loop(main) == "went on"


def test_a_child_that_is_cancelled_before_its_first_step_ends_its_handle():
    async def main():
        async with anyio.create_task_group() as tasks:
            before = asyncio.all_tasks()
            child = tasks.start_soon(anyio.sleep_forever)
            (asyncio.all_tasks() - before).pop().cancel()
        await child.wait()
        return child.status.name

    assert on_our_loop(main) == "CANCELLED"


def test_a_failure_of_a_task_whose_start_was_cancelled_is_logged(logs):
    async def serve(task_status):
        try:
            await anyio.sleep_forever()
        finally:
            raise OSError("in the clean-up")

    async def main():
        async with anyio.create_task_group() as tasks:
            with anyio.move_on_after(0):
                await tasks.start(serve)

    on_our_loop(main)
    assert logs.take("OSError: in the clean-up")


# ---- Other threads ----


@pytest.mark.parametrize("how", ["cancel", "deadline", "shield"])
async def test_any_thread_can_cancel_a_scope(make_group, how):
    scopes = []

    async def work():
        with anyio.CancelScope() as outer, anyio.CancelScope(shield=True) as inner:
            if how == "shield":
                outer.cancel()
            asyncio.get_running_loop().call_soon(scopes.append, inner)
            await anyio.sleep_forever()
        return "cancelled"

    future = make_group(1, wrong_thread="raise").submit(work)
    await until(lambda: scopes)
    if how == "cancel":
        scopes[0].cancel()
        assert scopes[0].cancel_called
    else:
        setattr(scopes[0], how, 0)
    with anyio.fail_after(BACKSTOP):
        assert await future == "cancelled"


def test_a_cancel_acts_at_once_though_another_threads_is_on_its_way():
    async def main():
        with anyio.CancelScope() as scope:
            thread = threading.Thread(target=scope.cancel)
            thread.start()
            thread.join()
            scope.cancel()
            await anyio.Lock().acquire()
        return scope.cancelled_caught

    assert on_our_loop(main)


def test_a_signal_handler_can_cancel_a_scope_while_the_loop_sleeps(selector):
    loop, scopes, sleeps_on = loopgroup.new_event_loop(selector=selector), [], []

    def handle(*_):
        scopes[0].cancel()
        sleeps_on.append(loop.turn.waker.asleep)

    def send(main_thread):
        block_until(lambda: scopes and loop.turn.waker.asleep)
        signal.pthread_kill(main_thread, signal.SIGUSR1)

    async def main():
        with anyio.fail_after(BACKSTOP), anyio.CancelScope() as scope:
            scopes.append(scope)
            await anyio.sleep_forever()

    sender = threading.Thread(target=send, args=[threading.get_ident()])
    previous = signal.signal(signal.SIGUSR1, handle)
    sender.start()
    try:
        loop.run_until_complete(main())
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)
        loop.close()
    assert sleeps_on == [False]


def test_a_cancel_that_races_the_scopes_entry_is_not_lost(loop):
    async def wait_in(scope, together):
        together.wait()
        with scope:
            await anyio.sleep_forever()
        return scope.cancelled_caught

    for _ in range(300):
        scope, together = loop.submit(anyio.CancelScope).result(), threading.Barrier(2)
        future = loop.submit(wait_in, scope, together)
        together.wait()
        scope.cancel()
        assert future.result(BACKSTOP)


async def test_another_thread_cannot_start_a_task_in_a_group(group):
    async def main():
        async with anyio.create_task_group() as tasks:
            await group.loops[1].run(tasks.start_soon, anyio.sleep, 0)

    with pytest.RaisesGroup(pytest.RaisesExc(loopgroup.WrongThreadError, match="start_soon")):
        await group.loops[0].run(main)


@pytest.mark.parametrize("policy", ["warn", "raise"])
async def test_started_from_another_thread_follows_the_policy(make_group, logs, policy):
    here, there = make_group(wrong_thread=policy).loops

    async def child(task_status):
        await there.run(task_status.started, "ready")
        await anyio.sleep_forever()

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                try:
                    return await tasks.start(child)
                except loopgroup.WrongThreadError as error:
                    return str(error)

    with anyio.fail_after(BACKSTOP):
        outcome = await here.run(main)
    if policy == "warn":
        assert outcome == "ready"
        (outcome,) = logs.take()
    assert "task_status.started()" in outcome


@pytest.mark.parametrize("task_cancel", [False, True])
def test_an_empty_group_waits_for_a_task_that_starts_as_it_is_left(task_cancel):
    async def child():
        with anyio.CancelScope(shield=True):
            await anyio.sleep(0.001)
        raise KeyError("late")

    async def start_late(tasks, host):
        tasks.start_soon(child)
        if task_cancel:
            host.cancel()

    async def main():
        async with anyio.create_task_group() as tasks:
            starter = asyncio.create_task(start_late(tasks, asyncio.current_task()))
        await starter

    with pytest.RaisesGroup(KeyError):
        on_our_loop(main)


# ---- Deadlines ----


async def test_deadlines_and_timers_come_in_one_order(make_group):
    clock, chance, woken = ManualClock(), random.Random(0), []
    group = make_group(1, clock=clock)
    delays = [chance.randint(1, 30) for _ in range(300)]

    async def wait(number, delay):
        with anyio.move_on_after(chance.randint(31, 60)):  # Withdrawn from anywhere in the heap.
            if number % 3:
                await (anyio.sleep if number % 3 == 1 else asyncio.sleep)(delay)
            else:
                with anyio.move_on_after(delay):
                    await anyio.sleep_forever()
            woken.append((anyio.current_time(), number))

    for number, delay in enumerate(delays):
        group.execute(wait, number, delay)
    await clock.advance(30)
    assert woken == sorted((delay, number) for number, delay in enumerate(delays))


def test_a_timeout_that_does_not_fire_uses_no_timer_and_keeps_nothing():
    async def main():
        loop = asyncio.get_running_loop()
        loop.call_at = loop.call_later = None
        with anyio.move_on_after(1000) as scope:
            await anyio.lowlevel.checkpoint()
        gone = weakref.ref(scope)
        del scope
        return gone()

    gc.disable()
    try:
        assert on_our_loop(main) is None
    finally:
        gc.enable()


# ---- Objects of one backend under another ----


async def shielded_clean_up(outer, shield, tasks):
    """Each of the three must see the others, and a scope that is made here."""
    done = []

    async def child():
        try:
            await anyio.sleep_forever()
        finally:
            with shield:
                await anyio.sleep(0.001)
                done.append("child")

    with anyio.CancelScope() as local, outer:
        async with tasks:
            tasks.start_soon(child)
            await anyio.lowlevel.checkpoint()
            outer.deadline = -math.inf
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.001)
                done.append("parent")
            await anyio.sleep_forever()
    flags = [(each.cancel_called, each.cancelled_caught) for each in (local, outer, shield)]
    return sorted(done), flags


CLEANED_UP = ["child", "parent"], [(False, False), (True, True), (False, False)]


async def make_three():
    return anyio.CancelScope(), anyio.CancelScope(shield=True), anyio.create_task_group()


async def test_our_scopes_and_task_groups_work_on_any_host(loop):
    assert await shielded_clean_up(*await loop.run(make_three)) == CLEANED_UP


def test_anyios_own_scopes_and_task_groups_work_on_our_loops(loop):
    made = asyncio.run(make_three())
    assert loop.submit(shielded_clean_up, *made).result(BACKSTOP) == CLEANED_UP


def test_anyios_own_shield_protects_a_job_that_is_cancelled(loop):
    shield, entered, done = asyncio.run(make_three())[1], threading.Event(), []

    async def work():
        with shield:
            entered.set()
            await until(lambda: done)
            await anyio.sleep(0.001)
            done.append("cleaned up")
        await anyio.sleep_forever()

    future = loop.submit(work)
    assert entered.wait(BACKSTOP)
    future.request_cancel()
    loop.submit(done.append, "asked").result()
    loop.shutdown_gracefully(0, BACKSTOP).result()
    assert done == ["asked", "cleaned up"]


def test_anyios_own_lock_is_a_checkpoint_on_our_loops(loop):
    async def make():
        return anyio.Lock()

    async def take(lock):
        with anyio.CancelScope() as scope:
            scope.cancel("a reason")
            await lock.acquire()
        return scope.cancelled_caught, lock.locked()

    assert loop.submit(take, asyncio.run(make())).result(BACKSTOP) == (True, False)


# ---- Tools that look at coroutines ----


def test_async_methods_are_pythons_own():
    async def main():
        lock, limiter = anyio.Lock(), anyio.CapacityLimiter(1)
        semaphore, tasks = anyio.Semaphore(1), anyio.create_task_group()
        methods = [anyio.Event().wait, limiter.acquire_on_behalf_of, tasks.start]
        methods += [each.acquire for each in (lock, limiter, semaphore)]
        for each in (lock, limiter, semaphore, tasks):
            methods += [each.__aenter__, each.__aexit__]
        return [
            m
            for m in methods
            if not (inspect.isfunction(m.__func__) and inspect.iscoroutinefunction(m))
        ]

    assert on_our_loop(main) == []


PS = """
import asyncio, os, subprocess, sys, anyio, loopgroup

async def main():
    lock = anyio.Lock()
    async with lock, anyio.create_task_group() as tasks:
        tasks.start_soon(anyio.sleep_forever, name="child")
        waits = lock.acquire(), anyio.Event().wait(), anyio.Semaphore(0).acquire()
        kept = [asyncio.create_task(each, name="waiting") for each in waits]
        await anyio.wait_all_tasks_blocked()
        subprocess.run([sys.executable, "-m", "asyncio", "pstree", str(os.getpid())])
        os._exit(0)

anyio.run(main, backend_options={"loop_factory": loopgroup.new_event_loop})
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="the tool is new in 3.14")
def test_asyncios_tool_can_list_the_tasks():
    child = subprocess.run([sys.executable, "-c", PS], capture_output=True, text=True)
    if "permission" in (child.stdout + child.stderr).lower():
        pytest.skip("a process may not read its parent's memory here")
    assert child.stdout.count("(T) waiting") == 3, child.stdout + child.stderr
    assert "(T) child" in child.stdout
