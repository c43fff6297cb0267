"""A limit bounds memory, nothing is kept for what is over, and costs grow with the job."""

import contextlib
import gc
import socket
import ssl
import tracemalloc
import weakref

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from channel_support import BIG, Recorder, adding, dial, in_thread, read_exactly, settle
from support import parked, serving, until
from tls_support import TlsPeer, server_context

from loopgroup import ChannelGroup, ChannelHandler, SlowPeerError
from loopgroup.codecs import LineDecoder

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


@contextlib.contextmanager
def memory_kept():
    """Gives a function that says how much has been allocated in the block, and not freed."""

    def kept():
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        yield kept
    finally:
        tracemalloc.stop()


async def test_tiny_writes_take_about_as_much_memory_as_they_count_for(loop, ours):
    def write():
        for number in range(20_000):
            channel.write_and_flush(number.to_bytes(2))
        return kept()

    channel = await loop.register(ours)
    with memory_kept() as kept:
        assert await loop.run(write) < 2 * 40_000
    channel.abort()


async def test_one_read_of_requests_cannot_queue_replies_past_the_backlog_limit(group):
    class Amplify(ChannelHandler):
        def channel_read(self, ctx, line):
            channels.append(ctx.channel)
            ctx.write_and_flush(BIG)

    channels = []
    initializer = adding(LineDecoder(9), Amplify())
    async with serving(group.serve_tcp, initializer=initializer) as server:
        with dial(server) as sock:
            sock.sendall(b"get\n" * 100)
            await until(lambda: channels)
            settle(channels[0].loop)
            assert channels[0].pending_bytes <= 16 * MIB + len(BIG)


async def test_tiny_writes_from_another_thread_fill_the_channel_by_their_memory(loop, ours):
    channel = await loop.register(ours)
    with parked(loop):
        for _ in range(300):
            channel.write_and_flush(b"x")
        assert not channel.is_writable


@pytest.mark.parametrize("slow", ["close", "skip"])
async def test_a_broadcast_to_a_loop_that_lags_is_bounded(loop, ours, slow):
    members, recorder = ChannelGroup(slow=slow), Recorder()
    channel = await loop.register(ours, adding(recorder))
    members.add(channel)
    with parked(loop):
        assert sum(members.broadcast(BIG) for _ in range(50)) * len(BIG) <= 10 * MIB
        assert (channel in members) == (slow == "skip")
    settle(loop)
    heard = [type(error) for error in recorder.given("exception_caught")]
    assert heard == [SlowPeerError] * (slow == "close")
    channel.abort()


async def test_a_broadcast_is_one_post_for_a_loop_and_keeps_its_place(loop):
    members, pairs = ChannelGroup(), [socket.socketpair() for _ in range(100)]
    for ours, _ in pairs:
        members.add(last := await loop.register(ours))
    buffer = bytearray(b"a")
    with parked(loop), memory_kept() as kept:
        members.broadcast(buffer)
        buffer[0] = 0
        last.write_and_flush(b"b")
        before = kept()
        for _ in range(20):
            members.broadcast(b"c")
        assert kept() - before < 20 * 100 * 40  # A post of its own takes ten times that.
    assert read_exactly(pairs[-1][1], 22) == b"ab" + b"c" * 20
    for _, theirs in pairs:
        theirs.close()


async def test_a_burst_of_broadcasts_keeps_its_place_among_writes_jobs_and_a_move(group, loop):
    members, pairs = ChannelGroup(), [socket.socketpair() for _ in range(2)]
    first, second = [await loop.register(ours) for ours, _ in pairs]
    members.add(first)
    members.add(second)
    runs = [bytes(range(start, start + 40)) for start in (0, 40, 80, 120)]
    between = [
        lambda: loop.execute(first.write_and_flush, b"job"),
        lambda: first.write_and_flush(b"write"),
        lambda: group.loops[1].submit(second.move_to, group.loops[1]),
        lambda: members.broadcast(b"most", exclude=first),
    ]
    with parked(loop):
        for run, step in zip(runs, between, strict=True):
            for number in run:
                members.broadcast(bytes([number]))
            step()
            settle(group.loops[1])
    assert read_exactly(pairs[0][1], 168) == b"%bjob%bwrite%b%b" % tuple(runs)
    assert read_exactly(pairs[1][1], 164) == b"".join(runs) + b"most"
    for _, theirs in pairs:
        theirs.close()


async def test_joining_and_leaving_a_group_keeps_nothing(loop, ours):
    channel, members = await loop.register(ours), ChannelGroup()
    members.add(channel)
    members.discard(channel)
    reference = weakref.ref(members)
    del members
    gc.collect()
    assert reference() is None


async def test_cancelled_drains_do_not_pile_up_behind_a_busy_loop(loop, ours):
    async def cancel_drains(times):
        for _ in range(times):
            with anyio.move_on_after(0):
                await channel.drain()

    channel = await loop.register(ours)
    with parked(loop), memory_kept() as kept:
        await cancel_drains(50)
        before = kept()
        await cancel_drains(200)
        assert kept() - before < 200 * 50
    await channel.drain()


async def test_a_cancelled_wait_keeps_nothing(loop, ours):
    async def cancel_each(times):
        for wait in [channel.drain, channel.wait_draining, stream.receive, send] * times:
            with anyio.CancelScope() as scope:
                scope.cancel()
                await wait()

    async def send():
        await stream.send(b"x")

    channel = await loop.register(ours)
    stream = channel.stream()
    await stream.send(BIG)
    await loop.run(cancel_each, 5)
    with memory_kept() as kept:
        # Enough waits to outweigh the few blocks in which 3.14t keeps what it will free later.
        await loop.run(cancel_each, 3 * 150)
        assert kept() < 3 * 10_000
    channel.abort()


async def test_tls_is_never_given_more_than_a_few_records_at_a_time(group):
    """OpenSSL's memory buffers stay as large as they have ever been, and Python cannot see them."""

    def wrap_bio(incoming, outgoing, *args):
        buffers.extend([incoming, outgoing])
        return real_wrap_bio(incoming, outgoing, *args)

    class Session(ssl.SSLObject):
        def read(self, *args):
            peaks.append(buffers[0].pending)
            return super().read(*args)

        def write(self, data):
            count = super().write(data)
            peaks.append(buffers[1].pending)
            return count

    async def echo_once(stream):
        await stream.send(await BufferedByteReceiveStream(stream).receive_exactly(MIB))

    buffers, peaks, context = [], [], server_context()
    real_wrap_bio, context.wrap_bio, context.sslobject_class = context.wrap_bio, wrap_bio, Session
    async with serving(group.serve_tcp, echo_once, tls=context) as server:
        with dial(server) as sock:
            peer = TlsPeer(sock).shake_hands()
            peer.sendall(BIG[:MIB])
            assert read_exactly(peer, MIB) == BIG[:MIB]
    assert 16_000 < max(peaks) < 40_000


async def test_senders_that_share_a_stream_are_woken_one_at_a_time(loop, ours, theirs):
    async def send_all():
        async with anyio.create_task_group() as tasks:
            for _ in range(senders):
                tasks.start_soon(channel.messages().send, message)

    senders, message, recorder = 100, BIG[:70_000], Recorder()
    channel = await loop.register(ours, adding(recorder))
    with in_thread(read_exactly, theirs, senders * len(message)) as received:
        await loop.run(send_all)
    assert received == [message * senders]
    assert recorder.names.count("flush") < 4 * senders  # Each flushes whenever it has to wait.
