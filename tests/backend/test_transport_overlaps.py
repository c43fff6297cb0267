"""A transport that is asked for two things at once, or from two threads, or closed too late."""

import asyncio
import concurrent.futures
import contextlib
import io
import os
import socket
import time

import pytest
from support import BACKSTOP, tcp_pair, until
from test_asyncio_transports import BULK, Recorder, connected, contexts, narrow_pair, read_to_eof

import loopgroup

__all__ = ["contexts"]

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend(selector):
    return "asyncio", {"loop_factory": lambda: loopgroup.new_event_loop(selector=selector)}


@pytest.fixture(params=["kernel", "memory"])
def file(request, tmp_path):
    (tmp_path / "file").write_bytes(BULK)
    with (tmp_path / "file").open("rb") if request.param == "kernel" else io.BytesIO(BULK) as file:
        yield file


async def sending(transport, file):
    task = asyncio.create_task(asyncio.get_running_loop().sendfile(transport, file))
    await asyncio.sleep(0)
    return task


async def test_a_cancelled_sendfile_leaves_the_transport_working(file):
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        transport.write(BULK)
        task = await sending(transport, file)
        task.cancel()
        await asyncio.wait([task])
        transport.write(b"after")
        transport.write_eof()
        theirs.sendall(b"heard")
        assert await asyncio.to_thread(read_to_eof, theirs) == BULK + b"after"
        await until(lambda: protocol.received == b"heard")


async def test_reading_may_resume_and_the_transport_close_during_sendfile(file):
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        task = await sending(transport, file)
        theirs.sendall(b"meanwhile")
        await asyncio.sleep(0.01)  # For the file to fill the socket.
        transport.resume_reading()
        await until(lambda: protocol.received == b"meanwhile")
        transport.close()
        assert await asyncio.to_thread(read_to_eof, theirs) == BULK
        assert await task == len(BULK)


async def test_an_abort_ends_sendfile_and_start_tls(file, contexts):
    aio = asyncio.get_running_loop()
    async with connected(pair=narrow_pair) as (transport, protocol, _):
        task = await sending(transport, file)
        securing = aio.create_task(
            aio.start_tls(transport, protocol, contexts[0], server_side=True)
        )
        await asyncio.sleep(0)
        transport.abort()
        for operation in (task, securing):
            with pytest.raises(ConnectionError):
                await operation


@pytest.mark.parametrize("high", [1 << 16, 1 << 30], ids=["paused", "unpaused"])
@pytest.mark.parametrize("first", ["start_tls", "close"])
async def test_a_start_tls_that_a_close_cuts_short_costs_no_earlier_write(contexts, first, high):
    aio = asyncio.get_running_loop()
    async with connected(pair=narrow_pair) as (transport, protocol, theirs):
        transport.set_write_buffer_limits(high)
        transport.write(BULK)
        if first == "close":
            transport.close()
        securing = aio.create_task(
            aio.start_tls(transport, protocol, contexts[0], server_side=True)
        )
        await asyncio.sleep(0)
        assert securing.done() == (first == "close")
        transport.close()
        assert await asyncio.to_thread(read_to_eof, theirs) == BULK
        with pytest.raises(ConnectionError):
            await securing


@contextlib.asynccontextmanager
async def tls_pair(contexts, layers=1, factory=Recorder):
    aio = asyncio.get_running_loop()
    ends = [await aio.create_connection(factory, sock=sock) for sock in tcp_pair()]
    try:
        for _ in range(layers):
            secured = await asyncio.gather(
                aio.start_tls(*ends[0], contexts[0], server_side=True),
                aio.start_tls(*ends[1], contexts[1], server_hostname="localhost"),
            )
            ends = [(new, protocol) for new, (_, protocol) in zip(secured, ends, strict=True)]
        yield ends
    finally:
        for transport, protocol in ends:
            transport.abort()
            await protocol.lost


@pytest.mark.parametrize("layers", [1, 2])
async def test_tls_carries_writes_and_a_file_and_delivers_them_at_a_close(contexts, file, layers):
    async with tls_pair(contexts, layers) as ((server, _), (_, client)):
        server.write(b"before")
        task = await sending(server, file)
        server.write(b"after")
        server.close()
        assert await client.lost is None
        assert client.received == b"before" + BULK + b"after" and await task == len(BULK)


async def test_a_peers_bare_eof_leaves_our_backlog_to_be_delivered(contexts):
    aio, (ours, theirs) = asyncio.get_running_loop(), narrow_pair()

    def talk():
        with contexts[1].wrap_socket(theirs, server_hostname="localhost") as peer:
            peer.recv(1)
            socket.socket.shutdown(peer, socket.SHUT_WR)
            return read_to_eof(peer)

    talking = aio.run_in_executor(None, talk)
    transport, protocol = await aio.connect_accepted_socket(Recorder, ours, ssl=contexts[0])
    transport.write(b"!" + BULK)
    assert await talking == BULK and await protocol.lost is None


async def test_a_peer_that_leaves_without_close_notify_is_sent_none(contexts):
    aio, (ours, theirs) = asyncio.get_running_loop(), narrow_pair()

    def talk():
        with contexts[1].wrap_socket(theirs, server_hostname="localhost") as peer:
            peer.recv(1)
            peer.shutdown(socket.SHUT_WR)  # It leaves TLS, and reads raw bytes from here on.
            return read_to_eof(peer)

    talking = aio.run_in_executor(None, talk)
    transport, protocol = await aio.connect_accepted_socket(Recorder, ours, ssl=contexts[0])
    transport.write(b"!")
    assert await talking == b"" and await protocol.lost is None


async def test_under_tls_too_a_buffered_protocol_gets_nothing_while_paused(contexts):
    class Sipper(Recorder, asyncio.BufferedProtocol):
        def get_buffer(self, hint):
            self.buffer = bytearray(3)
            return self.buffer

        def buffer_updated(self, count):
            self.received += self.buffer[:count]
            self.transport.pause_reading()

    async with tls_pair(contexts, factory=Sipper) as ((server, _), (client, protocol)):
        server.write(b"abcde")
        for expected in (b"abc", b"abcde"):
            await until(lambda: not client.is_reading())
            assert protocol.received == expected
            client.resume_reading()


async def test_calls_from_another_thread_are_copied_and_made_in_order(logs):
    def misuse():
        buffer = bytearray(b"one,")
        transport.pause_reading()
        transport.write(buffer)
        buffer[:] = b"two,"
        transport.writelines([buffer, b"three"])
        buffer[:] = b"oops"
        transport.resume_reading()
        transport.write_eof()
        return read_to_eof(theirs)

    async with connected() as (transport, protocol, theirs):
        assert await asyncio.to_thread(misuse) == b"one,two,three"
        await asyncio.to_thread(transport.close)
        assert await protocol.lost is None
    assert len(logs.take("Non-thread-safe call: transport.")) == 6


async def test_many_threads_may_write_at_once(logs):
    def misuse(letter):
        for _ in range(500):
            transport.write(letter * 3)

    async with connected() as (transport, _, theirs):
        await asyncio.gather(*[asyncio.to_thread(misuse, letter) for letter in (b"a", b"b")])
        transport.close()
        received = await asyncio.to_thread(read_to_eof, theirs)
    assert received.count(b"aaa") == received.count(b"bbb") == 500 and logs.take("transport.write")


async def test_a_datagram_or_pipe_transport_is_guarded_too(logs):
    aio, theirs = asyncio.get_running_loop(), socket.socket(type=socket.SOCK_DGRAM)
    theirs.bind(("127.0.0.1", 0))
    theirs.settimeout(BACKSTOP)
    reading, writing = os.pipe()
    with theirs, open(reading, "rb") as reader, open(writing, "wb") as writer:
        datagrams, _ = await aio.create_datagram_endpoint(
            asyncio.DatagramProtocol, remote_addr=theirs.getsockname()
        )
        pipe, _ = await aio.connect_write_pipe(asyncio.Protocol, writer)
        await asyncio.to_thread(lambda: (datagrams.sendto(b"dgram"), datagrams.close()))
        await asyncio.to_thread(lambda: (pipe.write(b"pipe"), pipe.close()))
        assert await asyncio.to_thread(reader.read) == b"pipe" and theirs.recv(9) == b"dgram"
    assert len(logs.take("Non-thread-safe call: transport.")) == 2


async def test_debug_mode_refuses_a_write_from_another_thread():
    async with connected() as (transport, _, theirs):
        asyncio.get_running_loop().set_debug(True)
        with pytest.raises(loopgroup.WrongThreadError):
            await asyncio.to_thread(transport.write, b"refused")
        asyncio.get_running_loop().set_debug(False)
        transport.close()
        assert await asyncio.to_thread(read_to_eof, theirs) == b""


@pytest.mark.parametrize("closes_transport", [False, True])
async def test_a_socket_closed_before_its_transport_leaves_its_number_alone(closes_transport):
    aio, (ours, peer), (fresh, fresh_peer) = (
        asyncio.get_running_loop(),
        socket.socketpair(),
        socket.socketpair(),
    )
    transport, protocol = await aio.create_connection(Recorder, sock=ours)
    with ours.dup(), fresh, fresh_peer:
        number = ours.fileno()
        ours.close()
        if closes_transport:
            transport.close()
        with socket.socket(fileno=os.dup2(fresh.fileno(), number)) as reused:
            fresh_peer.sendall(b"not the loop's")
            peer.close()
            await protocol.lost
            await asyncio.sleep(0.05)  # For a loop that reads it, or spins, to show that.
            assert reused.recv(99, socket.MSG_DONTWAIT) == b"not the loop's"


async def test_that_number_is_free_for_the_programs_next_socket():
    ours, peer = socket.socketpair()
    transport, protocol = await asyncio.get_running_loop().create_connection(Recorder, sock=ours)
    with ours.dup(), peer:
        number = ours.fileno()
        ours.close()
        transport.close()
        await protocol.lost
        await asyncio.sleep(0.001)
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.fstat(number)


def test_closing_the_loop_lets_a_close_finish(selector):
    async def answer():
        transport, protocol = await asyncio.get_running_loop().create_connection(
            Recorder, sock=ours
        )
        transport.write(reply)
        transport.close()
        await protocol.lost
        return reader.submit(lambda: theirs.sendall(b"late") or read_to_eof(theirs))

    ours, theirs = tcp_pair()
    ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1024 * 1024)
    reply = BULK[: min(600_000, ours.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) // 2)]
    with theirs, concurrent.futures.ThreadPoolExecutor(1) as reader:
        reader.submit(time.sleep, 0.1)  # For a loop that does not wait to have closed.
        with asyncio.Runner(loop_factory=lambda: loopgroup.new_event_loop(selector=selector)) as r:
            reading = r.run(answer())
        assert reading.result() == reply


@pytest.mark.skipif(not hasattr(asyncio.Server, "abort_clients"), reason="needs Python 3.13")
@pytest.mark.parametrize("debug", [False, True])
async def test_a_client_that_is_aborted_before_it_starts_is_made_and_then_lost(debug):
    aio, events = asyncio.get_running_loop(), []

    class Aborted(asyncio.Protocol):
        def __init__(self):
            aio.call_soon(server.abort_clients)

        def connection_made(self, transport):
            events.append("made")

        def connection_lost(self, error):
            events.append("lost")

    aio.slow_callback_duration = 99
    aio.set_debug(debug)
    async with await aio.create_server(Aborted, "127.0.0.1") as server:
        with socket.create_connection(server.sockets[0].getsockname(), BACKSTOP):
            await until(lambda: "lost" in events)
    assert events == ["made", "lost"]
