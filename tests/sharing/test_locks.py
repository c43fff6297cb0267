"""Lock, Event, Semaphore and CapacityLimiter, shared by loops and hosts."""

import asyncio
import contextlib
import gc
import os
import signal
import threading

import anyio
import anyio.lowlevel
import pytest
from support import BACKSTOP, block_until, needs_our_backend, parked, until

import loopgroup

pytestmark = pytest.mark.anyio

KINDS = {
    "lock": lambda module: module.Lock(),
    "semaphore": lambda module: module.Semaphore(1, max_value=1),
    "limiter": lambda module: module.CapacityLimiter(1),
}


@pytest.fixture(params=KINDS)
def make(request):
    return KINDS[request.param]


def waiting(primitive):
    return primitive.statistics().tasks_waiting


async def visit(primitive, visitors=None, name=None):
    async with primitive:
        if visitors is not None:
            visitors.append(name)
    return "got it"


@pytest.mark.parametrize("maker", ["loopgroup", pytest.param("anyio", marks=needs_our_backend)])
async def test_tasks_on_any_loop_get_it_in_the_order_that_they_asked(make_group, make, maker):
    group, trios = make_group(wrong_thread="raise"), make_group(1, library="trio")
    shared = make(loopgroup) if maker == "loopgroup" else await group.run(make, anyio)
    assert isinstance(shared, type(make(loopgroup)).__mro__[:-1])
    visitors, places = [], [*group.loops, trios, None] * 2
    with anyio.fail_after(BACKSTOP):
        async with anyio.create_task_group() as tasks, shared:
            for number, place in enumerate(places):
                call = (visit,) if place is None else (place.run, visit)
                tasks.start_soon(*call, shared, visitors, number)
                await until(lambda: waiting(shared) == number + 1)  # noqa: B023
    assert visitors == list(range(len(places)))


async def test_an_event_wakes_tasks_everywhere_from_a_plain_thread(make_group):
    group, trios = make_group(wrong_thread="raise"), make_group(1, library="trio")
    event = loopgroup.Event()
    with anyio.fail_after(BACKSTOP):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(event.wait)
            for place in [*group.loops, trios]:
                tasks.start_soon(place.run, event.wait)
            await until(lambda: waiting(event) == 4)
            await anyio.to_thread.run_sync(event.set)
    assert (event.is_set(), waiting(event)) == (True, 0)


async def test_a_cancelled_task_takes_nothing_even_if_it_is_free(loop, make):
    shared = make(loopgroup)

    async def try_cancelled():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await shared.acquire()
        return scope.cancelled_caught

    assert await try_cancelled()
    assert await loop.run(try_cancelled)
    shared.acquire_nowait()


async def test_a_hand_off_that_meets_task_cancel_goes_to_the_next(group, make):
    shared, tasks = make(loopgroup), []

    async def first():
        tasks.append(asyncio.current_task())
        await visit(shared)

    await shared.acquire()
    cancelled = group.loops[0].submit(first)
    await until(lambda: waiting(shared) == 1)
    second = group.loops[1].submit(visit, shared)
    await until(lambda: waiting(shared) == 2)
    with parked(group.loops[0]):
        shared.release()
        tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
    with anyio.fail_after(BACKSTOP):
        assert await second == "got it"
        await cancelled.wait()
    assert cancelled.cancelled()


@pytest.mark.parametrize("handed_over", ["before the close", "after the close"])
@pytest.mark.parametrize("factory", [asyncio.SelectorEventLoop, loopgroup.new_event_loop])
def test_a_waiter_whose_loop_has_closed_does_not_keep_it(loop, logs, make, factory, handed_over):
    shared, may_release = make(loopgroup), loopgroup.Event()

    async def hold():
        async with shared:
            await may_release.wait()

    def release():
        may_release.set()
        holder.result(BACKSTOP)

    holder = loop.submit(hold)
    block_until(lambda: waiting(may_release))
    with contextlib.closing(factory()) as doomed:
        left = [doomed.create_task(visit(shared)) for _ in range(2)]
        doomed.run_until_complete(asyncio.sleep(0))
        follower = loop.submit(visit, shared)
        block_until(lambda: waiting(shared) == 3)
        if handed_over == "before the close":
            release()
    release()
    assert follower.result(BACKSTOP) == "got it"
    del left, doomed
    gc.collect()
    logs.take("Task was destroyed but it is pending")
    assert loop.submit(visit, shared).result(BACKSTOP) == "got it"


async def test_unshared_use_posts_nothing(monkeypatch, make):
    shared, event = make(loopgroup), loopgroup.Event()
    token = anyio.lowlevel.current_token().native_token
    with monkeypatch.context() as patch:
        name = "call_soon_threadsafe" if hasattr(token, "call_soon") else "run_sync_soon"
        patch.setattr(type(token), name, None)
        async with anyio.create_task_group() as tasks, shared:
            tasks.start_soon(visit, shared)
            tasks.start_soon(event.wait)
            await until(lambda: waiting(shared) and waiting(event))
            event.set()
    assert waiting(shared) == 0


@pytest.mark.parametrize("factory", [asyncio.SelectorEventLoop, loopgroup.new_event_loop])
def test_a_signal_handler_can_set_an_event(factory):
    event, main_thread = loopgroup.Event(), threading.get_ident()
    previous = signal.signal(signal.SIGUSR1, lambda *_: event.set())
    sender = threading.Timer(0.05, signal.pthread_kill, [main_thread, signal.SIGUSR1])

    async def main():
        sender.start()
        with anyio.fail_after(BACKSTOP) as scope:
            await event.wait()
        return scope.cancel_called

    try:
        with asyncio.Runner(loop_factory=factory) as runner:
            assert not runner.run(main())
    finally:
        sender.join()
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("factory", [asyncio.SelectorEventLoop, loopgroup.new_event_loop])
@pytest.mark.parametrize("kind", ["event", "semaphore"])
def test_a_waiter_is_woken_after_its_loop_has_moved_to_another_thread(factory, kind):
    event, semaphore = loopgroup.Event(), loopgroup.Semaphore(0)
    wait, wake = (
        (event.wait, event.set) if kind == "event" else (semaphore.acquire, semaphore.release)
    )

    async def wake_from_a_task():
        wake()

    with contextlib.closing(factory()) as loop:
        loop.set_debug(True)  # So that a call from the wrong thread raises.
        loop.slow_callback_duration = BACKSTOP
        waiter = loop.create_task(wait())
        loop.run_until_complete(until(lambda: waiting(event) or waiting(semaphore)))
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            block_until(loop.is_running)
            asyncio.run(wake_from_a_task())
            block_until(waiter.done)
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
        assert waiter.exception() is None


def test_an_event_that_is_set_as_the_loop_decides_to_sleep_wakes_it(make_group):
    event = loopgroup.Event()

    def strategy(is_busy):  # It stands for a finalizer or a signal's handler.
        if not is_busy and waiting(event):
            event.set()
        return loopgroup.Select.WAIT

    make_group(1, select_strategy=strategy).submit(event.wait).result(BACKSTOP)


async def test_a_borrower_that_cannot_be_hashed_takes_no_token():
    limiter = loopgroup.CapacityLimiter(1)
    with pytest.raises(TypeError, match="unhashable"):
        await limiter.acquire_on_behalf_of([])
    assert limiter.borrowed_tokens == 0


def test_two_loops_that_ask_for_one_borrower_together_take_one_token(group):
    limiter, together = loopgroup.CapacityLimiter(3), threading.Barrier(2)
    limiter.acquire_on_behalf_of_nowait("another")

    class Borrower:
        def __hash__(self):  # Keeps the two loops in step.
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait(BACKSTOP)
            return 0

    borrower = Borrower()
    asks = [loop.submit(limiter.acquire_on_behalf_of, borrower) for loop in group.loops]
    errors = [str(error) for ask in asks if (error := ask.exception(BACKSTOP))]
    together.abort()
    assert errors == ["this borrower is already holding one of this CapacityLimiter's tokens"]
    limiter.release_on_behalf_of(borrower)
    assert limiter.borrowed_tokens == 1


def test_a_limiter_reports_the_size_that_it_has_after_two_changes_overlap():
    class Overtaken(int):
        def __gt__(self, other):  # Called in the middle of the change, by min().
            limiter.total_tokens = 5
            return int(self) > other

    limiter = loopgroup.CapacityLimiter(1)
    limiter.total_tokens = Overtaken(2)
    with contextlib.suppress(anyio.WouldBlock):
        for borrower in range(10):
            limiter.acquire_on_behalf_of_nowait(borrower)
    assert limiter.borrowed_tokens == limiter.total_tokens


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_hands_nothing_to_its_parents_waiters(group):
    limiter = loopgroup.CapacityLimiter(0)
    asks = [group.submit(limiter.acquire_on_behalf_of, number) for number in range(2)]
    block_until(lambda: waiting(limiter) == 2)
    for loop in group.loops:
        loop.submit(int).result(BACKSTOP)  # Interpreted, it may still hold the limiter's lock.
    if not (child := os.fork()):
        try:
            limiter.total_tokens = 1
            limiter.acquire_on_behalf_of_nowait(0)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitpid(child, 0)[1]
    limiter.total_tokens = 2
    for ask in asks:
        ask.result(BACKSTOP)
    assert status == 0


async def test_a_borrower_cannot_wait_twice():
    limiter = loopgroup.CapacityLimiter(0)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(limiter.acquire_on_behalf_of, "one")
        await until(lambda: waiting(limiter))
        with pytest.raises(RuntimeError, match="already holding"):
            await limiter.acquire_on_behalf_of("one")
        with pytest.raises(RuntimeError, match="isn't holding"):
            limiter.release_on_behalf_of("one")
        limiter.total_tokens = 2
    assert limiter.statistics().borrowers == ("one",)


@needs_our_backend
def test_a_lock_made_at_import_is_one_lock_for_loops_that_first_use_it_together(
    group, monkeypatch, make
):
    shared = make(anyio)
    backend, making = group.loops[0].token.backend_class, threading.Barrier(2)

    def slowly(create):
        def wait_for_the_other(*args, **options):
            with contextlib.suppress(threading.BrokenBarrierError):
                making.wait(0.1)
            return create(*args, **options)

        return wait_for_the_other

    for name in ("create_lock", "create_semaphore", "create_capacity_limiter"):
        monkeypatch.setattr(backend, name, slowly(getattr(backend, name)))

    async def try_it():
        with contextlib.suppress(anyio.WouldBlock):
            shared.acquire_nowait()
            return True
        return False

    futures = [loop.submit(try_it) for loop in group.loops]
    assert sorted(future.result(BACKSTOP) for future in futures) == [False, True]


async def test_anyios_memory_stream_still_warns_when_it_is_shared(group, logs):
    send, receive = anyio.create_memory_object_stream()
    with send, receive:
        received = group.loops[0].submit(receive.receive)
        await until(lambda: send.statistics().tasks_waiting_receive)
        await group.loops[0].run(int)
        await group.loops[1].run(send.send, "item")
        assert await received == "item"
    [warning] = logs.take("Non-thread-safe")
    assert warning.index("loopgroup.Lock") < warning.index("loopgroup[sync]")


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_dump_says_who_holds_the_lock_that_a_task_waits_for(make_group, library):
    group, lock, go_on = make_group(library=library), loopgroup.Lock(), loopgroup.Event()

    async def keeper():
        async with lock:
            await go_on.wait()

    futures = [group.loops[0].submit(keeper)]
    await until(lambda: waiting(go_on))
    futures.append(group.loops[1].submit(visit, lock))
    await until(lambda: waiting(lock))
    dump = group.dump_tasks()
    go_on.set()
    for future in futures:
        await future
    [[holder], [waiter]] = [loop.tasks for loop in dump.loops]
    assert holder.held_by == ()
    assert f"waiting for a lock held by {keeper.__qualname__}" in str(waiter)
