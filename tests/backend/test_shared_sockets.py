"""A transport's close must leave a socket alone if someone else still holds it."""

import asyncio
import contextlib
import os
import socket
import struct
import warnings

import pytest
from support import BACKSTOP, tcp_pair, until
from test_asyncio_transports import BULK, Recorder, anyio_backend, connected, contexts, read_to_eof

__all__ = ["anyio_backend", "contexts"]

pytestmark = pytest.mark.anyio

RESET = (socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@contextlib.asynccontextmanager
async def opened(origin):
    """A transport on a socket that the loop accepted, connected, or was given."""
    aio, protocol = asyncio.get_running_loop(), Recorder()
    if origin == "accepted":
        server = await aio.create_server(lambda: protocol, "127.0.0.1")
        theirs = socket.create_connection(server.sockets[0].getsockname())
        await until(lambda: hasattr(protocol, "transport"))
        server.close()
    elif origin == "connected":
        with socket.create_server(("127.0.0.1", 0)) as listener:
            await aio.create_connection(lambda: protocol, *listener.getsockname())
            theirs = listener.accept()[0]
    else:
        ours, theirs = tcp_pair()
        await aio.create_connection(lambda: protocol, sock=ours)
    with theirs:
        theirs.settimeout(BACKSTOP)
        try:
            yield protocol.transport, protocol, theirs
        finally:
            protocol.transport.abort()
            await protocol.lost


async def a_few_turns():
    for _ in range(5):
        await asyncio.sleep(0)


def read_exactly(sock, count):
    data = b""
    while len(data) < count and (chunk := sock.recv(count - len(data))):
        data += chunk
    return data


def assert_still_works(copy, theirs, waiting):
    copy.settimeout(BACKSTOP)
    copy.sendall(b"from the copy")
    assert read_exactly(theirs, 13) == b"from the copy"
    theirs.sendall(b"!")
    theirs.shutdown(socket.SHUT_WR)
    assert read_to_eof(copy) == waiting + b"!"


def passed_on(sock):
    sender, receiver = socket.socketpair()
    with sender, receiver:
        socket.send_fds(sender, [b"."], [sock.fileno()])
        return socket.socket(fileno=socket.recv_fds(receiver, 1, 1)[1][0])


COPIES = {
    "dup": lambda transport: transport.get_extra_info("socket").dup(),
    "passed": lambda transport: passed_on(transport.get_extra_info("socket")),
    "_sock": lambda transport: transport._sock.dup(),
    "socket._sock": lambda transport: transport.get_extra_info("socket")._sock.dup(),
}


@pytest.mark.parametrize("ending", ["close", "abort"])
@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("origin", ["accepted", "connected", "given"])
async def test_a_copy_gets_what_came_after_the_pause_and_goes_on(origin, way, ending):
    async with opened(origin) as (transport, protocol, theirs):
        transport.write(b"switch")
        await a_few_turns()
        transport.pause_reading()
        theirs.sendall(b"hello")
        await a_few_turns()
        with COPIES[way](transport) as copy:
            getattr(transport, ending)()
            await protocol.lost
            assert read_exactly(theirs, 6) == b"switch"
            assert_still_works(copy, theirs, b"hello")


@pytest.mark.parametrize("size", [10, len(BULK) * 4], ids=["sent", "backed up"])
@pytest.mark.parametrize("pair", [tcp_pair, socket.socketpair])
async def test_a_copy_made_before_the_transport_goes_on_too(pair, size):
    copy, theirs = pair()
    with copy:
        copy.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 256 * 1024)
        async with connected(pair=lambda: (copy.dup(), theirs)) as (transport, protocol, _):
            transport.write(bytes(size))
            transport.close()
            theirs.sendall(b"hello")
            await a_few_turns()
            assert await asyncio.to_thread(read_exactly, theirs, size) == bytes(size)
            await protocol.lost
            await until(lambda: not asyncio.get_running_loop().turn.poller.lingering)
            assert_still_works(copy, theirs, b"hello")


async def test_a_forked_child_goes_on():
    async with opened("accepted") as (transport, protocol, theirs):
        (number,) = [each.fd for each in asyncio.get_running_loop().turn.connections]
        wait, go = os.pipe()
        with warnings.catch_warnings(action="ignore"):  # Of other tests' threads.
            child = os.fork()
        if not child:
            try:
                os.close(go)
                os.read(wait, 1)
                os.write(number, os.read(number, 5).upper())
            finally:
                os._exit(0)
        try:
            transport.write(b"parent,")
            transport.close()
            theirs.sendall(b"child")
            await protocol.lost
        finally:
            os.close(go)
            os.close(wait)
            os.waitpid(child, 0)
        assert await asyncio.to_thread(read_to_eof, theirs) == b"parent,CHILD"


async def test_an_abort_that_drops_bytes_does_not_arm_a_reset_on_the_copy():
    async with opened("accepted") as (transport, protocol, _):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        transport.write(BULK)
        with transport.get_extra_info("socket").dup() as copy:
            transport.abort()
            await protocol.lost
            assert copy.getsockopt(*RESET[:2], 8) != RESET[2]


@pytest.mark.parametrize("is_exposed", [False, True])
@pytest.mark.parametrize("origin", ["accepted", "connected", "given"])
async def test_a_late_byte_never_costs_the_peer_the_tail(origin, is_exposed):
    async with opened(origin) as (transport, protocol, theirs):
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024 * 1024)
        reply = BULK[: min(600_000, sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2)]
        assert repr(sock) and sock.getpeername() and sock.family == socket.AF_INET
        if is_exposed:
            sock.fileno()
        transport.write(reply)
        transport.close()
        await protocol.lost
        theirs.sendall(b"late")
        assert await asyncio.to_thread(read_exactly, theirs, len(reply)) == reply
        if not is_exposed:  # Or else the late bytes are left unread, which makes the end a reset.
            assert await asyncio.to_thread(theirs.recv, 1) == b""


async def test_tls_can_begin_on_a_copy_as_in_aiomysql(contexts):
    def serve():
        assert read_exactly(theirs, 6) == b"switch"
        with contexts[0].wrap_socket(theirs, server_side=True) as peer:
            peer.sendall(peer.recv(9).upper())

    async with opened("connected") as (transport, _, theirs):
        serving = asyncio.create_task(asyncio.to_thread(serve))
        transport.write(b"switch")
        transport.pause_reading()
        copy = transport.get_extra_info("socket").dup()
        transport.close()
        reader, writer = await asyncio.open_connection(
            sock=copy, ssl=contexts[1], server_hostname="localhost"
        )
        writer.write(b"secret")
        assert await reader.readexactly(6) == b"SECRET"
        writer.close()
        await serving


@pytest.mark.parametrize("origin", ["accepted", "connected", "given"])
async def test_a_linger_time_of_zero_resets_the_peer(origin):
    async with opened(origin) as (transport, protocol, theirs):
        transport.write(b"half of a reply")
        transport.get_extra_info("socket").setsockopt(*RESET)
        transport.close()
        await protocol.lost
        with pytest.raises(ConnectionResetError):
            read_to_eof(theirs)


async def test_so_it_does_on_a_channel(loop):
    ours, theirs = tcp_pair()
    with theirs:
        ours.setsockopt(*RESET)
        stream = (await loop.register(ours)).stream()
        await stream.send(b"half of a reply")
        await stream.aclose()
        with pytest.raises(ConnectionResetError):
            read_to_eof(theirs)


@pytest.mark.parametrize("way", ["shutdown", "dup"])
async def test_what_was_written_goes_before_the_socket_is_used_directly(way):
    async with opened("accepted") as (transport, _, theirs):
        transport.write(b"first")
        sock = transport.get_extra_info("socket")
        if way == "dup":
            with sock.dup() as copy:
                copy.shutdown(socket.SHUT_WR)
        else:
            sock.shutdown(socket.SHUT_WR)
        assert await asyncio.to_thread(read_to_eof, theirs) == b"first"
