import asyncio
import contextvars
import socket
import stat
import threading

import anyio
import pytest
from anyio.streams.buffered import BufferedByteReceiveStream
from channel_support import (
    Echo,
    Recorder,
    adding,
    cancel_after,
    dial,
    echoes,
    is_cut_off,
    read_exactly,
    read_to_eof,
    reset,
)
from support import echo, leaves, parked, serving, until

import loopgroup
from loopgroup.codecs import LineDecoder

pytestmark = pytest.mark.anyio


class Faulty(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        raise ZeroDivisionError


class FaultyProtocol(asyncio.Protocol):
    def data_received(self, data):
        raise ZeroDivisionError


async def faulty_handler(stream):
    await stream.receive()
    raise ZeroDivisionError


FAULTS = {
    "handler": {"handler": faulty_handler},
    "pipeline": {"handler": echo, "initializer": adding(Faulty())},
    "initializer": {"initializer": lambda channel: 1 / 0},
    "protocol": {"protocol_factory": FaultyProtocol},
    "factory": {"protocol_factory": lambda: 1 / 0},
}


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_bug_ends_the_service_unless_on_error_takes_it(group, fault):
    with pytest.raises(ExceptionGroup) as caught:
        async with serving(group.serve_tcp, **FAULTS[fault]) as server:
            with dial(server) as sock:
                sock.sendall(b"x")
                await anyio.sleep_forever()
    assert [type(leaf) for leaf in leaves(caught.value)] == [ZeroDivisionError]

    seen = []

    def on_error(error, channel):
        seen.append((type(error), channel.loop.in_loop()))

    async with serving(group.serve_tcp, **FAULTS[fault], on_error=on_error) as server:
        for _ in range(2):
            with dial(server) as sock:
                sock.sendall(b"x")
                assert is_cut_off(sock)
        await until(lambda: not server.statistics().connections)
    assert seen == [(ZeroDivisionError, True)] * 2
    assert (server.statistics().handler_errors, server.statistics().peer_errors) == (2, 0)


async def test_what_a_peer_causes_ends_only_its_connection(group):
    async def read(stream):
        request = await BufferedByteReceiveStream(stream).receive_exactly(5)
        if request != b"ping\n":
            raise loopgroup.PeerError
        await stream.send(request)

    async def handler(stream):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read, stream)

    async with serving(group.serve_tcp, handler) as server:
        reset(dial(server))
        dial(server).close()
        with dial(server) as rude:
            rude.sendall(b"rude\n")
            assert is_cut_off(rude)
        await until(lambda: server.statistics().peer_errors == 3)
        assert echoes(server)


async def test_another_channels_error_is_not_excused(group, ours, theirs):
    upstream = (await group.register(ours)).stream()
    reset(theirs)

    async def handler(stream):
        await upstream.receive()

    with pytest.raises(ExceptionGroup) as caught:
        async with serving(group.serve_tcp, handler) as server:
            with dial(server):
                await anyio.sleep_forever()
    assert [type(leaf) for leaf in leaves(caught.value)] == [anyio.BrokenResourceError]


async def test_handlers_get_messages_and_the_servers_context(group):
    suffix = contextvars.ContextVar("suffix")
    suffix.set(b"!")

    async def handler(messages):
        async for line in messages:
            await messages.send(line + suffix.get())

    def initializer(channel):
        channel.pipeline.add_last(LineDecoder(9))

    async with serving(group.serve_tcp, handler, initializer=initializer, messages=True) as server:
        with dial(server) as sock:
            sock.sendall(b"a\nb\n")
            sock.shutdown(socket.SHUT_WR)
            assert read_to_eof(sock) == b"a!b!"


@pytest.mark.parametrize("burst", [False, True])
def test_connections_spread_evenly(make_group, burst):
    async def main(group):
        async with serving(group.serve_tcp, initializer=adding(Echo())) as server:
            socks = []
            for _ in range(400):
                socks.append(dial(server))
                if not burst:
                    socks[-1].sendall(b"x")
                    socks[-1].recv(1)
            await until(lambda: sum(stats.channels for stats in group.statistics()) == 400)
            counts = [stats.channels for stats in group.statistics()]
        for sock in socks:
            sock.close()
        return counts

    assert anyio.run(main, make_group(4)) == [100] * 4


async def test_an_acceptor_group_only_accepts(group, make_group):
    async with (
        make_group(1) as boss,
        serving(group.serve_tcp, echo, acceptor=boss) as server,
    ):
        with parked(group.loops[0]), parked(group.loops[1]):
            sock = dial(server)
            await until(lambda: server.statistics().accepted)
        with sock:
            sock.sendall(b"x")
            assert sock.recv(1) == b"x" and boss.statistics()[0].channels == 0


async def test_a_flood_past_max_connections_is_refused_at_once(group):
    async with serving(group.serve_tcp, echo, max_connections=1) as server:
        with dial(server) as first:
            for _ in range(50):
                with dial(server) as extra:
                    assert is_cut_off(extra)
            first.sendall(b"x")
            assert first.recv(1) == b"x"
        await until(lambda: not server.statistics().connections)
        assert echoes(server) and server.statistics().refused == 50


async def test_reuse_port_lets_a_successor_take_over(group):
    async with (
        serving(group.serve_tcp, faulty_handler, reuse_port=True) as old,
        serving(group.serve_tcp, echo, old.port, reuse_port=True) as new,
    ):
        await old.drain()
        assert echoes(new)


async def test_an_inherited_listener_is_served_once_and_closed(group):
    listener = socket.create_server(("127.0.0.1", 0))
    async with serving(group.serve_socket, echo, listener) as server:
        with pytest.raises(ValueError, match="already"):
            await group.serve_socket(echo, listener)
        assert echoes(server)
    assert listener.fileno() == -1


async def test_unix_sockets_replace_only_a_stale_file(group, tmp_path):
    path = tmp_path / "s"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    async with serving(group.serve_unix, echo, path, mode=0o600):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(OSError, match="in use"):
            await group.serve_unix(echo, path)
        async with await group.connect_unix(path) as stream:
            await stream.send(b"x")
            assert await stream.receive() == b"x"
    assert not path.exists()
    path.write_text("precious")
    with pytest.raises(OSError, match="in use"):
        await group.serve_unix(echo, path)
    assert path.read_text() == "precious"


async def test_udp_keeps_datagrams_whole_and_survives_a_bad_one(group, logs):
    server = await group.open_udp(initializer=adding(Echo()))
    async with server, await group.open_udp() as client:
        address = server.channel.local_address
        await client.send((bytes(70_000), address))
        for payload in (b"", b"one", bytes(60_000)):
            await client.sendto(payload, *address)
            assert await client.receive() == (payload, address)
    assert logs.take("dropped a datagram")


async def test_a_protocol_is_served(group):
    lost = []

    class Upper(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport

        def data_received(self, data):
            self.transport.write(data.upper())

        def connection_lost(self, error):
            lost.append(error)

    async with serving(group.serve_tcp, protocol_factory=Upper) as server:
        with dial(server) as sock:
            sock.sendall(b"x")
            assert sock.recv(1) == b"X"
        await server.drain()
    assert lost == [None]


async def test_stop_accepting_keeps_open_connections(group):
    async with serving(group.serve_tcp, echo) as server:
        with dial(server) as sock:
            await until(lambda: server.statistics().accepted)
            server.stop_accepting()
            for loop in group.loops:
                await loop.run(int)
            with pytest.raises(ConnectionRefusedError):
                dial(server)
            sock.sendall(b"x")
            assert sock.recv(1) == b"x"


async def test_drain_tells_connections_and_lets_serve_return(group):
    async def handler(stream):
        await stream.channel.wait_draining()
        await stream.send(b"bye")

    recorder = Recorder()
    async with anyio.create_task_group() as tasks:
        server = await tasks.start(
            lambda task_status: group.serve_tcp(
                handler, initializer=adding(recorder), task_status=task_status
            )
        )
        with dial(server) as sock:
            await server.drain()
            assert read_to_eof(sock) == b"bye"
    assert recorder.given("user_event") == [loopgroup.ServerDraining()]


@pytest.mark.parametrize("how", ["timeout", "cancel"])
async def test_drain_closes_what_is_left(group, how):
    async with serving(group.serve_tcp, echo) as server:
        with dial(server) as sock:
            await (server.drain(0.001) if how == "timeout" else cancel_after(3, server.drain))
            assert server.statistics().connections == 0 and is_cut_off(sock)


async def test_shutdown_finishes_a_request_and_closes_a_silent_client(make_group, logs):
    clock, started = loopgroup.testing.ManualClock(), threading.Event()

    async def slow(stream):
        request = await stream.receive()
        started.set()
        await anyio.sleep(1)
        await stream.send(request)

    group = make_group(clock=clock)
    async with serving(group.serve_tcp, slow) as server:
        with dial(server) as silent, dial(server) as busy:
            busy.sendall(b"x")
            await until(started.is_set)
            ended = group.shutdown_gracefully(0, 30)
            await clock.advance(1)
            assert read_exactly(busy, 1) == b"x" and not ended.done()
            await clock.advance(29)
            assert is_cut_off(silent)
            await ended


async def test_a_handler_that_awaits_its_own_drain_is_cut_at_the_timeout(group):
    async def drain_from_inside(stream):
        await server.drain(0.01)

    async with anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_tcp, drain_from_inside)
        async with await anyio.connect_tcp("127.0.0.1", server.port) as client:
            with pytest.raises(anyio.EndOfStream):
                await client.receive()
    assert server.statistics().connections == 0
