"""What libraries count on in the stock loop's transports and servers, documented or not."""

import asyncio
import socket
import ssl
from asyncio import sslproto

import pytest
from support import BACKSTOP, tcp_pair, until
from test_asyncio_transports import Recorder, connected, contexts, read_to_eof

import loopgroup

__all__ = ["contexts"]

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["stock", "ours"])
def anyio_backend(request, selector):
    """The stock loop's run shows that each test expects the right thing."""
    if request.param == "stock":
        return "asyncio"
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


class Wrapper:
    """As gunicorn's listeners are."""

    def __init__(self, sock):
        self.sock = sock

    def __getattr__(self, name):
        return getattr(self.sock, name)


class WrappingListener(Wrapper):
    def accept(self):
        sock, address = self.sock.accept()
        return Wrapper(sock), address


def layer_tls(transport, protocol, context, **options):
    """STARTTLS, as aiosmtpd does it."""
    layer = sslproto.SSLProtocol(transport._loop, protocol, context, None, True, **options)
    transport._protocol = layer
    transport.set_protocol(layer)
    layer.connection_made(transport)


async def test_asyncios_own_tls_layer_carries_bytes_and_closes(contexts):
    def talk():
        with contexts[1].wrap_socket(theirs, server_hostname="localhost") as peer:
            peer.sendall(b"secret")
            reply = read_to_eof(peer)
            peer.unwrap()
        return reply

    ours, theirs = tcp_pair()
    plain, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
    layer_tls(plain, protocol := Recorder(), contexts[0])
    talking = asyncio.create_task(asyncio.to_thread(talk))
    await until(lambda: protocol.received == b"secret")
    protocol.transport.write(b"kept")
    protocol.transport.close()
    assert await talking == b"kept"
    assert await protocol.lost is None and plain.is_closing()


@pytest.mark.parametrize("hello", [b"", b"no hello, but plain text"], ids=["silent", "garbled"])
async def test_that_layer_can_drop_a_client_whose_handshake_fails(contexts, hello):
    ours, theirs = tcp_pair()
    with theirs:
        plain, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, sock=ours)
        layer_tls(plain, asyncio.Protocol(), contexts[0], ssl_handshake_timeout=0.05)
        theirs.sendall(hello)
        await until(lambda: ours.fileno() < 0)


async def test_a_transport_has_the_private_fields_that_libraries_use():
    async with connected() as (transport, protocol, theirs):
        assert transport._protocol is protocol and transport._loop is asyncio.get_running_loop()
        assert transport._sock_fd == transport._sock.fileno()
        assert (transport._low_water, transport._high_water) == transport.get_write_buffer_limits()
        assert not (transport._paused or transport._closing or transport._protocol_paused)
        transport._extra["peername"] = ("behind a proxy", 1)
        assert transport.get_extra_info("peername") == ("behind a proxy", 1)
        transport._protocol = successor = Recorder()
        theirs.sendall(b"for the next")
        await until(lambda: successor.received == b"for the next")
        transport.set_protocol(protocol)
        transport.pause_reading()
        transport._fatal_error(error := ConnectionResetError())
        assert transport._paused and transport._closing
        assert await protocol.lost is error
        await asyncio.sleep(0)
        assert transport._sock is None and transport.get_protocol() is None


async def test_another_thread_can_ask_about_tls(contexts):
    async with await asyncio.start_server(
        lambda _, writer: writer.close(), "127.0.0.1", ssl=contexts[0]
    ) as server:
        address = server.sockets[0].getsockname()
        _, writer = await asyncio.open_connection(
            *address, ssl=contexts[1], server_hostname="localhost"
        )
        certificate = await asyncio.to_thread(writer.get_extra_info, "peercert")
        assert certificate["subjectAltName"] == (("DNS", "localhost"),)
        assert certificate is writer.get_extra_info("peercert")  # Noted once, by the loop.
        assert isinstance(writer.get_extra_info("ssl_object"), ssl.SSLObject)
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize("wrap", [Wrapper, WrappingListener])
async def test_sockets_may_be_wrappers(wrap):
    async def shout(reader, writer):
        writer.write((await reader.readline()).upper())
        writer.close()

    listener = wrap(socket.create_server(("127.0.0.1", 0)))
    async with await asyncio.start_server(shout, sock=listener), asyncio.timeout(BACKSTOP):
        sock = Wrapper(socket.create_connection(listener.getsockname()))
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write(b"hello\n")
        assert await reader.read() == b"HELLO\n"
        writer.close()
        await writer.wait_closed()


@pytest.mark.parametrize("asked_by", ["factory", "connection_made"])
async def test_cancelling_every_task_closes_a_connection_whose_task_never_began(asked_by):
    aio, before = asyncio.get_running_loop(), asyncio.all_tasks()

    def cancel_the_rest():
        for task in asyncio.all_tasks() - before:
            task.cancel()

    class Session(Recorder):
        def __init__(self):
            super().__init__()
            sessions.append(self)
            if asked_by == "factory":
                aio.call_soon(cancel_the_rest)

        def connection_made(self, transport):
            if asked_by == "connection_made":
                aio.call_soon(cancel_the_rest)
            self.transport, self.task = transport, aio.create_task(asyncio.sleep(60))

    sessions = []
    async with await aio.create_server(Session, "127.0.0.1") as server:
        with socket.create_connection(server.sockets[0].getsockname()):
            try:
                await until(lambda: sessions and sessions[0].lost.done())
            finally:
                sessions[0].task.cancel()
                sessions[0].transport.abort()


async def test_datagrams_arrive_on_every_python():
    class Taker(asyncio.DatagramProtocol):
        def datagram_received(self, data, address):
            taken.append(data)

    taken, aio = [], asyncio.get_running_loop()
    sock = socket.socket(type=socket.SOCK_DGRAM)
    sock.bind(("127.0.0.1", 0))
    transport, _ = await aio.create_datagram_endpoint(Taker, sock=Wrapper(sock))
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        for data in (b"a", b"b", b"c"):
            peer.sendto(data, sock.getsockname())
        try:
            await until(lambda: taken == [b"a", b"b", b"c"])
        finally:
            transport.close()
