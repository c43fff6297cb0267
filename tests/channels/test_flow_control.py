import contextlib
import socket

import anyio
import pytest
from channel_support import (
    BIG,
    Recorder,
    adding,
    collect,
    in_thread,
    read_exactly,
    read_to_eof,
    settle,
)
from support import parked, until

import loopgroup

pytestmark = pytest.mark.anyio

KIB = 1024


def fill(loop, sock):
    """Send until the loop stops reading. Return the count."""
    sock.setblocking(False)
    total = refusals = 0
    while refusals < 3 and total < 64 * KIB * KIB:
        try:
            total += sock.send(bytes(64 * KIB))
            refusals = 0
        except BlockingIOError:
            refusals += 1
            settle(loop)
    return total


async def test_water_marks_turn_writability_off_and_on(loop, ours, theirs):
    recorder = Recorder()
    channel = await loop.register(ours, adding(recorder))

    def write():
        channel.write(bytes(64 * KIB))
        at_the_mark = channel.is_writable
        channel.write(b"x")
        return at_the_mark, channel.is_writable

    assert await loop.run(write) == (True, False)
    with in_thread(read_exactly, theirs, 64 * KIB + 1):
        await channel.drain()
    settle(loop)
    assert channel.is_writable and channel.pending_bytes == 0
    assert recorder.names.count("channel_writability_changed") == 2


async def test_writes_from_other_threads_count_when_they_are_made(loop, ours, theirs):
    channel = await loop.register(ours)
    with parked(loop):
        channel.write_and_flush(bytes(65 * KIB))
        assert channel.pending_bytes == 65 * KIB and not channel.is_writable


async def test_a_sender_waits_for_a_peer_that_does_not_read_then_resumes(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    sent = refusals = 0
    while refusals < 3:
        refusals += 1
        with anyio.move_on_after(0.005):
            await stream.send(bytes(16 * KIB))
            sent += 16 * KIB
            refusals = 0
        settle(loop)
        assert stream.channel.pending_bytes <= 96 * KIB
    with in_thread(read_to_eof, theirs) as received:
        await stream.send(b"end")
        await stream.channel.drain()
        settle(loop)
        assert stream.channel.pending_bytes == 0
        await stream.aclose()
    assert received == [bytes(sent) + b"end"]


async def test_an_unread_stream_stops_reading_and_loses_nothing(loop, ours, theirs):
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * KIB)
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
    stream = (await loop.register(ours)).stream()
    total = fill(loop, theirs)
    assert 256 * KIB < total < 1300 * KIB
    theirs.shutdown(socket.SHUT_WR)
    assert await collect(stream) == bytes(total)


async def test_auto_read_off_gives_one_read_for_each_request(loop, ours, theirs):
    def initializer(channel):
        channel.auto_read = False
        channel.pipeline.add_last(recorder)

    recorder = Recorder()
    channel = await loop.register(ours, initializer)
    for count, data in enumerate([b"a", b"b"]):
        theirs.sendall(data)
        settle(loop)
        assert len(recorder.given("channel_read")) == count
        await loop.run(channel.read)
        await until(lambda d=data: d in recorder.given("channel_read"))


async def test_bytes_read_in_the_batch_that_pauses_a_channel_are_kept(loop, pair, ours, theirs):
    class PauseTheOther(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            reads.append(message)
            for channel in channels:
                channel.auto_read = channel is ctx.channel

    reads = []
    channels = [await loop.register(sock, adding(PauseTheOther())) for sock in pair]
    with parked(loop):
        ours.send(b"1")
        theirs.send(b"2")
    await until(lambda: reads)
    settle(loop)
    assert len(reads) == 1
    await loop.run(lambda: [setattr(channel, "auto_read", True) for channel in channels])
    await until(lambda: sorted(reads) == [b"1", b"2"])


async def test_one_channel_gets_a_bounded_read_each_turn(loop, ours, theirs):
    class Meter(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            turn = loop.statistics().turns
            by_turn[turn] = by_turn.get(turn, 0) + len(message)

    by_turn = {}
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024 * KIB)
    channel = await loop.register(ours, adding(Meter()))
    with parked(loop):
        theirs.sendall(bytes(300 * KIB))
    theirs.shutdown(socket.SHUT_WR)
    await channel.close_future
    assert sum(by_turn.values()) == 300 * KIB and max(by_turn.values()) <= 256 * KIB


async def test_channels_that_always_have_much_to_read_are_read_in_rotation(loop):
    class Refill(loopgroup.ChannelHandler):
        def __init__(self, peer):
            self.peer = peer

        def channel_read(self, ctx, message):
            if len(order) < 240:
                order.append(self.peer)
                self.peer.sendall(message)

    order, peers = [], []
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            ours, theirs = socket.socketpair()
            peers.append(stack.enter_context(theirs))
            await loop.register(ours, adding(Refill(theirs)))
        with parked(loop):
            for peer in peers:
                peer.sendall(bytes(96 * KIB))
        await until(lambda: len(order) == 240)
    assert all(18 <= order.count(peer) <= 22 for peer in peers)


@pytest.mark.parametrize("ending", ["close", "abort", "shutdown_output"])
async def test_flushed_bytes_go_before_any_ending_and_unflushed_do_not(loop, ours, theirs, ending):
    channel = await loop.register(ours)

    def end():
        channel.write_and_flush(b"flushed")
        channel.write(b"unflushed")
        getattr(channel, ending)()
        channel.write_and_flush(b"late")
        return theirs.recv(99)  # Holding the loop, so no later turn can have sent them.

    assert await loop.run(end) == b"flushed"
    assert read_to_eof(theirs) == b""
    with pytest.raises(anyio.ClosedResourceError):
        await channel.drain()
    settle(loop)
    assert channel.pending_bytes == 0


async def test_flushed_bytes_do_not_wait_for_a_long_batch(loop, ours, theirs):
    channel = await loop.register(ours)

    def slow():
        channel.write_and_flush(b"early")
        with pytest.raises(TimeoutError):
            theirs.settimeout(0.002)
            theirs.recv(5)

    with parked(loop):
        first, second = loop.submit(slow), loop.submit(theirs.recv, 5)
    await first
    assert await second == b"early"


async def test_shutdown_output_leaves_the_input_open_and_fires_nothing(loop, ours, theirs):
    recorder = Recorder()
    channel = await loop.register(ours, adding(recorder))
    channel.shutdown_output()
    channel.write_and_flush(BIG)
    assert read_to_eof(theirs) == b""
    theirs.sendall(b"still")
    assert await channel.stream().receive() == b"still"
    assert "channel_writability_changed" not in recorder.names


async def test_abort_with_reset(loop, ours, theirs):
    (await loop.register(ours)).abort(reset=True)
    with pytest.raises(ConnectionResetError):
        theirs.recv(1)


async def test_a_handlers_close_obeys_close_timeout(loop, ours):
    class Answer(loopgroup.ChannelHandler):
        def channel_active(self, ctx):
            ctx.channel.close_timeout = 0
            ctx.write_and_flush(BIG)
            ctx.close()

    channel = await loop.register(ours, adding(Answer()))
    with anyio.fail_after(5):
        await channel.close_future


async def test_leaving_the_group_delivers_flushed_bytes(make_group, pair):
    with in_thread(read_to_eof, pair[1]) as received:
        async with make_group() as group:
            channel = await group.register(pair[0])
            channel.write_and_flush(BIG)
    assert received == [BIG]
    channel.write_and_flush(b"refused")
    assert channel.pending_bytes == 0 and channel.close().done()
