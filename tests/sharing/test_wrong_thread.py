"""Ordinary objects that are shared between threads: it works, or it says why not."""

import asyncio
import contextlib
import socket
import ssl
import sys
import threading
import traceback

import anyio
import pytest
import trio
from support import BACKSTOP, block_until, leaves, parked, until

import loopgroup

pytestmark = pytest.mark.anyio


@pytest.fixture
def stock_anyio(monkeypatch):
    """Our backend's locks can be shared: test_locks.py has those cases."""
    monkeypatch.setenv("LOOPGROUP_ANYIO", "stock")


def text_of(error):
    return "".join(traceback.format_exception(error))


async def test_a_limiter_that_two_loops_share_warns_and_does_not_stall(stock_anyio, group, logs):
    limiter = await group.loops[0].run(anyio.CapacityLimiter, 1)
    release = threading.Event()

    async def hold():
        async with limiter:
            await until(release.is_set)

    async def follow():
        async with limiter:
            return "got it"

    with anyio.fail_after(BACKSTOP):
        holder = group.loops[0].submit(hold)
        await until(lambda: limiter.borrowed_tokens)
        follower = group.loops[1].submit(follow)
        await until(lambda: limiter.statistics().tasks_waiting)
        release.set()
        assert (await holder, await follower) == (None, "got it")
    [warning] = logs.take("Non-thread-safe")
    for part in ("loopgroup-0", "loopgroup-1", "in hold", "aiologic", "loopgroup[sync]"):
        assert part in warning


def test_calls_are_handed_over_in_order_with_one_warning_for_each_place(loop, logs):
    aio = loop.submit(asyncio.get_running_loop).result()
    calls = []
    for number in range(100):
        aio.call_soon(calls.append, number)
        aio.call_soon_threadsafe(calls.append, -number)
    done = threading.Event()
    aio.call_later(0.001, done.set)
    assert done.wait(BACKSTOP)
    assert calls == [signed for number in range(100) for signed in (number, -number)]
    assert len(logs.take("Non-thread-safe")) == 2


def test_a_timer_is_cancelled_from_another_thread(loop, logs):
    fired, later = [], threading.Event()
    aio = loop.submit(asyncio.get_running_loop).result()
    with parked(loop):
        aio.call_later(0, fired.append, "cancelled").cancel()
        aio.call_later(0, later.set)
    assert later.wait(BACKSTOP)
    assert fired == []
    assert logs.take("Non-thread-safe")


def test_readers_are_added_and_removed_from_another_thread(loop, logs):
    aio = loop.submit(asyncio.get_running_loop).result()
    ours, theirs = socket.socketpair()
    with ours, theirs:
        read = threading.Event()
        aio.add_reader(ours, lambda: (ours.recv(1), read.set()))
        theirs.send(b"x")
        assert read.wait(BACKSTOP)
        aio.remove_reader(ours)
        loop.submit(lambda: None).result()
        assert loop.submit(aio.remove_reader, ours).result() is False
    assert len(logs.take("Non-thread-safe")) == 2


@pytest.mark.parametrize("how", ["option", "variable", "debug"])
def test_raise_refuses_the_call_and_leaves_the_loop_whole(make_group, monkeypatch, how):
    if how == "variable":
        monkeypatch.setenv("LOOPGROUP_WRONG_THREAD", " Raise")
    with make_group(1, wrong_thread="raise" if how == "option" else None) as group:
        aio = group.submit(asyncio.get_running_loop).result()
        group.submit(aio.set_debug, how == "debug").result()
        group.submit(setattr, aio, "slow_callback_duration", 99).result()
        called = []
        for call in (aio.call_soon, lambda *args: aio.call_later(0, *args)):
            with pytest.raises(loopgroup.WrongThreadError, match=r"MainThread.*loopgroup-0"):
                call(called.append, 1)

        future = group.submit(aio.create_future).result()

        async def wait():
            return await future

        waiting = [group.submit(wait) for _ in range(3)]
        group.submit(lambda: None).result()
        with pytest.raises(loopgroup.WrongThreadError):
            future.set_result("set all the same")
        assert [each.result(BACKSTOP) for each in waiting] == ["set all the same"] * 3
        assert called == []


def test_a_bad_policy_is_refused_by_name(monkeypatch):
    with pytest.raises(ValueError, match="wrong_thread must be 'warn' or 'raise'"):
        loopgroup.new_event_loop(wrong_thread="ignore")
    monkeypatch.setenv("LOOPGROUP_WRONG_THREAD", "ignore")
    with pytest.raises(ValueError, match="LOOPGROUP_WRONG_THREAD must be"):
        loopgroup.EventLoopGroup(1)


@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_a_job_that_sets_a_stock_hosts_event_wakes_it(make_group, logs, policy):
    async def main():
        host, event = asyncio.get_running_loop(), asyncio.Event()
        async with make_group(wrong_thread=policy) as group:
            async with make_group():
                pass  # A block inside another must not take the guard away.
            setting = []
            host.call_soon(lambda: setting.append(group.schedule(0.01, event.set)))
            await event.wait()
            await setting[0].wait()
        assert "call_soon" not in vars(host)
        return setting[0].exception()

    error = asyncio.run(main())
    assert isinstance(error, loopgroup.WrongThreadError) == (policy == "raise")
    assert len(logs.take("Non-thread-safe")) == (policy == "warn")


@pytest.fixture(scope="module", params=["asyncio", "uvloop"])
def run(request):
    library = pytest.importorskip(request.param)
    library.run(asyncio.sleep(0))  # libuv keeps the descriptors of its first run.
    return library.run


@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_a_host_is_watched_in_a_plain_block_too(make_group, logs, policy, run):
    async def main():
        host = asyncio.get_running_loop()
        future = host.create_future()
        with make_group(wrong_thread=policy) as group:
            waiting = [asyncio.shield(future) for _ in range(3)]
            setting = group.submit(future.set_result, "set")
            error = setting.exception(BACKSTOP)
            assert await asyncio.wait_for(asyncio.gather(*waiting), BACKSTOP) == ["set"] * 3
        assert "call_soon" not in vars(host)
        return error

    error = run(main())
    assert isinstance(error, loopgroup.WrongThreadError) == (policy == "raise")
    assert len(logs.take("Non-thread-safe")) == (policy == "warn")


@pytest.mark.parametrize("policy", ["warn", "raise"])
def test_an_asyncio_server_is_closed_whole_or_not_at_all(make_group, logs, policy):
    with make_group(1, wrong_thread=policy) as group:
        server = group.submit(asyncio.start_server, print, "127.0.0.1", 0).result()
        [listener] = server.sockets
        with parked(group.loops[0]):
            with contextlib.suppress(loopgroup.WrongThreadError):
                server.close()
            assert listener.fileno() >= 0  # Its loop still watches that number.
        assert group.submit(server.is_serving).result() == (policy == "raise")
        group.submit(server.close).result()
        assert listener.fileno() < 0
    assert len(logs.take("server.close()")) == (policy == "warn")


def test_what_cannot_be_handed_over_is_refused_before_it_begins(group):
    owner, other = group.loops
    aio = owner.submit(asyncio.get_running_loop).result()
    ours, theirs = socket.socketpair()
    spare = ours.dup()
    transport, protocol = owner.submit(aio.create_connection, asyncio.Protocol, sock=ours).result()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)

    async def send_file():
        with open(__file__, "rb") as file:
            await asyncio.get_running_loop().sendfile(transport, file)

    with theirs, spare:
        for future in (
            other.submit(aio.create_connection, asyncio.Protocol, sock=spare),
            other.submit(aio.start_tls, transport, protocol, context, server_hostname="a.test"),
            other.submit(send_file),
        ):
            assert isinstance(future.exception(BACKSTOP), loopgroup.WrongThreadError)
        assert owner.statistics().channels == 1
        owner.execute(transport.write, b"first")
        assert theirs.recv(99) == b"first"


async def test_asyncios_own_complaint_gains_the_remedy_once(group):
    event = asyncio.Event()
    first = group.loops[0].submit(event.wait)
    await group.loops[0].run(anyio.sleep, 0)
    with pytest.raises(RuntimeError, match="bound to a different event loop") as caught:
        await group.loops[0].run(group.loops[1].run, event.wait)
    [note] = caught.value.__notes__
    assert "LoopLocal" in note
    first.request_cancel()


async def test_a_hosts_event_on_a_loop_of_the_other_library_names_sharing(make_group, host):
    event = anyio.Event()
    async with make_group(library="trio" if host == "asyncio" else "asyncio") as group:
        with pytest.raises((RuntimeError, TypeError)) as caught:
            await group.run(event.wait)
    assert "the cause is sharing" in text_of(caught.value)


async def test_a_trio_lock_that_two_loops_share_fails_and_the_block_ends(make_group):
    lock, errors = trio.Lock(), []

    async def hold():
        async with lock:
            await until(lambda: lock.statistics().tasks_waiting)

    try:
        async with make_group(library="trio") as group, group.create_task_group() as tasks:
            tasks.start_soon(hold, loop=group.loops[0])
            await until(lock.locked)
            tasks.start_soon(lock.acquire, loop=group.loops[1])
    except ExceptionGroup as error:
        errors = leaves(error)
    # Trio may also tell the holder that the lock's next owner has gone.
    [error] = [each for each in errors if not isinstance(each, trio.BrokenResourceError)]
    assert isinstance(error, loopgroup.WrongThreadError)
    assert "sharing" in str(error)
    assert "loopgroup[sync]" in str(error)


def trio_objects():
    """For each: how to wait on it, how many do, and how to wake them."""
    event, semaphore = trio.Event(), trio.Semaphore(0)
    send, receive = trio.open_memory_channel(0)
    return {
        "event": (event.wait, lambda: event.statistics().tasks_waiting, event.set),
        "semaphore": (
            semaphore.acquire,
            lambda: semaphore.statistics().tasks_waiting,
            semaphore.release,
        ),
        "channel": (
            receive.receive,
            lambda: send.statistics().tasks_waiting_receive,
            lambda: send.send_nowait(1),
        ),
    }


@pytest.mark.parametrize("kind", ["event", "semaphore", "channel"])
@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_waking_a_trio_hosts_task_from_a_loop_fails_that_task(make_group, library, kind):
    wait, waiting, wake = trio_objects()[kind]

    async def wake_from_loop(group):
        await until(waiting)
        future = group.submit(wake)
        await future.wait()
        future.exception()

    async def main():
        async with make_group(library=library) as group, trio.open_nursery() as nursery:
            nursery.start_soon(wake_from_loop, group)
            with pytest.raises(loopgroup.WrongThreadError, match="sharing"):
                await wait()
        assert type(trio.lowlevel.current_task()._runner).__module__.startswith("trio.")

    trio.run(main)


@pytest.mark.parametrize("kind", ["event", "semaphore", "channel"])
async def test_waking_a_trio_loops_task_from_the_host_fails_that_task(make_group, kind):
    wait, waiting, wake = trio_objects()[kind]
    with pytest.raises(ExceptionGroup) as caught:
        async with make_group(library="trio") as group, group.create_task_group() as tasks:
            tasks.start_soon(wait, loop=group.loops[0])
            await until(waiting)
            await group.loops[0].run(trio.sleep, 0)
            wake()
    assert "sharing" in text_of(caught.value)


@pytest.mark.parametrize("kind", ["event", "semaphore", "channel"])
def test_waking_a_trio_task_from_a_plain_thread_fails_that_task_at_once(make_group, kind):
    wait, waiting, wake = trio_objects()[kind]
    stock = trio.lowlevel.reschedule
    with make_group(1, library="trio") as group:
        future = group.submit(wait)
        block_until(waiting)
        group.submit(trio.sleep, 0).result()
        wake()
        with pytest.raises(loopgroup.WrongThreadError, match="sharing"):
            future.result(BACKSTOP)
    assert trio.lowlevel.reschedule is stock


@pytest.mark.parametrize("make", [anyio.Lock, lambda: anyio.CapacityLimiter(1)])
def test_an_asyncio_loops_lock_names_sharing_under_trio(stock_anyio, make_group, make):
    async def made():
        return make()

    with make_group(1) as group, make_group(1, library="trio") as trios:
        lock = group.submit(made).result()
        assert "the cause is sharing" in text_of(trios.submit(lock.acquire).exception())
        with pytest.raises(RuntimeError) as caught, make_group(1):
            trio.run(lock.acquire)
        assert "the cause is sharing" in text_of(caught.value)


def test_an_error_that_is_its_own_cause_is_explained_once(loop):
    def fail():
        error = RuntimeError("it is bound to a different event loop")
        raise error from error

    assert len(loop.submit(fail).exception(BACKSTOP).__notes__) == 1


def test_an_event_that_another_thread_sets_wakes_all_its_waiters(loop, logs):
    event = asyncio.Event()
    waiting = [loop.submit(event.wait) for _ in range(2)]
    loop.submit(int).result()

    def let_the_loop_run(frame, happening, argument):
        if happening == "c_return" and argument.__name__ == "set_result":
            waiting[0].result(BACKSTOP)

    previous = sys.getprofile()
    sys.setprofile(let_the_loop_run)
    try:
        event.set()
    finally:
        sys.setprofile(previous)
    assert waiting[1].result(BACKSTOP)
    assert logs.take("Non-thread-safe")
