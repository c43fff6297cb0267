"""What waits for a channel's loop, or behind a file: its order, and its place in the limits."""

import gc
import io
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
