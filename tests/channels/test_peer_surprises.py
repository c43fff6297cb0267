"""What a peer can spring on a handler, and must not cost the service or its memory."""

import asyncio
import json
import socket
import struct

import anyio
import pytest
from anyio.abc import SocketAttribute
from support import leaves, parked, serving, tcp_pair, until

import loopgroup
from loopgroup.codecs import LineDecoder
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


def connect_and_reset(port):
    with socket.create_connection(("127.0.0.1", port)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        return sock.getsockname()


def lines(channel):
    channel.pipeline.add_last(LineDecoder(100_000))


async def test_a_peer_that_has_already_reset_still_has_an_address(make_group):
    seen = []

    async def handler(stream):
        seen.append(stream.extra(SocketAttribute.remote_address))

    async with make_group(1) as group, serving(group.serve_tcp, handler) as server:
        with parked(group.loops[0]):
            address = connect_and_reset(server.port)
        await until(lambda: seen)
    assert seen == [address]


@pytest.mark.parametrize("step", ["move", "detach", "remove"])
async def test_changing_a_channel_that_its_peer_has_reset_ends_only_that_channel(group, step):
    async def handler(stream):
        channel = stream.channel
        await channel.close_future
        if step == "remove":
            channel.pipeline.remove(LineDecoder)
        await (channel.move_to(group.next()) if step == "move" else channel.detach())

    async with serving(group.serve_tcp, handler, initializer=lines) as server:
        connect_and_reset(server.port)
        await until(lambda: server.statistics().peer_errors)


async def test_decoded_objects_count_as_the_bytes_they_were_made_from(loop):
    class Json(loopgroup.ChannelHandler):
        def channel_read(self, ctx, line):
            decoded.append(None)
            ctx.fire_channel_read(json.loads(line))

    decoded, frame = [], json.dumps(["x" * 50_000]).encode() + b"\n"
    ours, theirs = socket.socketpair()
    with theirs:
        channel = await loop.register(ours, lambda c: lines(c) or c.pipeline.add_last(Json()))
        theirs.setblocking(False)
        data = memoryview(frame * 100)
        for _ in range(200):
            try:
                data = data[theirs.send(data) :]
            except BlockingIOError:
                await loop.run(int)
        assert 0 < len(decoded) < 15
        assert await channel.messages().receive() == ["x" * 50_000]


async def test_a_handler_that_holds_a_close_back_has_only_until_the_timeout(make_group):
    class SaysGoodbye(loopgroup.ChannelHandler):
        def close(self, ctx):
            ctx.write_and_flush(b"bye")

    clock, (ours, theirs) = ManualClock(), tcp_pair()
    async with make_group(1, clock=clock) as group:
        with theirs:
            channel = await group.register(ours, lambda c: c.pipeline.add_last(SaysGoodbye()))
            closed = channel.close(5)
            await clock.advance(4)
            assert not closed.done()
            await clock.advance(1)
            assert closed.done() and theirs.recv(9) == b"bye"


async def test_detach_leaves_decoded_frames_with_their_stream(loop):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"one\r\ntwo\r\nthr")
        messages = (await loop.register(ours, lines)).messages()
        assert await messages.receive() == b"one"
        assert await messages.channel.detach() == (ours, b"thr")
        assert await messages.receive() == b"two"


async def test_an_error_in_connection_lost_reaches_the_service(group):
    class Faulty(asyncio.Protocol):
        def connection_lost(self, error):
            raise KeyError

    with pytest.raises(ExceptionGroup) as caught:
        async with serving(group.serve_tcp, protocol_factory=Faulty) as server:
            connect_and_reset(server.port)
            await anyio.sleep_forever()
    assert [type(error) for error in leaves(caught.value)] == [KeyError]
