import contextlib
import select
import socket

import anyio
import pytest
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteStream
from support import BACKSTOP, echo, serving, tcp_pair, until
from tool_support import (
    BLOCK,
    client_context,
    collect,
    dial,
    digest,
    fill,
    in_thread,
    read_to_eof,
    reset,
    server_context,
    settle,
)

import loopgroup
from loopgroup._socket.sockets import unacknowledged
from loopgroup.handlers import IdleStateHandler
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def relayed(group, places=(0, 0, 0)):
    """Two blocking peers, the channels to them, and the future of the relay between those."""
    (one, client), (other, server) = tcp_pair(), tcp_pair()
    with client, server:
        channels = [
            await group.loops[place].register(sock)
            for place, sock in zip(places, (one, other), strict=False)
        ]
        streams = [channel.stream() for channel in channels]
        yield client, server, channels, group.loops[places[2]].submit(loopgroup.relay, *streams)


@pytest.mark.parametrize("places", [(0, 0, 0), (0, 1, 0)])
async def test_back_pressure_and_each_half_close_pass_both_ways(group, places):
    async with relayed(group, places) as (client, server, channels, done):
        sent = []
        for writer, reader in [(client, server), (server, client)]:
            sent.append(fill(writer))
            assert len(sent[-1]) < 64 * len(BLOCK)
            assert all(channel.pending_bytes < 2 * len(BLOCK) for channel in channels)
            writer.shutdown(socket.SHUT_WR)
            assert digest(read_to_eof(reader)) == digest(sent[-1])
        assert await done == tuple(map(len, sent))
        assert not any(channel.is_open for channel in channels)


async def test_tls_on_both_sides_and_a_wrapper_that_has_read_ahead(group):
    async def reverse(stream):
        await stream.send((await collect(stream))[::-1])

    async def forward(stream):
        buffered = BufferedByteStream(stream)
        port = int(await buffered.receive_until(b"\n", 10))
        target = await group.connect_tcp("127.0.0.1", port, tls=client_context())
        counts.append(await loopgroup.relay(buffered, target))

    counts, tls, data = [], server_context("127.0.0.1"), BLOCK * 8
    async with (
        serving(group.serve_tcp, reverse, tls=tls) as back,
        serving(group.serve_tcp, forward, tls=tls) as front,
        await group.connect_tcp("127.0.0.1", front.port, tls=client_context()) as stream,
    ):
        await stream.send(b"%d\n" % back.port + data)
        await stream.send_eof()
        assert digest(await collect(stream)) == digest(data[::-1])
        await until(lambda: counts == [(len(data), len(data))])


@pytest.mark.parametrize("failing", [0, 1])
async def test_a_reset_is_passed_on_and_raised(group, failing):
    async with relayed(group) as (*peers, _, done):
        reset(peers[failing])
        with pytest.raises(ConnectionResetError):
            peers[1 - failing].recv(1)
        with pytest.raises(loopgroup.RelayError, match="ConnectionResetError"):
            await done


async def test_a_cancelled_relay_resets_both_peers(group):
    async with relayed(group) as (client, server, _, done):
        client.sendall(b"part")
        assert server.recv(4) == b"part"
        done.request_cancel()
        for peer in (client, server):
            with pytest.raises(ConnectionResetError):
                peer.recv(1)


async def test_a_close_is_noticed_while_nothing_is_being_read_from_that_end(group):
    async with relayed(group) as (client, server, channels, done):
        client.shutdown(socket.SHUT_WR)
        assert server.recv(1) == b""
        channels[0].abort()  # As an idle timeout would.
        with pytest.raises(loopgroup.RelayError), anyio.fail_after(BACKSTOP):
            await done


async def test_a_close_in_the_middle_of_a_send_is_an_ordinary_failure(make_group):
    async with make_group(library="trio") as group:
        for _ in range(20):  # trio shuffles the tasks that the close wakes.
            async with relayed(group, (0, 1, 0)) as (client, _, channels, done):
                channels[1].extra(SocketAttribute.raw_socket).setsockopt(
                    socket.SOL_SOCKET, socket.SO_SNDBUF, 4096
                )
                channels[1].write_and_flush(BLOCK)
                client.sendall(b"waits for room")
                settle(group.loops[0])
                channels[1].abort()
                with pytest.raises(loopgroup.RelayError):
                    await done


async def test_a_peer_that_takes_nothing_is_given_up_once_the_other_has_gone(make_group):
    clock = ManualClock()
    async with make_group(1, clock=clock) as group, relayed(group) as (client, _, channels, done):
        fill(client)
        channels[0].abort()
        await channels[0].close_future
        await clock.advance(9)
        assert not done.done()
        await clock.advance(2)
        with pytest.raises(loopgroup.RelayError):
            await done


async def test_a_refusal_reaches_a_client_that_is_still_sending(group):
    async with relayed(group) as (client, server, _, done):
        server.sendall(BLOCK)
        server.shutdown(socket.SHUT_WR)
        assert digest(read_to_eof(client)) == digest(BLOCK)
        server.close()
        client.sendall(BLOCK * 32)
        client.shutdown(socket.SHUT_WR)
        with pytest.raises(loopgroup.RelayError):
            await done


async def test_what_came_before_a_failure_arrives_before_the_reset(group):
    async with relayed(group) as (client, server, channels, done):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 32 * 1024)
        channels[0].extra(SocketAttribute.raw_socket).setsockopt(
            socket.SOL_SOCKET, socket.SO_SNDBUF, 200_000
        )
        server.sendall(reply := BLOCK[:200_000])
        await until(lambda: not unacknowledged(server))
        reset(server)
        await channels[1].close_future
        with client.makefile("rb") as reader:
            assert digest(reader.read(len(reply))) == digest(reply)
        with pytest.raises(ConnectionResetError):
            client.recv(1)
        with pytest.raises(loopgroup.RelayError):
            await done


async def test_a_failure_of_the_target_costs_a_service_only_that_connection(group):
    async def forward(stream):
        async with await group.connect_tcp("127.0.0.1", port) as target:
            await loopgroup.relay(stream, target)

    async with serving(group.serve_tcp, forward) as front, serving(group.serve_tcp, echo) as back:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
            with dial(front.port) as client, (await in_thread(listener.accept))[0] as target:
                fill(client)
                reset(target)
                await until(lambda: front.statistics().peer_errors == 1)
        port = back.port
        with dial(front.port) as client:
            client.sendall(b"again")
            assert client.recv(5) == b"again"


async def test_relay_refuses_what_is_not_two_byte_streams(group):
    async with serving(group.serve_tcp, echo) as server:
        one = await group.connect_tcp("127.0.0.1", server.port)
        other = await group.connect_tcp("127.0.0.1", server.port, messages=True)
        with pytest.raises(TypeError, match=r"channel\.stream"):
            await loopgroup.relay(one, other)
        with pytest.raises(ValueError, match="twice"):
            await loopgroup.relay(one, one)
        assert one.channel.is_open


async def test_a_slow_reader_gets_all_that_a_failed_peer_had_sent(make_group):
    clock = ManualClock()
    async with make_group(1, clock=clock) as group, relayed(group) as (client, server, ours, done):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        fill(server)
        reset(server)
        client.sendall(b"x")
        await until(lambda: not ours[1].is_open)
        for _ in range(4):  # Too little for the channel to turn writable.
            await clock.advance(6)
            assert len(client.recv(200_000, socket.MSG_WAITALL)) > 0
            await until(lambda: select.select([client], [], [], 0)[0])
        assert not done.done()
        await clock.advance(21)
        with pytest.raises(loopgroup.RelayError):
            await done


async def test_a_reply_that_waits_in_the_kernel_survives_a_failed_send(loop):
    ours, theirs = socket.socketpair()
    channel = await loop.register(ours, lambda channel: setattr(channel, "auto_read", False))
    theirs.sendall(reply := BLOCK[:100_000])
    theirs.close()
    channel.write_and_flush(b"late")
    with pytest.raises(anyio.BrokenResourceError):
        await channel.drain()
    stream, received = channel.stream(), b""
    await loop.run(setattr, channel, "auto_read", True)
    with pytest.raises(anyio.BrokenResourceError):
        while True:
            received += await stream.receive()
    assert digest(received) == digest(reply)


async def test_such_a_reply_waits_no_longer_than_close_timeout(make_group):
    clock, (ours, theirs) = ManualClock(), socket.socketpair()
    async with make_group(1, clock=clock) as group:
        channel = await group.register(ours, lambda channel: setattr(channel, "auto_read", False))
        theirs.sendall(b"reply")
        theirs.close()
        channel.write_and_flush(b"late")
        await clock.advance(9)
        assert not channel.is_open and not channel.close_future.done()
        await clock.advance(2)
        assert channel.close_future.done()


@pytest.mark.parametrize("side", [0, 1])
async def test_an_idle_limit_on_either_side_ends_a_relay_whose_target_has_stalled(make_group, side):
    clock, idle = ManualClock(), IdleStateHandler(both=1, close=True)
    async with make_group(1, clock=clock) as group, relayed(group) as (client, _, channels, done):
        await group.run(lambda: channels[side].pipeline.add_last(idle))
        fill(client)
        await clock.advance(4)
        assert not channels[side].is_open
        with anyio.fail_after(BACKSTOP), pytest.raises(loopgroup.RelayError):
            await done
