"""What waits for a channel's loop, or behind a file: its order, and its place in the limits."""

import contextlib
import gc
import io
import select
import socket
import subprocess
import sys
import textwrap
import threading
import weakref

import anyio
import pytest
from channel_support import BIG, adding, dial, in_thread, read_exactly, read_to_eof, settle
from support import BACKSTOP, parked, serving, until
from tls_support import TlsPeer, server_context

import loopgroup
from loopgroup.codecs import LineDecoder

pytestmark = pytest.mark.anyio

MIB = 1024 * 1024


class Encoder(loopgroup.ChannelHandler):
    def write(self, ctx, message):
        ctx.write(message)


ENDINGS = {
    "close": lambda channel, ctx: channel.close(),
    "abort": lambda channel, ctx: channel.abort(),
    "eof": lambda channel, ctx: channel.shutdown_output(),
    "a handler's close": lambda channel, ctx: ctx.close(),
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("step", ["move", "file", "event"])
async def test_an_ending_follows_a_write_behind_a_step(group, ours, theirs, step, ending):
    class Keeper(loopgroup.ChannelHandler):
        def handler_added(self, ctx):
            contexts.append(ctx)

    def end_later():
        is_busy.set()
        assert is_written.wait(BACKSTOP)
        ENDINGS[ending](channel, contexts[0])

    async def take_step():
        with anyio.CancelScope(shield=True):
            try:
                if step == "move":
                    await channel.move_to(group.loops[1])
                elif step == "file":
                    await channel.stream().send_file(io.BytesIO())
                else:
                    contexts[0].fire_user_event(None)
            except anyio.ClosedResourceError:
                assert step == "move"

    contexts, is_busy, is_written = [], threading.Event(), threading.Event()
    channel = await group.loops[0].register(ours, adding(Keeper()))
    group.loops[0].execute(end_later)
    assert is_busy.wait(BACKSTOP)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(take_step)
        await anyio.wait_all_tasks_blocked()
        channel.write_and_flush(b"last words")
        is_written.set()
    assert read_to_eof(theirs) == b"last words"


async def test_a_handlers_write_follows_one_that_another_thread_has_made(loop, ours, theirs):
    class Answer(loopgroup.ChannelHandler):
        def channel_read(self, ctx, data):
            with in_thread(ctx.channel.write, b"first, "):
                pass
            ctx.write_and_flush(b"second")

    await loop.register(ours, adding(Answer()))
    theirs.sendall(b"?")
    assert read_exactly(theirs, 13) == b"first, second"


async def test_a_job_writes_in_the_place_where_it_was_submitted(loop, ours, theirs):
    channel = await loop.register(ours)
    with parked(loop):
        channel.write(b"1")
        loop.execute(channel.write, b"2")
        channel.write_and_flush(b"3")
    assert read_exactly(theirs, 3) == b"123"


async def test_start_tls_waits_for_a_file_that_is_being_encoded(loop, ours, theirs):
    def talk():
        plain = read_exactly(theirs, len(BIG))
        return plain == BIG, TlsPeer(theirs).shake_hands().recv(6)

    async def upgrade():
        await stream.channel.start_tls(server_context(), server_side=True)

    stream = (await loop.register(ours, adding(Encoder()))).messages()
    async with anyio.create_task_group() as tasks:
        for step in [lambda: stream.send_file(io.BytesIO(BIG)), upgrade]:
            tasks.start_soon(step)
            await anyio.wait_all_tasks_blocked()
        stream.channel.write_and_flush(b"secret")
        assert await anyio.to_thread.run_sync(talk) == (True, b"secret")


async def test_replies_behind_a_file_count_towards_the_backlog_limit(group):
    class Answer(loopgroup.ChannelHandler):
        def channel_read(self, ctx, line):
            channels.append(ctx.channel)
            ctx.write_and_flush(bytes(MIB))

    def initializer(channel):
        channel.pipeline.add_last(LineDecoder(9), Encoder(), Answer())
        files.append(channel.loop.submit(channel.messages().send_file, io.BytesIO(bytes(20 * MIB))))

    channels, files = [], []
    async with serving(group.serve_tcp, initializer=initializer) as server:
        with dial(server) as sock:
            assert sock.recv(1) == b"\0"
            sock.sendall(b"\n" * 40)
            await until(lambda: channels)
            settle(channels[0].loop)
            assert len(channels) <= 17
            assert len(read_exactly(sock, 60 * MIB - 1)) == 60 * MIB - 1
            assert await files[0] == 20 * MIB


async def test_broadcasts_behind_a_file_count_towards_a_groups_limit(loop, ours):
    room = loopgroup.ChannelGroup(max_backlog=MIB)
    room.add(channel := await loop.register(ours, adding(Encoder())))
    sending = loop.submit(channel.messages().send_file, io.BytesIO(BIG))
    await until(lambda: channel.pending_bytes)
    counts = []
    for _ in range(4):
        settle(loop)
        counts.append(room.broadcast(bytes(MIB // 2)))
    assert counts[0] == 1 and counts[-1] == 0
    with pytest.raises(anyio.BrokenResourceError):
        await sending


@pytest.mark.parametrize("behind", ["bytes", "bytes for an encoder", "a file"])
async def test_a_file_that_is_cancelled_before_its_first_byte_is_let_go(loop, ours, theirs, behind):
    stream = (await loop.register(ours, adding(*[Encoder()] * (behind != "bytes")))).messages()
    if behind == "a file":
        first = loop.submit(stream.send_file, io.BytesIO(BIG))
    else:
        first = loop.submit(stream.send, BIG)
    await until(lambda: stream.channel.pending_bytes)
    file = io.BytesIO(b"never")
    kept = weakref.ref(file)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stream.send_file, file)
        await anyio.wait_all_tasks_blocked()
        settle(loop)
        tasks.cancel_scope.cancel()
    del file, tasks
    settle(loop)
    gc.collect()
    assert kept() is None
    with in_thread(read_to_eof, theirs) as heard:
        await first
        await stream.aclose()
    assert heard == [BIG]


def test_weighing_a_message_does_not_ask_the_collector():
    # Without the GIL, gc.get_referents() stops every thread. An audit hook cannot be removed.
    source = """
        import dataclasses, sys, anyio, loopgroup

        @dataclasses.dataclass
        class Message:
            payload: bytes

        class Wrap(loopgroup.ChannelHandler):
            def channel_read(self, ctx, datagram):
                ctx.fire_channel_read({"parts": [Message(datagram[0]), datagram]})

        async def main():
            async with loopgroup.EventLoopGroup(1) as group:
                udp = await group.open_udp(initializer=lambda c: c.pipeline.add_last(Wrap()))
                sys.addaudithook(lambda event, args: event.startswith("gc.") and print(event))
                await udp.send((b"x", udp.channel.local_address))
                print((await udp.receive())["parts"][0].payload)

        anyio.run(main)
    """
    command = [sys.executable, "-c", textwrap.dedent(source)]
    assert subprocess.check_output(command, timeout=6 * BACKSTOP) == b"b'x'\n"


@pytest.mark.parametrize("call", ["flush", "drain"])
async def test_a_second_flush_covers_a_job_that_wrote_after_the_first(loop, ours, theirs, call):
    async def flush():
        channel.flush() if call == "flush" else await channel.drain()

    channel = await loop.register(ours)
    async with anyio.create_task_group() as tasks:
        with parked(loop):
            for message in (b"1", b"2"):
                loop.execute(channel.write, message)
                tasks.start_soon(flush)
                await anyio.wait_all_tasks_blocked()
    assert read_exactly(theirs, 2) == b"12"


async def start_file(loop, ours, *handlers):
    """Return a channel, and the future of a file that its peer has stopped taking."""
    channel = await loop.register(ours, adding(*handlers))
    sending = loop.submit(channel.messages().send_file, io.BytesIO(BIG))
    await until(lambda: channel.pending_bytes)
    return channel, sending


async def test_a_handlers_close_reaches_the_encoders_after_the_file(loop, ours, theirs):
    class Trailer(Encoder):
        def close(self, ctx):
            ctx.write_and_flush(b"the end")
            ctx.close()

    class Closer(loopgroup.ChannelHandler):
        def user_event(self, ctx, event):
            ctx.close()

    class Source(loopgroup.ChannelHandler):
        def handler_added(self, ctx):
            self.ctx = ctx

    await start_file(loop, ours, source := Source(), Trailer(), Closer())
    await loop.run(source.ctx.fire_user_event, None)
    assert read_to_eof(theirs).removeprefix(BIG)[:9] == b"the end"


async def test_a_handler_that_only_takes_flushes_writes_behind_a_file(loop, ours, theirs):
    class Answer(loopgroup.ChannelHandler):
        def channel_read(self, ctx, data):
            ctx.write(data)
            ctx.flush()
            has_answered.set()

        def flush(self, ctx):
            ctx.flush()

    has_answered = threading.Event()
    channel, _ = await start_file(loop, ours, Encoder(), Answer())
    theirs.sendall(b"ping")
    assert has_answered.wait(BACKSTOP) and channel.pending_bytes < len(BIG) / 4
    assert read_exactly(theirs, len(BIG) + 4).removeprefix(BIG)[:9] == b"ping"


async def test_a_write_made_at_the_news_of_room_follows_those_behind_a_file(loop, ours, theirs):
    class Shrink(loopgroup.ChannelHandler):
        def write(self, ctx, message):
            ctx.write(message[0].encode() if isinstance(message, str) else message)

    class Eager(loopgroup.ChannelHandler):
        def channel_writability_changed(self, ctx):
            if ctx.channel.is_writable and is_armed.is_set():
                is_armed.clear()
                ctx.write_and_flush("3")

    def write():
        channel.write_and_flush("1" * MIB)
        channel.write_and_flush("2")
        is_armed.set()

    is_armed = threading.Event()
    channel, _ = await start_file(loop, ours, Shrink(), Eager())
    await loop.run(channel.set_water_marks, MIB // 2, MIB // 2)
    await loop.run(write)
    assert read_exactly(theirs, len(BIG) + 3)[-3:] == b"123"


@pytest.mark.parametrize("encoders", [0, 1])
async def test_a_reply_outlasts_a_file_that_breaks_during_a_pause(loop, ours, theirs, encoders):
    channel = await loop.register(ours, adding(*[Encoder()] * encoders))
    stream = channel.stream()
    await loop.run(setattr, channel, "auto_read", False)
    theirs.sendall(b"too large")
    theirs.close()
    with pytest.raises(anyio.BrokenResourceError):
        await stream.send_file(io.BytesIO(BIG))
    await loop.run(setattr, channel, "auto_read", True)
    assert await stream.receive() == b"too large"


async def test_nothing_follows_the_part_of_a_file_that_was_cancelled(loop, tmp_path):
    def empty_the_socket():
        with contextlib.suppress(BlockingIOError):
            while True:
                theirs.recv(MIB, socket.MSG_DONTWAIT)

    (path := tmp_path / "zeros").write_bytes(bytes(4 * MIB))
    ours, theirs = socket.socketpair()
    with theirs, path.open("rb") as file:
        stream = (await loop.register(ours)).stream()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stream.send_file, file)
            await until(lambda: select.select([theirs], [], [], 0)[0])
            stream.channel.write_and_flush(b"the next message")
            settle(loop)
            with parked(loop):
                loop.execute(empty_the_socket)
                tasks.cancel_scope.cancel()
                with anyio.CancelScope(shield=True):
                    await anyio.wait_all_tasks_blocked()
        assert read_to_eof(theirs).strip(b"\0") == b""
