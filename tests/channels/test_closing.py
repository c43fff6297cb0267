"""A close loses nothing, waits for progress, and says so when it gives up."""

import asyncio
import logging
import os
import socket
import ssl
import threading
import time
import warnings

import anyio
import psutil
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute
from channel_support import (
    BIG,
    Recorder,
    adding,
    dial,
    in_thread,
    read_exactly,
    read_to_eof,
    settle,
)
from support import BACKSTOP, parked, serving, tcp_pair, until
from tls_support import AUTHORITY, TlsPeer, client_context, server_context

import loopgroup
from loopgroup.codecs import LineDecoder
from loopgroup.handlers import IdleStateHandler
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio

# More than a peer's kernel takes while it does not read, and less than our own does.
REPLY = BIG[:600_000]


@pytest.fixture
def roomy():
    """A connection on which a close can finish while the peer has yet to get the most of it."""
    ours, theirs = tcp_pair()
    with ours, theirs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024 * 1024)
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        yield ours, theirs


def descriptors():
    return psutil.Process().num_fds()


def reply_size(sock):
    return min(len(REPLY), sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2)


async def test_a_late_byte_does_not_cost_the_peer_its_reply(loop, roomy):
    ours, theirs = roomy
    reply, stream = REPLY[: reply_size(ours)], (await loop.register(ours)).stream()
    await stream.send(reply)
    await stream.aclose()
    assert ours.fileno() == -1 and loop.statistics().channels == 0
    theirs.sendall(b"late")
    assert read_to_eof(theirs) == reply


async def test_nor_does_a_bad_frame_cost_it_the_explanation(loop, roomy):
    class Explain(loopgroup.ChannelHandler):
        def exception_caught(self, ctx, error):
            ctx.write_and_flush(b"too long")
            ctx.fire_exception_caught(error)

    ours, theirs = roomy
    await loop.register(ours, adding(LineDecoder(16), Explain()))
    for _ in range(8):
        theirs.sendall(bytes(len(BIG)))
    assert read_to_eof(theirs) == b"too long"


def test_a_socket_lingers_after_a_reply_that_went_outside_the_batch(loop):
    class Echo(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.write_and_flush(message)
            if message == b"quit":
                ctx.close()

    def takes_a_late_byte():
        ours, theirs = tcp_pair()
        loop.submit(loop.register, ours, adding(Echo())).result(BACKSTOP)
        with theirs:
            theirs.sendall(b"ping")
            assert read_exactly(theirs, 4) == b"ping"
            time.sleep(0.02)  # So that the last batch no longer counts as just sent.
            with parked(loop):
                theirs.sendall(b"quit")
                # A reply that was not yet acknowledged would be reason enough to linger.
                theirs.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
            assert read_to_eof(theirs) == b"quit"
            loop.submit(int).result(BACKSTOP)
            theirs.sendall(b"late")
            return not theirs.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)

    # The 10 ms are real time, and a busy machine may put the loop off for longer.
    assert any(takes_a_late_byte() for _ in range(5))


async def test_a_groups_exit_lets_a_close_finish(make_group, roomy):
    def read_late():
        closed.wait(BACKSTOP)
        time.sleep(0.05)  # For an exit that does not wait to be over.
        theirs.sendall(b"late")
        return read_to_eof(theirs)

    (ours, theirs), closed = roomy, threading.Event()
    reply = REPLY[: reply_size(ours)]
    with in_thread(read_late) as received:
        async with make_group(clock=ManualClock()) as group:
            channel = await group.register(ours)
            channel.write_and_flush(reply)
            await channel.close()
            closed.set()
    assert received == [reply]


async def test_a_refused_upload_can_finish_and_read_the_refusal(group):
    async def refuse(stream):
        await stream.receive(16)
        await stream.send(b"too large")

    def upload():
        with dial(server) as sock:
            sock.sendall(bytes(8 * 1024 * 1024))
            return read_to_eof(sock)

    async with serving(group.serve_tcp, refuse) as server:
        assert await anyio.to_thread.run_sync(upload) == b"too large"


async def test_a_late_close_notify_does_not_cost_the_peer_its_reply(group):
    async def answer(stream):
        sock = stream.extra(SocketAttribute.raw_socket)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024 * 1024)
        replies.append(REPLY[: reply_size(sock)])
        await stream.send(replies[0])

    replies = []
    async with serving(group.serve_tcp, answer, tls=server_context()) as server:
        with dial(server) as sock:
            peer = TlsPeer(sock).shake_hands()
            await until(lambda: replies and not server.statistics().connections)
            peer.say_goodbye()
            assert read_to_eof(peer) == replies[0]


async def test_a_late_session_ticket_does_not_cost_the_server_the_request(group):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
        connecting = group.submit(group.connect_tcp, *listener.getsockname(), tls=client_context())
        sock = listener.accept()[0]
    with sock:
        peer = TlsPeer(sock, server_side=True)
        peer.until_done(peer.session.do_handshake)
        tickets = peer.outgoing.read()
        first = 5 + int.from_bytes(tickets[3:5])
        sock.sendall(tickets[:first])
        stream = await connecting
        ours = stream.extra(SocketAttribute.raw_socket)
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024 * 1024)
        request = REPLY[: reply_size(ours)]
        await stream.send(request)
        await stream.aclose()
        sock.sendall(tickets[first:])
        assert read_to_eof(peer) == request


async def test_a_close_with_nothing_in_flight_keeps_no_descriptor(make_group, pair):
    async with make_group(1, clock=ManualClock()) as group:
        stream = (await group.register(pair[0])).stream()
        await stream.send(b"ping")
        pair[1].sendall(pair[1].recv(4))
        assert await stream.receive() == b"ping"
        before = descriptors()
        await stream.aclose()
        assert descriptors() == before - 1


@pytest.mark.parametrize(("talks", "limit"), [(False, 2), (True, 5)])
async def test_a_peer_that_never_closes_is_waited_for_only_so_long(make_group, talks, limit):
    clock, (ours, theirs) = ManualClock(), socket.socketpair()
    async with make_group(1, clock=clock) as group:
        with theirs:
            channel = await group.register(ours)
            before = descriptors()
            await group.run(lambda: channel.write_and_flush(b"bye") or channel.close())
            for _ in range(limit):
                await clock.advance(0)
                assert descriptors() == before
                theirs.sendall(b"x" * talks)
                await clock.advance(1)
            assert descriptors() == before - 1
            assert read_to_eof(theirs) == b"bye"


@pytest.mark.parametrize("timeout", [None, 12])
async def test_only_the_default_timeout_counts_from_the_last_progress(make_group, pair, timeout):
    clock, (ours, theirs) = ManualClock(), pair
    async with make_group(1, clock=clock) as group:
        channel = await group.register(ours)
        channel.write_and_flush(BIG)
        closed, received = channel.close(timeout), b""
        for _ in range(2):
            await clock.advance(8)
            if not closed.done():
                received += read_exactly(theirs, 500_000)
        assert closed.done() == (timeout is not None)
        if timeout is None:
            assert received + read_to_eof(theirs) == BIG


async def test_a_delayed_acknowledgement_is_not_progress(make_group, pair):
    clock = ManualClock()
    async with make_group(1, clock=clock) as group:
        channel = await group.register(pair[0])
        channel.write_and_flush(BIG)
        closed = channel.close()
        await clock.advance(1)
        await anyio.sleep(0.06)  # Linux delays one by 40 ms.
        await clock.advance(9)
        is_closed = closed.done()
        channel.abort()
    assert is_closed


async def test_giving_up_resets_the_connection_and_is_reported(make_group, pair, caplog):
    caplog.set_level(logging.INFO, "loopgroup")
    clock, recorder = ManualClock(), Recorder()
    async with make_group(1, clock=clock) as group:
        channel = await group.register(pair[0], adding(recorder))
        channel.write_and_flush(BIG)
        closed = channel.close()
        await clock.advance(30)
        assert closed.done()
    assert [type(error) for error in recorder.given("exception_caught")] == [TimeoutError]
    assert "giving up" in caplog.text
    with pytest.raises(ConnectionResetError):
        read_to_eof(pair[1])


async def test_an_abort_that_drops_flushed_bytes_is_no_clean_end(loop, ours, theirs):
    channel = await loop.register(ours)
    channel.write_and_flush(BIG)
    channel.abort()
    await channel.close_future
    with pytest.raises(ConnectionResetError):
        read_to_eof(theirs)


async def test_the_kernels_own_progress_is_not_idleness(make_group, roomy):
    clock, recorder, (ours, theirs) = ManualClock(), Recorder(), roomy
    async with make_group(1, clock=clock) as group:
        channel = await group.register(ours, adding(IdleStateHandler(write=10), recorder))
        size = reply_size(ours)
        channel.write_and_flush(REPLY[:size])
        await channel.drain()
        read_exactly(theirs, size // 3)
        await clock.advance(10)
        assert recorder.given("user_event") == []
        await clock.advance(30)
        assert recorder.given("user_event")
        channel.abort()


async def test_progress_that_empties_the_kernels_queue_counts_too(make_group, roomy):
    clock, recorder, (ours, theirs) = ManualClock(), Recorder(), roomy
    async with make_group(1, clock=clock) as group:
        channel = await group.register(ours, adding(IdleStateHandler(write=10), recorder))
        size = reply_size(ours)
        channel.write_and_flush(REPLY[:size])
        await channel.drain()
        for share in (size // 3, size - size // 3):
            read_exactly(theirs, share)
            theirs.sendall(b"!")  # Which carries the acknowledgement.
            await clock.advance(10)
        assert recorder.given("user_event") == []


async def test_our_own_pause_is_not_the_peers_silence(make_group, pair):
    clock, recorder = ManualClock(), Recorder()
    async with make_group(1, clock=clock) as group:
        channel = await group.register(pair[0], adding(IdleStateHandler(10, both=10), recorder))
        await group.run(setattr, channel, "auto_read", False)
        await clock.advance(35)
        await group.run(setattr, channel, "auto_read", True)
        await clock.advance(9)
        assert recorder.given("user_event") == []
        await clock.advance(1)
        assert len(recorder.given("user_event")) == 2


async def test_a_truncated_tls_stream_is_an_ordinary_eof_to_a_protocol(group):
    class Quiet(asyncio.Protocol):
        def eof_received(self):
            calls.append("eof")

        def connection_lost(self, error):
            calls.append(error)

    calls = []
    async with serving(group.serve_tcp, protocol_factory=Quiet, tls=server_context()) as server:
        with dial(server) as sock:
            TlsPeer(sock).shake_hands()
            sock.shutdown(socket.SHUT_WR)
            await until(lambda: len(calls) and not server.statistics().connections)
    assert calls == ["eof", None] and server.statistics().peer_errors == 0


async def test_a_write_during_a_later_handshake_waits_and_is_delivered(group):
    async def ask_who(stream):
        stream.extra(TLSAttribute.ssl_object).verify_client_post_handshake()
        await stream.send(b"who?")
        streams.append(stream)
        await stream.channel.close_future

    streams, strict, known = [], server_context(), client_context()
    AUTHORITY.configure_trust(strict)
    AUTHORITY.issue_cert("client.test").configure_cert(known)
    strict.verify_mode = ssl.CERT_REQUIRED
    strict.post_handshake_auth = known.post_handshake_auth = True
    async with serving(group.serve_tcp, ask_who, tls=strict) as server:
        with dial(server) as sock:
            peer = TlsPeer(sock, known).shake_hands()
            assert peer.recv(4) == b"who?"
            answer = peer.outgoing.read()
            sock.sendall(answer[:-20])
            await until(lambda: streams)
            channel = streams[0].channel
            settle(channel.loop)
            channel.write_and_flush(b"tick")
            channel.close()
            settle(channel.loop)
            sock.sendall(answer[-20:])
            assert read_to_eof(peer) == b"tick"


def test_waits_in_a_forked_child_are_refused(loop, ours):
    async def each_wait():
        waits = (stream.receive, stream.wait_writable, channel.drain, channel.wait_draining)
        for wait in (*waits, stream.aclose):
            with pytest.raises(loopgroup.LoopClosedError), anyio.fail_after(1):
                await wait()
        with pytest.raises(loopgroup.LoopClosedError), anyio.fail_after(1):
            await channel.close_future

    channel = loop.submit(loop.register, ours).result()
    stream = channel.stream()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            anyio.run(each_wait)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
