import socket

import anyio
import pytest
from channel_support import (
    BIG,
    Echo,
    Recorder,
    adding,
    dial,
    in_thread,
    read_exactly,
    read_to_eof,
    settle,
)
from support import serving, until

import loopgroup
from loopgroup.codecs import LineDecoder
from loopgroup.handlers import Idle, IdleState, IdleStateHandler

pytestmark = pytest.mark.anyio


async def test_a_busy_echo_moves_with_its_bytes_in_order(group, ours, theirs):
    class CheckedEcho(Echo):
        def channel_read(self, ctx, message):
            assert ctx.channel.loop.in_loop()
            super().channel_read(ctx, message)

    recorder = Recorder()
    channel = await group.loops[0].register(ours, adding(recorder, CheckedEcho()))
    moves = 0
    with in_thread(theirs.sendall, BIG), in_thread(read_exactly, theirs, len(BIG)) as received:
        while not received or moves < 10:
            moves += 1
            await channel.move_to(group.loops[moves % 2])
    assert received == [BIG]
    assert recorder.names.count("channel_active") == 1
    assert recorder.names.count("channel_unregistered") == moves
    assert recorder.names.count("channel_registered") == moves + 1


async def test_one_threads_writes_keep_their_order_across_moves(group, ours, theirs):
    items = [b"%d," % number for number in range(2000)]
    channel = await group.loops[0].register(ours)
    with in_thread(lambda: [channel.write_and_flush(item) for item in items]) as written:
        while not written:
            await channel.move_to(group.loops[1 - channel.loop.index])
    channel.close()
    assert read_to_eof(theirs) == b"".join(items)


async def test_idle_timers_move_with_the_time_they_have_left(make_group, pair):
    clock, recorder = loopgroup.testing.ManualClock(), Recorder()
    async with make_group(clock=clock) as group:
        channel = await group.loops[0].register(pair[0], adding(IdleStateHandler(10), recorder))
        await clock.advance(6)
        await channel.move_to(group.loops[1])
        await clock.advance(4)
        assert recorder.given("user_event") == [Idle(IdleState.READ, True)]
        assert recorder.threads[-1] == group.loops[1].name


async def test_a_move_that_cannot_be_made_leaves_the_channel_working(group, ours, theirs):
    channel = await group.loops[0].register(ours, adding(Echo()))
    await group.loops[1].shutdown_gracefully()
    with pytest.raises(loopgroup.LoopClosedError):
        await channel.move_to(group.loops[1])
    theirs.sendall(b"x")
    assert theirs.recv(1) == b"x"
    await channel.close()
    with pytest.raises(anyio.ClosedResourceError):
        await channel.move_to(group.loops[0])


async def test_a_server_still_drains_a_connection_that_moved(group):
    async def handler(stream):
        await stream.channel.move_to(group.loops[1 - stream.channel.loop.index])
        await stream.send(b"moved")
        await stream.channel.wait_draining()

    async with serving(group.serve_tcp, handler) as server:
        with dial(server) as sock:
            assert sock.recv(5) == b"moved"
            await server.drain()
            assert read_to_eof(sock) == b""


async def test_detach_gives_the_socket_and_everything_read_ahead(loop, ours, theirs):
    channel = await loop.register(ours, adding(LineDecoder(99)))
    messages = channel.messages()
    theirs.sendall(b"head\nin the decoder,")
    assert await messages.receive() == b"head"
    await loop.run(setattr, channel, "auto_read", False)
    theirs.sendall(b" held back")
    settle(loop)
    channel.write(b"written")
    sock, ahead = await channel.detach()
    assert (sock, ahead) == (ours, b"in the decoder, held back")
    assert theirs.recv(7) == b"written" and channel.close_future.done()
    again = await loop.register(sock)
    theirs.sendall(b"more")
    assert await again.stream().receive() == b"more"


async def test_a_served_connection_can_be_detached_and_outlive_its_server(group):
    taken = []

    async def handler(stream):
        taken.append(await stream.channel.detach())

    async with serving(group.serve_tcp, handler) as server:
        theirs = dial(server)
        await until(lambda: taken)
    with theirs, taken[0][0] as ours:
        ours.send(b"x")
        ours.shutdown(socket.SHUT_WR)
        assert read_to_eof(theirs) == b"x"
