"""Stream transports of new_event_loop(), where batching must not show."""

import asyncio
import contextlib
import random
import socket
import ssl

import pytest
import trustme
from support import BACKSTOP, tcp_pair, until

import loopgroup

pytestmark = pytest.mark.anyio

BULK = random.Random(0).randbytes(1_000_000)


@pytest.fixture
def anyio_backend(selector):
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


@pytest.fixture(scope="module")
def contexts():
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    authority.issue_cert("localhost").configure_cert(server)
    authority.configure_trust(client)
    return server, client


class Recorder(asyncio.Protocol):
    def __init__(self):
        self.received = bytearray()
        self.calls = []
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data

    def pause_writing(self):
        self.calls.append("pause")

    def resume_writing(self):
        self.calls.append("resume")

    def connection_lost(self, error):
        self.lost.set_result(error)


def narrow_pair():
    """A connection whose kernel buffers hold far less than BULK."""
    ours, theirs = socket.socketpair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 32 * 1024)
    theirs.settimeout(BACKSTOP)
    return ours, theirs


@contextlib.asynccontextmanager
async def connected(factory=Recorder, pair=tcp_pair):
    ours, theirs = pair()
    with theirs:
        transport, protocol = await asyncio.get_running_loop().create_connection(factory, sock=ours)
        try:
            yield transport, protocol, theirs
        finally:
            transport.abort()
            await protocol.lost


def read_to_eof(sock):
    with sock.makefile("rb") as file:
        return file.read()


async def mirror(reader, writer):
    writer.write(await reader.readexactly(len(BULK)))
    writer.close()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("kind", ["tcp", "unix"])
async def test_streams_carry_bytes_both_ways(kind, secure, contexts, tmp_path):
    server_tls = {"ssl": contexts[0]} if secure else {}
    client_tls = {"ssl": contexts[1], "server_hostname": "localhost"} if secure else {}
    if kind == "tcp":
        server = await asyncio.start_server(mirror, "127.0.0.1", 0, **server_tls)
        opening = asyncio.open_connection(*server.sockets[0].getsockname(), **client_tls)
    else:
        server = await asyncio.start_unix_server(mirror, tmp_path / "s", **server_tls)
        opening = asyncio.open_unix_connection(tmp_path / "s", **client_tls)
    connections = asyncio.get_running_loop().turn.connections
    async with server:
        reader, writer = await opening
        assert connections, "the transport does not sit on a channel's connection"
        assert writer.get_extra_info("peername") == server.sockets[0].getsockname()
        assert writer.get_extra_info("socket") is writer.get_extra_info("socket")
        assert (writer.get_extra_info("cipher") is not None) == secure
        writer.write(BULK)
        assert await reader.read() == BULK
        writer.close()
        await writer.wait_closed()
        await until(lambda: not connections)


async def test_start_tls_gets_the_bytes_that_were_read_ahead(contexts):
    aio = asyncio.get_running_loop()
    async with connected() as (transport, protocol, theirs):

        def talk():
            with contexts[1].wrap_socket(theirs, server_hostname="localhost") as peer:
                peer.sendall(b"secret")
                return peer.recv(100)

        transport.pause_reading()
        talking = aio.run_in_executor(None, talk)
        await until(lambda: transport._connection._unread)  # The client's hello.
        secured = await aio.start_tls(transport, protocol, contexts[0], server_side=True)
        await until(lambda: protocol.received == b"secret")
        secured.write(b"kept")
        assert await talking == b"kept"
        secured.abort()


async def test_a_pause_holds_back_bytes_and_eof_in_order():
    async with connected() as (transport, protocol, theirs):
        transport.pause_reading()
        theirs.sendall(b"early")
        theirs.shutdown(socket.SHUT_WR)
        await until(lambda: transport._connection._input_end)
        assert not (protocol.received or transport.is_reading() or transport.is_closing())
        transport.resume_reading()
        assert await protocol.lost is None
        assert protocol.received == b"early"


async def test_a_buffered_protocol_that_pauses_gets_no_more_until_it_resumes():
    class Sipper(Recorder, asyncio.BufferedProtocol):
        data_received = None

        def get_buffer(self, hint):
            self.buffer = bytearray(3)
            return self.buffer

        def buffer_updated(self, count):
            self.received += self.buffer[:count]
            self.transport.pause_reading()

    async with connected(Sipper) as (transport, protocol, theirs):
        theirs.sendall(b"abcdefgh")
        for expected in (b"abc", b"abcdef", b"abcdefgh"):
            await until(lambda: not transport.is_reading())
            assert protocol.received == expected
            transport.resume_reading()


async def test_a_write_limit_of_zero_never_defers():
    async with connected() as (transport, protocol, theirs):
        transport.set_write_buffer_limits(0)
        transport.write(b"now")
        assert theirs.recv(10) == b"now"  # This blocks the loop, so no turn has sent it.
        assert protocol.calls == []


async def test_pause_writing_comes_before_write_returns():
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        transport.write(BULK)
        assert protocol.calls == ["pause"]
        assert 0 < transport.get_write_buffer_size() < len(BULK)
        transport.write_eof()
        assert await asyncio.to_thread(read_to_eof, theirs) == BULK
        await until(lambda: protocol.calls == ["pause", "resume"])


async def test_bytes_that_only_wait_for_the_batch_are_not_counted():
    async with connected() as (transport, _, _):
        transport.write(b"small")
        assert transport.get_write_buffer_size() == 0


async def test_write_copies_a_buffer_that_the_caller_reuses():
    async with connected() as (transport, _, theirs):
        buffer = bytearray(b"one")
        transport.write(buffer)
        buffer[:] = b"two"
        transport.writelines([memoryview(buffer), b"!"])
        with pytest.raises(TypeError):
            transport.write("text")
        transport.write_eof()
        with pytest.raises(RuntimeError, match="write_eof"):
            transport.write(b"late")
        assert read_to_eof(theirs) == b"onetwo!"


@pytest.mark.parametrize("ending", ["close", "abort", "write_eof"])
async def test_written_bytes_go_out_before_the_end(ending):
    async with connected() as (transport, _, theirs):
        transport.write(b"last")
        getattr(transport, ending)()
        assert theirs.recv(10) == b"last"
        assert await asyncio.to_thread(theirs.recv, 10) == b""


def test_written_bytes_go_out_before_the_loop_stops(selector):
    ours, theirs = tcp_pair()
    with theirs, contextlib.closing(loopgroup.new_event_loop(selector=selector)) as aio:
        transport, protocol = aio.run_until_complete(aio.create_connection(Recorder, sock=ours))
        aio.call_soon(transport.write, b"last")
        aio.stop()
        aio.run_forever()
        assert theirs.recv(10) == b"last"
        transport.close()
        aio.run_until_complete(protocol.lost)


async def test_a_paused_protocol_may_write_what_it_held_back_after_close():
    class Holder(Recorder):
        def resume_writing(self):
            super().resume_writing()
            if len(self.calls) < 5:
                self.transport.write(BULK)

    async with connected(Holder, narrow_pair) as (transport, protocol, theirs):
        transport.write(BULK)
        transport.close()
        assert transport.is_closing()
        theirs.sendall(b"unwanted")
        assert await asyncio.to_thread(read_to_eof, theirs) == BULK * 3
        assert await protocol.lost is None
        assert protocol.received == b""


async def test_a_close_that_waits_for_a_paused_protocol_ends_when_the_peer_leaves():
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        transport.write(BULK)
        transport.close()
        theirs.close()
        assert isinstance(await protocol.lost, ConnectionError)


async def test_sendfile_keeps_its_place_between_writes(tmp_path):
    (tmp_path / "file").write_bytes(BULK)
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        reading = asyncio.create_task(asyncio.to_thread(read_to_eof, theirs))
        transport.write(BULK[::-1])
        with (tmp_path / "file").open("rb") as file:
            sent = await asyncio.get_running_loop().sendfile(transport, file, 5, fallback=False)
        transport.write(b"after")
        transport.write_eof()
        assert sent == len(BULK) - 5
        assert await reading == BULK[::-1] + BULK[5:] + b"after"
        theirs.sendall(b"still heard")
        await until(lambda: protocol.received == b"still heard")


async def test_a_protocol_that_raises_is_reported_and_loses_its_connection():
    class Faulty(Recorder):
        def data_received(self, data):
            raise KeyError(data)

    reports = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reports.append(context))
    async with connected(Faulty) as (transport, protocol, theirs):
        theirs.sendall(b"x")
        error = await protocol.lost
    assert isinstance(error, KeyError)
    assert [(r["exception"], r["transport"]) for r in reports] == [(error, transport)]
