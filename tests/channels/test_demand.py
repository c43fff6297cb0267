"""Whether we read follows from who wants data now, and looking changes nothing."""

import json
import socket

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute
from channel_support import BIG, Recorder, adding, collect, dial, read_exactly, read_to_eof, settle
from support import parked, serving, until

from loopgroup import ChannelGroup, ChannelHandler
from loopgroup.codecs import FixedLengthDecoder, LineDecoder, TextCodec
from loopgroup.testing import EmbeddedChannel, ManualClock

pytestmark = pytest.mark.anyio


def received(channel):
    return list(iter(channel.read_inbound, None))


class PauseAfterEach(ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.channel.auto_read = False
        ctx.fire_channel_read(message)


@pytest.mark.parametrize(
    ("make", "wire", "message"),
    [
        (lambda: [TextCodec()], "é".encode(), "é"),
        (lambda: [FixedLengthDecoder(1), LineDecoder(9), TextCodec()], b"ab\n", "ab"),
    ],
)
def test_one_request_lasts_until_there_is_a_message(make, wire, message):
    channel = EmbeddedChannel(*make())
    channel.auto_read = False
    channel.write_inbound(*[bytes([byte]) for byte in wire * 2])
    for _ in range(2):
        assert received(channel) == []
        channel.read()
        assert received(channel) == [message]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_decoder_gives_nothing_to_a_handler_that_has_paused(stacked):
    earlier = [FixedLengthDecoder(3)] * stacked
    channel = EmbeddedChannel(*earlier, LineDecoder(1), PauseAfterEach())
    channel.write_inbound(b"a\nb\nc\n")
    channel.end_input()
    assert received(channel) == [b"a"]
    channel.read()
    assert received(channel) == [b"b"]
    channel.auto_read = True
    assert received(channel) == [b"c"] and channel.is_open
    channel.auto_read = True
    assert received(channel) == [] and not channel.is_open


def test_a_pause_is_not_lifted_by_a_decoder_or_by_an_old_request():
    channel = EmbeddedChannel(PauseAfterEach(), LineDecoder(9))
    channel.read()
    assert not channel.write_inbound(b"a", b"\n")
    channel.read()
    assert received(channel) == [b"a"]


def test_what_a_removed_decoder_held_waits_for_demand_and_reaches_its_successor():
    class Upgrade(ChannelHandler):
        def channel_read(self, ctx, line):
            ctx.channel.auto_read = False
            ctx.pipeline.remove(LineDecoder)
            ctx.pipeline.remove(self)
            ctx.pipeline.add_last(FixedLengthDecoder(2))

    channel = EmbeddedChannel(LineDecoder(9), Upgrade())
    assert not channel.write_inbound(b"upgrade\na\nb", b"c")
    channel.auto_read = True
    assert received(channel) == [b"a\n", b"bc"]


@pytest.mark.parametrize("parse", [bytes.decode, json.loads], ids=["text", "object"])
async def test_bytes_that_a_handler_consumed_are_not_charged_to_the_stream(
    loop, ours, theirs, parse
):
    class Pong(ChannelHandler):
        def channel_read(self, ctx, line):
            if line.startswith(b"ping"):
                ctx.write_and_flush(b"!")
            else:
                ctx.fire_channel_read(parse(line))

    await loop.register(ours, adding(LineDecoder(300_000), Pong()))
    for line in [b"ping" * 70_000, b'{"a": 1}\nping', b"ping"]:
        theirs.sendall(line + b"\n")
        assert theirs.recv(1) == b"!"


async def test_reading_resumes_under_a_water_mark_above_the_backlog_limit(group):
    class Answer(ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.channel.set_water_marks(32 << 20, 64 << 20)
            for _ in range(11):
                ctx.write_and_flush(BIG)

    async with serving(group.serve_tcp, initializer=adding(Answer())) as server:
        with dial(server) as sock:
            for _ in range(2):
                sock.sendall(b"x")
                assert len(read_exactly(sock, 11 * len(BIG))) == 11 * len(BIG)


async def test_watching_for_the_close_leaves_a_bare_channel_open(loop, ours, theirs):
    channel = await loop.register(ours)
    theirs.sendall(b"request")
    theirs.shutdown(socket.SHUT_WR)
    settle(loop)
    closed = channel.close_future
    ChannelGroup().add(channel)
    settle(loop)
    assert channel.is_open and not closed.done()
    async with channel.stream() as stream:
        await stream.send(await collect(stream))
    assert read_to_eof(theirs) == b"request"


async def test_a_stream_obeys_allow_half_closure(loop, ours, theirs):
    def initializer(channel):
        channel.stream()
        channel.allow_half_closure = False

    channel = await loop.register(ours, initializer)
    theirs.sendall(b"last")
    theirs.shutdown(socket.SHUT_WR)
    await until(channel.close_future.done)
    assert await collect(channel.stream()) == b"last"


async def test_pending_bytes_is_exact_for_a_write_from_another_thread(loop, ours):
    channel = await loop.register(ours)
    with parked(loop):
        channel.write(b"x")
        assert channel.pending_bytes == 1


async def test_extra_reaches_the_socket_and_changes_nothing_else(loop, ours, theirs):
    def initializer(channel):
        sock = channel.extra(SocketAttribute.raw_socket)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        channel.pipeline.add_last(Recorder())

    channel = await loop.register(ours, initializer)
    assert ours.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert channel.extra(TLSAttribute.cipher, "plain") == "plain"
    with pytest.raises(anyio.TypedAttributeLookupError):
        channel.extra(TLSAttribute.cipher)
    theirs.shutdown(socket.SHUT_WR)
    await until(channel.close_future.done)


async def test_detach_gives_back_what_passed_a_handler_unchanged(loop, ours, theirs):
    class Counter(ChannelHandler):
        sharable = False

        def channel_read(self, ctx, message):
            ctx.fire_channel_read(message)

    channel = await loop.register(ours, adding(Counter()))
    theirs.sendall(b"head, rest")
    assert await channel.stream().receive(4) == b"head"
    assert await channel.detach() == (ours, b", rest")


async def test_a_handlers_timers_move_with_it_and_end_with_it(make_group, pair):
    class Timed(ChannelHandler):
        def handler_added(self, ctx):
            for delay in (10, 20):
                ctx.call_later(delay, lambda: calls.append(ctx.channel.loop.in_loop()))
            ctx.call_later(10, calls.append, "cancelled").cancel()
            ctx.call_later(11, {}.pop, "key")

        def exception_caught(self, ctx, exception):
            calls.append(type(exception))
            ctx.pipeline.remove(self)

    clock, calls = ManualClock(), []
    async with make_group(clock=clock) as group:
        channel = await group.loops[0].register(pair[0], adding(Timed()))
        await clock.advance(6)
        await channel.move_to(group.loops[1])
        await clock.advance(4)
        assert calls == [True]
        await clock.advance(30)
        assert calls == [True, KeyError]
