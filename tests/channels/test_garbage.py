"""A closed connection is freed at once, with no help from the cyclic collector."""

import asyncio
import collections
import contextlib
import contextvars
import gc
import io
import socket
import ssl
import weakref

import anyio
import pytest
from channel_support import Echo, adding, dial, read_to_eof, reset, settle
from support import BACKSTOP, block_until, echo, serving, tcp_pair, until
from tls_support import client_context, server_context

import loopgroup
from loopgroup.codecs import LineDecoder, TextCodec
from loopgroup.handlers import IdleStateHandler

pytestmark = pytest.mark.anyio

ENDINGS = ["eof", "reset", "junk"]
current = contextvars.ContextVar("current")


@contextlib.contextmanager
def no_cycles(group):
    gc.collect()
    gc.disable()
    try:
        yield
        for loop in group.loops:
            settle(loop)
        # Without the GIL, what another thread let go is freed when its maker next runs bytecode.
        for loop in group.loops * 2:
            loop.submit(lambda: None).result(BACKSTOP)
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        kinds = collections.Counter(type(each).__qualname__ for each in gc.garbage)
        modules = {str(type(each).__module__).partition(".")[0] for each in gc.garbage}
        assert not modules & {"loopgroup", "ssl", "socket"}, kinds
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def visit(server, tls, ending):
    sock = dial(server)
    if tls and ending != "junk":
        sock = tls.wrap_socket(sock, server_hostname="127.0.0.1")
    with sock, contextlib.suppress(ConnectionError, ssl.SSLEOFError):
        if ending == "junk":  # Neither TLS, nor text, nor a line that fits.
            sock.sendall(b"\xff" * 200)
            sock.shutdown(1)
            return read_to_eof(sock)
        sock.sendall(b"ping\n")
        assert sock.recv(9).startswith(b"ping")
        if ending == "reset":
            reset(sock)
        elif tls:
            sock.unwrap()


class EchoProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        transport.get_extra_info("socket")
        current.set(self)

    def data_received(self, data):
        self.transport.write(data)


class Closer(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)
        ctx.close().add_done_callback(repr)


def lines(channel):
    current.set(channel)
    channel.pipeline.add_last(IdleStateHandler(60), LineDecoder(99), TextCodec())


async def send_as_file(stream):
    await stream.send_file(io.BytesIO((await stream.receive()).encode()))
    await stream.aclose()


async def move_then_echo(stream):
    await stream.channel.move_to(loopgroup.current_group().next())
    loopgroup.ChannelGroup().add(stream.channel)
    await echo(stream)


FACES = {
    "stream": {"handler": echo},
    "messages": {"handler": echo, "initializer": lines, "messages": True},
    "file": {"handler": send_as_file, "initializer": lines, "messages": True},
    "moved": {"handler": move_then_echo},
    "pipeline": {"initializer": adding(Echo())},
    "closing pipeline": {"initializer": adding(Closer())},
    "protocol": {"protocol_factory": EchoProtocol},
}


@pytest.mark.parametrize("is_tls", [False, True])
@pytest.mark.parametrize("face", FACES)
async def test_a_served_connection(group, face, is_tls):
    tls = client_context() if is_tls else None
    options = {**FACES[face], "tls": server_context() if is_tls else None}
    async with serving(group.serve_tcp, **options) as server:
        with no_cycles(group):
            for ending in ENDINGS * 2:
                visit(server, tls, ending)
            block_until(lambda: not server.statistics().connections)


@pytest.mark.parametrize("is_tls", [False, True])
def test_a_connection_of_an_asyncio_server(group, loop, is_tls):
    async def open_server():
        running, tls = asyncio.get_running_loop(), server_context() if is_tls else None
        return await running.create_server(EchoProtocol, "127.0.0.1", 0, ssl=tls)

    tls = client_context() if is_tls else None
    server = loop.submit(open_server).result(BACKSTOP)
    server.port = server.sockets[0].getsockname()[1]
    with no_cycles(group):
        for ending in ENDINGS:
            visit(server, tls, ending)
        block_until(lambda: not loop.statistics().channels)
    loop.submit(server.close).result(BACKSTOP)


@pytest.mark.parametrize("is_tls", [False, True])
async def test_connections_that_we_make_and_relay(group, loop, is_tls):
    async def forward(client):
        target = await group.connect_tcp("127.0.0.1", back.port, tls=tls)
        await loopgroup.relay(client, target)

    tls = client_context() if is_tls else None
    async with (
        serving(group.serve_tcp, echo, tls=server_context() if is_tls else None) as back,
        serving(group.serve_tcp, forward) as front,
    ):
        with no_cycles(group):
            for ending in ENDINGS:
                visit(front, None, ending)
            block_until(lambda: front.statistics().connections + back.statistics().connections == 0)


@pytest.mark.parametrize("preamble", ["a PROXY header", "a name"])
async def test_a_connection_that_is_refused_for_its_first_bytes(group, preamble):
    options = (
        {"tls": {None: server_context()}} if preamble == "a name" else {"proxy_protocol": True}
    )
    async with serving(group.serve_tcp, echo, **options) as server:
        with no_cycles(group):
            visit(server, None, "junk")
            block_until(lambda: not server.statistics().connections)


async def connect_to_silence(group, channel):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        await group.connect_tcp(
            *listener.getsockname(), tls=client_context(), handshake_timeout=0.001
        )


async def connect_to_nothing(group, channel):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        await group.connect_tcp(*bound.getsockname())


async def start_tls_in_vain(group, channel):
    await channel.start_tls(server_context(), server_side=True, handshake_timeout=0.001)


async def move_too_late(group, channel):
    channel.abort()
    await channel.move_to(group.next())


async def send_nonsense_and_drain(group, channel):
    await channel.messages().send(object())
    await channel.drain()


async def send_nonsense_and_close(group, channel):
    await channel.messages().send(object())
    await channel.messages().aclose()


@pytest.mark.parametrize(
    "call",
    [
        *(connect_to_silence, connect_to_nothing, start_tls_in_vain, move_too_late),
        *(send_nonsense_and_drain, send_nonsense_and_close),
    ],
)
async def test_a_call_that_fails(group, call):
    async def attempt():
        ours, theirs = tcp_pair()
        with theirs:
            channel = await group.register(ours)
            try:
                await call(group, channel)
            except (OSError, TypeError, anyio.ClosedResourceError):
                return True
            finally:
                await channel.close()

    with no_cycles(group):
        assert await attempt()


def test_an_asyncio_datagram_endpoint(group, loop):
    async def open_and_close():
        running = asyncio.get_running_loop()
        made = await running.create_datagram_endpoint(asyncio.DatagramProtocol, ("127.0.0.1", 0))
        made[0].close()

    with no_cycles(group):
        loop.submit(open_and_close).result(BACKSTOP)


async def test_a_closed_stream_lets_go_of_what_it_never_received(loop, ours, theirs):
    class Message:
        pass

    class Maker(loopgroup.ChannelHandler):
        def channel_read(self, ctx, data):
            made.append(weakref.ref(message := Message()))
            ctx.fire_channel_read(message)

    made = []
    stream = (await loop.register(ours, adding(Maker()))).messages()
    theirs.sendall(b"x")
    await until(lambda: made)
    await stream.aclose()
    assert made[0]() is None and stream.channel.messages() is stream
    with pytest.raises(anyio.ClosedResourceError):
        await stream.receive()
