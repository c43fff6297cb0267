import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context

import anyio
import pytest
from anyio.abc import SocketAttribute, SocketStream
from channel_support import (
    BIG,
    adding,
    cancel_after,
    collect,
    in_thread,
    read_to_eof,
    reset,
    settle,
)
from support import BACKSTOP, echo, serving, until

import loopgroup
from loopgroup.codecs import LineDecoder, TextCodec

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("library", ["asyncio", "trio"])
@pytest.mark.parametrize("place", ["host", "own loop", "another loop"])
async def test_a_stream_works_from_anywhere(make_group, library, place):
    async def talk(stream):
        async def send():
            for start in range(0, len(BIG), 100_000):
                await stream.send(BIG[start : start + 100_000])
            await stream.send_eof()

        async with stream, anyio.create_task_group() as tasks:
            tasks.start_soon(send)
            return await collect(stream)

    async with make_group(library=library) as group, serving(group.serve_tcp, echo) as server:
        stream = await group.connect_tcp("127.0.0.1", server.port, loop=group.loops[0])
        assert isinstance(stream, SocketStream)
        if place == "host":
            assert await talk(stream) == BIG
        else:
            assert await group.loops[place == "another loop"].run(talk, stream) == BIG


async def test_eof_leaves_the_output_open_and_the_loop_idle(loop, ours, theirs):
    theirs.sendall(b"hello")
    theirs.shutdown(socket.SHUT_WR)
    channel = await loop.register(ours)
    settle(loop)
    stream = channel.stream()
    assert await stream.receive(2) == b"he"
    assert await collect(stream) == b"llo"
    turns = loop.statistics().turns
    await anyio.sleep(0.02)  # Time for a loop that spins to show it.
    assert loop.statistics().turns - turns < 5
    await stream.send(b"reply")
    await stream.aclose()
    assert read_to_eof(theirs) == b"reply"


async def test_a_reset_breaks_both_directions(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    reset(theirs)
    with pytest.raises(anyio.BrokenResourceError) as caught:
        await stream.receive()
    assert isinstance(caught.value.__cause__, ConnectionResetError)
    with pytest.raises(anyio.BrokenResourceError):
        await stream.send(b"x")
    assert await stream.channel.close_future is None


@pytest.mark.parametrize("call", ["receive", "send"])
async def test_a_second_task_is_busy_and_closing_wakes_the_first(loop, ours, theirs, call):
    stream = (await loop.register(ours)).stream()
    await stream.send(BIG)
    attempt = stream.receive if call == "receive" else lambda: stream.send(b"x")

    async def wait():
        with pytest.raises(anyio.ClosedResourceError):
            await attempt()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(wait)
        await anyio.wait_all_tasks_blocked()
        with pytest.raises(anyio.BusyResourceError):
            await attempt()
        await anyio.aclose_forcefully(stream)


async def test_send_after_eof_is_refused_and_a_buffer_may_be_reused(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    buffer = bytearray(b"first")
    await stream.send(buffer)
    buffer[:] = b"wrong"
    await stream.send_eof()
    with pytest.raises(anyio.ClosedResourceError):
        await stream.send(b"late")
    assert read_to_eof(theirs) == b"first"


async def test_aclose_delivers_everything_to_a_late_reader(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    await stream.send(BIG)
    with in_thread(read_to_eof, theirs) as received:
        await stream.aclose()
    assert received == [BIG]
    assert ours.fileno() == -1


async def test_aclose_gives_up_at_close_timeout(make_group, pair):
    clock = loopgroup.testing.ManualClock()
    async with make_group(1, clock=clock) as group:
        stream = (await group.register(pair[0])).stream()
        await stream.send(BIG)

        async def wait_it_out():
            await until(lambda: not stream.channel.is_open)
            await clock.advance(9.9)
            assert pair[0].fileno() >= 0
            await clock.advance(0.1)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(wait_it_out)
            with pytest.raises(anyio.BrokenResourceError):
                await stream.aclose()
        assert pair[0].fileno() == -1


async def test_messages_come_from_the_pipeline(loop, ours, theirs):
    channel = await loop.register(ours, adding(LineDecoder(10), TextCodec()))
    messages = channel.messages()
    assert messages is channel.messages() and messages.channel is channel
    with pytest.raises(RuntimeError, match="not both"):
        channel.stream()
    theirs.sendall("é\n\nb\nunfinished".encode())
    theirs.shutdown(socket.SHUT_WR)
    assert [line async for line in messages] == ["é", "", "b"]
    await messages.send("ü")
    await messages.aclose()
    assert read_to_eof(theirs) == "ü".encode()


async def test_a_byte_stream_never_gives_an_empty_chunk(loop, ours, theirs):
    stream = (await loop.register(ours, adding(LineDecoder(10)))).stream()
    theirs.sendall(b"\n\na\n")
    assert await stream.receive() == b"a"


async def test_ipv6_and_socket_attributes(group):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("no IPv6 loopback")
    async with (
        serving(group.serve_tcp, echo, host="::1") as server,
        await group.connect_tcp("::1", server.port) as stream,
    ):
        await stream.send(b"six")
        assert await stream.receive() == b"six"
        assert stream.extra(SocketAttribute.remote_address) == ("::1", server.port)
        assert stream.extra(SocketAttribute.family) == socket.AF_INET6


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_a_send_on_its_own_loop_yields_and_is_cancelled_whole(make_group, pair, library):
    async def send_while_cancelled(stream, passes):
        """Return what went, given a cancellation that comes after so many passes."""
        item = bytes([passes])

        async def send():
            await stream.send(item)
            return item

        return await cancel_after(passes, send) or b""

    async def main():
        stream = (await loopgroup.current_loop().register(pair[0])).stream()
        went = [await send_while_cancelled(stream, passes) for passes in range(6)]
        assert not went[0] and went[-1]
        others = []

        async def other():
            others.append("ran")

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(other)
            await stream.send(b"a")
            await stream.send(b"b")  # Trio shuffles each pass, so it may take two.
            assert others
        await stream.aclose()
        return b"".join(went) + b"ab"

    async with make_group(1, library=library) as group:
        expected = await group.run(main)
    pair[1].settimeout(5)
    assert pair[1].recv(100, socket.MSG_WAITALL) == expected


async def test_a_stream_is_closed_to_a_thread_that_inherits_its_dead_loops_id(make_group, ours):
    async def send():
        with pytest.raises(anyio.ClosedResourceError):
            await stream.send(b"x")

    def send_under_trio():
        all_alive.wait(BACKSTOP)
        if threading.get_ident() == loops_id:
            Context().run(anyio.run, send, backend="trio")  # On 3.14t, threads inherit ours.
            return True

    async with make_group(1) as group:
        stream = (await group.register(ours)).stream()
        loops_id = await group.run(threading.get_ident)
    all_alive = threading.Barrier(16)
    with ThreadPoolExecutor(all_alive.parties) as threads:
        tries = [threads.submit(send_under_trio) for _ in range(all_alive.parties)]
    if not any(each.result() for each in tries):
        pytest.skip("the system did not reuse the thread's id")
