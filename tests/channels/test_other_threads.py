"""Writes that are on their way from another thread, when the channel's loop acts or is asked."""

import io

import anyio
import pytest
from channel_support import BIG, Recorder, adding, in_thread, read_exactly, read_to_eof, settle
from support import parked
from tls_support import TlsPeer, server_context

from loopgroup import ChannelHandler, PeerError

pytestmark = pytest.mark.anyio


def from_another_thread(fn, *args):
    with in_thread(fn, *args):
        pass


class Kept(ChannelHandler):
    def handler_added(self, ctx):
        self.ctx = ctx


class Writability(ChannelHandler):
    def __init__(self):
        self.seen = []

    def channel_writability_changed(self, ctx):
        self.seen.append(ctx.channel.is_writable)


async def test_a_thread_that_fills_a_channel_hears_when_it_has_room(loop, ours):
    watcher = Writability()
    channel = await loop.register(ours, adding(watcher))
    with parked(loop):
        while channel.is_writable:
            channel.write_and_flush(b"x")
    settle(loop)
    assert watcher.seen == [False, True] and channel.is_writable


async def test_a_message_that_is_being_taken_over_counts_once(loop, ours):
    seen = []

    class Look(ChannelHandler):
        def write(self, ctx, message):
            ctx.write(message)
            seen.append(ctx.channel.pending_bytes)
            from_another_thread(lambda: seen.append(ctx.channel.pending_bytes))

    channel = await loop.register(ours, adding(Look()))
    channel.write(b"12345")
    await channel.drain()
    assert seen == [5, 5]


@pytest.mark.parametrize("ending", ["close", "ctx.close", "shutdown_output", "aclose", "send_eof"])
async def test_an_ending_on_the_loop_does_not_overtake_them(loop, ours, theirs, ending):
    closer = Kept()
    channel = await loop.register(ours, adding(closer))
    stream = channel.stream()

    async def end():
        from_another_thread(channel.write_and_flush, b"last words")
        if ending in ("aclose", "send_eof"):
            await getattr(stream, ending)()
        else:
            (closer.ctx.close if ending == "ctx.close" else getattr(channel, ending))()

    await loop.run(end)
    assert read_to_eof(theirs) == b"last words"


@pytest.mark.parametrize("call", ["send", "send_file"])
async def test_nor_does_a_send_on_the_loop(loop, ours, theirs, call):
    channel = await loop.register(ours)
    stream = channel.stream()

    async def send():
        # More than the loop need run between two steps of a task.
        from_another_thread(lambda: [channel.write_and_flush(b"1") for _ in range(200)])
        await (stream.send(b"2") if call == "send" else stream.send_file(io.BytesIO(b"2")))

    await loop.run(send)
    assert read_exactly(theirs, 201) == b"1" * 200 + b"2"


async def test_they_go_out_plain_before_start_tls(loop, ours, theirs):
    channel = await loop.register(ours)

    async def upgrade():
        from_another_thread(channel.write_and_flush, b"GO")
        await channel.start_tls(server_context(), server_side=True, handshake_timeout=2)

    upgraded = loop.submit(upgrade)
    assert read_exactly(theirs, 2) == b"GO"
    TlsPeer(theirs).shake_hands()
    await upgraded


async def test_a_file_that_is_withdrawn_holds_nothing_back(loop, ours, theirs):
    channel = await loop.register(ours, adding(Recorder()))
    stream = channel.stream()
    await loop.run(channel.set_water_marks, 1 << 30, 1 << 30)
    await stream.send(BIG)
    with anyio.move_on_after(0.01):
        await stream.send_file(io.BytesIO(b"never begun"))
    channel.write_and_flush(b"1")
    await stream.send(b"2")
    assert read_exactly(theirs, len(BIG) + 2) == BIG + b"12"


async def test_aclose_does_not_answer_for_what_others_write_after_it(loop, ours, theirs):
    class Farewell(ChannelHandler):
        def channel_inactive(self, ctx):
            ctx.write_and_flush(b"too late")

    channel = await loop.register(ours, adding(Farewell()))
    stream = channel.stream()
    await stream.send(b"all of it")
    await stream.aclose()
    assert read_to_eof(theirs) == b"all of it"
    with pytest.raises(anyio.ClosedResourceError):
        await channel.drain()


async def test_aclose_does_answer_for_a_send_that_a_close_overtook(loop, ours):
    channel = await loop.register(ours, adding(handler := Kept()))
    stream = channel.stream()
    with parked(loop):
        handler.ctx.fire_exception_caught(PeerError())
        await stream.send(b"accepted")
    with pytest.raises(anyio.BrokenResourceError, match="unsent"):
        await stream.aclose()
