"""What our backend's sockets promise beyond anyio's own, whose suite tests the rest."""

import asyncio
import contextlib
import errno
import functools
import gc
import inspect
import os
import random
import select
import socket
import struct
import threading
import weakref

import anyio
import pytest
from anyio.abc import SocketAttribute, SocketStream, UNIXSocketStream
from anyio.lowlevel import checkpoint
from support import BACKSTOP, needs_our_backend, tcp_pair, until

import loopgroup

pytestmark = [pytest.mark.anyio, needs_our_backend]

MORE_THAN_FITS = random.Random(0).randbytes(1 << 20) * 12


@pytest.fixture
def anyio_backend(selector):
    """Its host is a loop of ours, without the group's threads."""
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


@contextlib.asynccontextmanager
async def connected(kind="tcp"):
    """A stream, and its peer as a blocking socket."""
    ours, peer = tcp_pair() if kind == "tcp" else socket.socketpair()
    peer.settimeout(BACKSTOP)
    wrap = SocketStream.from_socket if kind == "tcp" else UNIXSocketStream.from_socket
    with peer, anyio.fail_after(BACKSTOP):
        async with await wrap(ours) as stream:
            assert type(stream).__module__.startswith("loopgroup.")
            yield stream, peer


async def turns(count=6):
    for _ in range(count):
        await checkpoint()


async def begun(fn, *args):
    """A task that has got as far as it can."""
    task = asyncio.create_task(fn(*args))
    await turns()
    assert not task.done()
    return task


def is_readable(stream):
    return bool(select.select([stream.extra(SocketAttribute.raw_socket)], [], [], 0)[0])


def reset(peer):
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    peer.close()


async def read_to_eof(peer):
    peer.setblocking(False)
    parts = []
    while part := await asyncio.get_running_loop().sock_recv(peer, 1 << 20):
        parts.append(part)
    return b"".join(parts)


both_kinds = pytest.mark.parametrize("kind", ["tcp", "unix"])


# ---- Receiving ----


@both_kinds
@pytest.mark.parametrize("last_call", ["none", "receive", "cancelled receive", "send"])
async def test_an_idle_stream_leaves_its_input_in_the_kernel(kind, last_call):
    async with connected(kind) as (stream, peer):
        if last_call != "none":
            peer.send(b"first")
            assert await stream.receive() == b"first"
        if last_call == "cancelled receive":
            (await begun(stream.receive)).cancel()
        elif last_call == "send":
            await stream.send(b"request")
        await turns()
        assert not is_readable(stream)
        peer.send(b"408")
        await turns()
        assert is_readable(stream)
        assert await stream.receive() == b"408"


@both_kinds
async def test_unread_input_lets_the_loop_sleep(kind):
    turn = asyncio.get_running_loop().turn
    async with connected(kind) as (stream, peer):
        peer.send(b"first")
        await stream.receive()
        peer.send(b"second")
        before = turn.turns
        await anyio.sleep(0.02)
        assert turn.turns - before < 10


@both_kinds
@pytest.mark.parametrize("delay", range(4))
async def test_a_receive_that_is_cancelled_in_any_turn_loses_nothing(kind, delay):
    async with connected(kind) as (stream, peer):
        task = await begun(stream.receive, 3)
        peer.send(b"abcdef")
        peer.shutdown(socket.SHUT_WR)
        await turns(delay)
        task.cancel()
        await asyncio.wait([task])
        received = [b"" if task.cancelled() else task.result()]
        received += [chunk async for chunk in stream]
        assert b"".join(received) == b"abcdef"


@both_kinds
@pytest.mark.parametrize("was_waiting", [False, True])
async def test_a_receive_in_a_cancelled_scope_raises_though_input_is_ready(kind, was_waiting):
    async with connected(kind) as (stream, peer):
        if was_waiting:
            asyncio.get_running_loop().call_later(0.001, peer.send, b"first")
            await stream.receive()
            await turns()
        peer.send(b"second")
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stream.receive()
        assert scope.cancelled_caught
        assert await stream.receive() == b"second"


@both_kinds
@pytest.mark.parametrize("delay", range(3))
async def test_every_receive_in_a_cancelled_scope_raises(kind, delay):
    async with connected(kind) as (stream, peer):
        with anyio.CancelScope() as scope:
            scope.cancel()
            for attempt in range(5):
                if attempt == delay:
                    peer.send(b"hello")
                with pytest.raises(asyncio.CancelledError):
                    await stream.receive()
        assert await stream.receive() == b"hello"


async def test_small_receives_take_one_read_in_order_and_then_the_error():
    async with connected() as (stream, peer):
        peer.send(b"abcdefg")
        assert await stream.receive(3) == b"abc"
        reset(peer)
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stream.receive(3)
        assert scope.cancelled_caught
        assert [await stream.receive(size) for size in (1, 1 << 40)] == [b"d", b"efg"]
        for _ in range(2):
            with pytest.raises(anyio.BrokenResourceError) as caught:
                await stream.receive()
            assert isinstance(caught.value.__cause__, ConnectionResetError)


async def test_a_slow_receiver_holds_one_read_at_most():
    async with connected() as (stream, peer):
        peer.setblocking(False)
        raw = stream.extra(SocketAttribute.raw_socket)
        sent = 0
        for _ in range(20):
            with contextlib.suppress(BlockingIOError):
                sent += peer.send(bytes(1 << 20))
            await stream.receive(1)
        peer.shutdown(socket.SHUT_WR)
        with raw.dup() as copy:
            in_the_kernel = len(await read_to_eof(copy))
        assert sent > 1 << 20
        assert sent - in_the_kernel <= 256 * 1024


async def test_descriptors_behind_a_header_are_not_dropped():
    async with connected("unix") as (stream, peer):
        header = await begun(stream.receive, 4)
        with open(os.devnull) as file:
            peer.send(b"head")
            socket.send_fds(peer, [b"body"], [file.fileno()])
        assert await header == b"head"
        await turns()
        message, [fd] = await stream.receive_fds(10, 2)
        os.close(fd)
        assert message == b"body"


async def test_a_socket_can_be_passed_with_a_message_that_takes_many_writes():
    async with connected("unix") as (stream, peer):
        with socket.socket() as passed:
            sending = await begun(stream.send_fds, MORE_THAN_FITS[: 1 << 20], [passed])
        parts, fds = [], []
        async with await UNIXSocketStream.from_socket(peer) as other:
            while sum(map(len, parts)) < 1 << 20:
                part, more = await other.receive_fds(1 << 20, 4)
                parts.append(part)
                fds += more
        await sending
        assert len(fds) == 1
        os.close(fds[0])
        assert b"".join(parts) == MORE_THAN_FITS[: 1 << 20]


# ---- Sending ----


async def test_one_turns_sends_go_together_and_each_returns_once_the_kernel_has_it():
    async def send(stream, peer):
        await stream.send(b"hello")
        assert peer.recv(10, socket.MSG_DONTWAIT | socket.MSG_PEEK) == b"hello"

    async def look():
        return select.select([peer for _, peer in pairs], [], [], 0)[0]

    async with contextlib.AsyncExitStack() as stack:
        pairs = [await stack.enter_async_context(connected()) for _ in range(3)]
        for _ in range(50):  # A turn that takes a millisecond sends what it has.
            *_, seen = await asyncio.gather(*(send(*pair) for pair in pairs), look())
            assert [peer.recv(10) for _, peer in pairs] == [b"hello"] * 3
            if not seen:
                return
        pytest.fail("each send was made on its own")


@both_kinds
async def test_a_send_is_cancelled_before_it_acts_or_not_at_all(kind):
    async with connected(kind) as (stream, peer):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stream.send(b"never")
        assert scope.cancelled_caught
        with anyio.CancelScope() as scope:
            asyncio.get_running_loop().call_soon(scope.cancel)
            await stream.send(b"once")
        assert not scope.cancelled_caught
        assert peer.recv(100) == b"once"


async def test_a_cancelled_sends_bytes_are_its_own_and_go_before_the_eof():
    async with connected() as (stream, peer):
        buffer = bytearray(MORE_THAN_FITS)
        sending = await begun(stream.send, buffer)
        sending.cancel()
        await asyncio.wait([sending])
        buffer[-4:] = b"oops"
        await stream.send_eof()
        assert await read_to_eof(peer) == MORE_THAN_FITS
        with pytest.raises(RuntimeError, match="after send_eof"):
            await stream.send(b"late")


async def test_a_send_that_the_kernel_refuses_raises_at_once():
    async with connected() as (stream, peer):
        reset(peer)
        with pytest.raises(anyio.BrokenResourceError) as caught:
            await stream.send(b"lost")
        assert isinstance(caught.value.__cause__, ConnectionError)


async def test_a_close_in_the_turn_of_a_send_does_not_lose_it():
    async with connected() as (stream, peer):
        await asyncio.gather(stream.send(b"goodbye"), stream.aclose())
        assert await read_to_eof(peer) == b"goodbye"


@both_kinds
async def test_text_is_refused_and_the_stream_goes_on(kind):
    async with connected(kind) as (stream, peer):
        with pytest.raises(TypeError, match="str"):
            await stream.send("text")
        await stream.send(b"")
        await stream.send(memoryview(b"four").cast("I"))
        assert peer.recv(10) == b"four"


async def test_tasks_may_share_a_unix_stream_for_sends_that_do_not_wait():
    async with connected("unix") as (stream, peer):
        await asyncio.gather(stream.send(b"a"), stream.send(b"b"))
        assert peer.recv(10) == b"ab"


# ---- Lifetime ----


@both_kinds
async def test_a_streams_calls_are_pythons_own_coroutines(kind):
    async with connected(kind) as (stream, _):
        for call in (stream.receive(), stream.send(b""), stream.send_eof(), stream.aclose()):
            assert inspect.iscoroutine(call)
            call.close()


@both_kinds
@pytest.mark.parametrize("ending", ["eof", "reset", "cancelled"])
async def test_a_closed_stream_is_freed_without_the_collector(kind, ending):
    async def use():
        async with connected(kind) as (stream, peer):
            await stream.send(b"hello")
            with (
                contextlib.suppress(anyio.EndOfStream, anyio.BrokenResourceError),
                anyio.CancelScope() as scope,
            ):
                end = {"eof": lambda: peer.shutdown(socket.SHUT_WR), "reset": lambda: reset(peer)}
                asyncio.get_running_loop().call_soon(end.get(ending, scope.cancel))
                await stream.receive()
        await turns()

    gc.collect()
    gc.disable()
    try:
        await use()
        assert gc.collect() == 0
    finally:
        gc.enable()


@both_kinds
async def test_a_stream_that_nobody_closed_warns_and_closes(kind):
    ours, peer = tcp_pair() if kind == "tcp" else socket.socketpair()
    with peer:
        stream = await (SocketStream if kind == "tcp" else UNIXSocketStream).from_socket(
            ours.detach()
        )
        receiving = await begun(stream.receive)
        peer.send(b"hello")
        await receiving
        gone = weakref.ref(stream)
        with pytest.warns(ResourceWarning, match="unclosed"):
            del stream, receiving
        with anyio.fail_after(BACKSTOP):
            assert await read_to_eof(peer) == b""
    assert gone() is None
    async with connected(kind) as (stream, peer):  # With the same descriptor numbers.
        receiving = await begun(stream.receive)
        peer.send(b"again")
        assert await receiving == b"again"


def test_a_stream_that_outlives_its_loop_says_so_and_can_be_closed(selector):
    def run(fn, *args):
        factory = functools.partial(loopgroup.new_event_loop, selector=selector)
        return anyio.run(fn, *args, backend_options={"loop_factory": factory})

    ours, peer = tcp_pair()
    with peer:
        stream = run(SocketStream.from_socket, ours)
        with pytest.raises(RuntimeError, match="loop that opened this stream is closed"):
            run(stream.receive)
        run(stream.aclose)
        assert peer.recv(1) == b""
        with pytest.raises(anyio.ClosedResourceError):
            run(stream.send, b"late")


async def test_a_groups_end_closes_its_streams_without_waiting_for_the_peer(make_group):
    async def open_and_back_up():
        stream = await SocketStream.from_socket(ours)
        (await begun(stream.send, MORE_THAN_FITS)).cancel()
        return stream

    ours, peer = tcp_pair()
    with peer, anyio.fail_after(5):
        async with make_group(1) as group:
            stream = await group.run(open_and_back_up)
        assert ours.fileno() == -1
    with pytest.raises(anyio.BrokenResourceError):
        await stream.receive()
    await stream.aclose()


# ---- Other loops ----


async def test_a_tcp_stream_works_from_another_loop_with_a_warning(loop, logs):
    async def use():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await stream.send(b"never")
        data = await stream.receive(3)
        await stream.send(data)
        await stream.send_eof()

    async with connected() as (stream, peer):
        peer.send(b"abcdef")
        await loop.run(use)
        assert await read_to_eof(peer) == b"abc"
        assert await stream.receive() == b"def"
        receiving = await begun(stream.receive)
        await loop.run(stream.aclose)
        with pytest.raises(anyio.ClosedResourceError):
            await receiving
    for call in ("receive", "send", "send_eof", "aclose"):
        assert logs.take(f"stream.{call}() was made on thread")


async def test_a_receive_from_another_loop_loses_nothing_when_cancelled(loop, logs):
    async def receive_impatiently():
        received = b""
        for attempt in range(10_000):
            task = asyncio.create_task(stream.receive(1))
            await turns(attempt % 40)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                received += task.result()
            elif attempt % 4 == 0:
                received += await stream.receive(1)
            if len(received) == 50:
                return received

    async with connected() as (stream, peer):
        peer.send(bytes(range(50)))
        assert await loop.run(receive_impatiently) == bytes(range(50))
    assert logs.take("Non-thread-safe call")


async def test_a_cancelled_call_from_another_loop_is_out_of_the_next_ones_way(loop, logs):
    async def receive_twice():
        with anyio.move_on_after(0):
            await stream.receive()
        asyncio.get_running_loop().call_soon(posted.set)
        return await stream.receive()

    posted = threading.Event()
    async with connected() as (stream, peer):
        future = loop.submit(receive_twice)
        assert posted.wait(BACKSTOP)  # So this loop meets both calls at once.
        await turns()
        peer.send(b"hello")
        assert await future == b"hello"
    assert logs.take("Non-thread-safe call")


@pytest.mark.parametrize("call", ["receive", "send"])
async def test_a_call_from_another_loop_ends_when_the_streams_loop_closes(selector, logs, call):
    owner = loopgroup.new_event_loop(selector=selector)
    thread = threading.Thread(target=owner.run_forever)
    thread.start()
    ours, peer = tcp_pair()
    with peer, ours:
        try:
            opening = asyncio.run_coroutine_threadsafe(SocketStream.from_socket(ours), owner)
            stream = opening.result(BACKSTOP)
            args = [MORE_THAN_FITS] if call == "send" else []
            waiting = await begun(getattr(stream, call), *args)
            asyncio.run_coroutine_threadsafe(turns(), owner).result(BACKSTOP)
        finally:
            owner.call_soon_threadsafe(owner.stop)
            thread.join()
            owner.close()
        with pytest.raises(anyio.BrokenResourceError, match="loop has shut down"):
            await asyncio.wait_for(waiting, BACKSTOP)
        await stream.aclose()
    assert logs.take(f"stream.{call}()")
    del stream, waiting, opening
    await turns()
    gc.collect()
    logs.take("Task was destroyed")  # asyncio says so of any task that a closed loop leaves.


async def test_a_refused_call_from_another_loop_does_nothing(make_group):
    ours, peer = tcp_pair()
    with peer:
        async with make_group(1, wrong_thread="raise") as group:
            stream = await group.run(SocketStream.from_socket, ours)
            for call in (stream.receive, lambda: stream.send(b"never"), stream.aclose):
                with pytest.raises(loopgroup.WrongThreadError):
                    await call()
            await group.run(stream.send, b"once")
            await group.run(stream.aclose)
        assert await read_to_eof(peer) == b"once"


@pytest.mark.parametrize("elsewhere", ["ours", "stock"])
async def test_a_unix_stream_works_on_any_loop_and_a_close_ends_its_wait(loop, elsewhere):
    def run(fn):
        if elsewhere == "ours":
            return loop.run(fn)
        return anyio.to_thread.run_sync(anyio.run, fn)

    async def use():
        await stream.send(await stream.receive())
        receiving = await begun(stream.receive)
        await stream.send(b"waiting")
        with pytest.raises(anyio.ClosedResourceError):
            await receiving

    async with connected("unix") as (stream, peer):
        receiving = await begun(stream.receive)
        peer.send(b"here")
        assert await receiving == b"here"
        using = asyncio.ensure_future(run(use))
        peer.send(b"there")
        await until(lambda: select.select([peer], [], [], 0)[0])
        assert peer.recv(5) == b"there"
        assert await anyio.to_thread.run_sync(peer.recv, 10) == b"waiting"
        await stream.aclose()
        await using


async def test_a_close_from_another_loop_ends_an_accept(loop):
    listener = (await anyio.create_tcp_listener(local_host="127.0.0.1")).listeners[0]
    accepting = await begun(listener.accept)
    await loop.run(listener.aclose)
    with pytest.raises(anyio.ClosedResourceError), anyio.fail_after(BACKSTOP):
        await accepting


@pytest.mark.parametrize("elsewhere", ["ours", "stock"])
async def test_a_stream_belongs_to_the_loop_that_accepted_it(loop, elsewhere):
    async def greet():
        async with await multi.listeners[0].accept() as stream:
            await stream.send(b"hello")

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as multi:
        with socket.create_connection(multi.extra(SocketAttribute.local_address)) as peer:
            if elsewhere == "ours":
                await loop.run(greet)
            else:
                await anyio.to_thread.run_sync(anyio.run, greet)
            assert peer.recv(10) == b"hello"


# ---- Listeners and datagrams ----


async def test_the_program_may_watch_a_raw_socket_between_and_beside_calls():
    async with connected("unix") as (stream, peer):
        raw = stream.extra(SocketAttribute.raw_socket)
        receiving = await begun(stream.receive)
        await anyio.wait_writable(raw)
        peer.send(b"first")
        assert await receiving == b"first"
        watching = await begun(anyio.wait_readable, raw)
        peer.send(b"second")
        await watching
        assert await stream.receive() == b"second"


@pytest.mark.parametrize("delay", range(3))
async def test_an_accept_that_is_cancelled_in_any_turn_loses_no_client(delay):
    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as multi:
        accept = multi.listeners[0].accept
        task = await begun(accept)
        with socket.create_connection(multi.extra(SocketAttribute.local_address)) as peer:
            await turns(delay)
            task.cancel()
            await asyncio.wait([task])
            with anyio.fail_after(BACKSTOP):
                stream = await accept() if task.cancelled() else task.result()
            async with stream:
                assert stream.extra(SocketAttribute.remote_address) == peer.getsockname()


async def test_a_scope_that_is_cancelled_in_the_turn_of_a_client_ends_the_accept():
    async def accept():
        with scope:
            await (await listener.accept()).aclose()

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as multi:
        scope, listener = anyio.CancelScope(), multi.listeners[0]
        task = await begun(accept)
        with socket.create_connection(multi.extra(SocketAttribute.local_address)) as peer:
            asyncio.get_running_loop().call_soon(scope.cancel)
            await task
            assert scope.cancelled_caught
            with anyio.fail_after(BACKSTOP):
                async with await listener.accept() as stream:
                    assert stream.extra(SocketAttribute.remote_address) == peer.getsockname()


async def test_a_port_that_is_taken_is_named_and_no_socket_is_left():
    async with await anyio.create_udp_socket(local_host="127.0.0.1") as first:
        port = first.extra(SocketAttribute.local_port)
        with pytest.raises(OSError, match=f"while binding to .*{port}") as caught:
            await anyio.create_udp_socket(local_host="127.0.0.1", local_port=port)
        assert caught.value.errno == errno.EADDRINUSE


async def test_a_full_unix_backlog_is_waited_for_without_spinning(tmp_path):
    path, turn = str(tmp_path / "s"), asyncio.get_running_loop().turn
    with socket.socket(socket.AF_UNIX) as listener, anyio.fail_after(BACKSTOP):
        listener.bind(path)
        listener.listen(0)
        async with await anyio.connect_unix(path):
            connecting = await begun(anyio.connect_unix, path)
            before = turn.turns
            await anyio.sleep(0.03)
            assert turn.turns - before < 50
            listener.accept()[0].close()
            await (await connecting).aclose()


async def test_a_full_unix_datagram_peer_is_waited_for_without_spinning(tmp_path):
    async def flood():
        nonlocal sent
        while True:
            await sender.sendto(b"x", path)
            sent += 1

    path, turn, sent = str(tmp_path / "s"), asyncio.get_running_loop().turn, 0
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as peer:
        peer.bind(path)
        async with await anyio.create_unix_datagram_socket() as sender:
            # So that the peer's queue fills before the sender's own buffer.
            raw = sender.extra(SocketAttribute.raw_socket)
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
            flooding = asyncio.create_task(flood())
            await turns(1000)
            before, stuck_at, began = turn.turns, sent, anyio.current_time()
            await anyio.sleep(0.02)
            assert turn.turns - before < 10 + 3000 * (anyio.current_time() - began)
            for _ in range(stuck_at):
                peer.recv(1)
            await until(lambda: sent > stuck_at)
            flooding.cancel()
            await asyncio.wait([flooding])


async def test_udp_keeps_a_burst_in_order_and_outlives_a_bad_datagram(logs):
    async with (
        await anyio.create_udp_socket(local_host="127.0.0.1") as udp,
        await anyio.create_udp_socket(local_host="127.0.0.1") as peer,
    ):
        address = udp.extra(SocketAttribute.local_address)
        await peer.send((bytes(70_000), address))
        assert logs.take("dropped a datagram")
        for number in range(150):
            await peer.send((bytes([number]), address))
        assert [(await udp.receive())[0][0] for _ in range(150)] == list(range(150))


async def test_a_connected_udp_socket_outlives_its_peers_absence():
    with socket.socket(type=socket.SOCK_DGRAM) as peer, anyio.fail_after(BACKSTOP):
        peer.bind(("127.0.0.1", 0))
        peer.connect(peer.getsockname())  # Now it refuses everyone else.
        async with await anyio.create_connected_udp_socket(*peer.getsockname()) as udp:
            await udp.send(b"refused, as the receive hears")
            receiving = await begun(udp.receive)
            receiving.cancel()
            await asyncio.wait([receiving])
            await udp.send(b"refused, as the next send hears")
            peer.connect(udp.extra(SocketAttribute.local_address))
            await udp.send(b"hello")
            peer.settimeout(BACKSTOP)
            peer.send(peer.recv(100))
            assert await udp.receive() == b"hello"
