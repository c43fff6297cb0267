import asyncio
import socket
import threading

import anyio
import pytest
from channel_support import (
    BIG,
    cancel_after,
    dial,
    in_thread,
    is_cut_off,
    on_asyncio,
    read_to_eof,
    settle,
)
from support import BACKSTOP, echo, parked, serving, tcp_pair, until

pytestmark = pytest.mark.anyio

STEPS = [*range(8), 12, 20, 40, 80]


def ways():
    """Each number of steps, under a scope and, on asyncio, by Task.cancel()."""
    return [(steps, by_task) for steps in STEPS for by_task in {False, on_asyncio()}]


async def test_a_queued_register_leaves_the_socket_with_the_caller(loop, ours, theirs):
    with parked(loop):
        assert await cancel_after(5, lambda: loop.register(ours)) is None
        if on_asyncio():
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.001):
                    await loop.register(ours)
    theirs.sendall(b"mine")
    assert ours.recv(4) == b"mine"
    assert (await loop.register(ours)).is_open


async def test_a_started_register_returns_under_a_scope(loop, ours):
    entered, released = threading.Event(), threading.Event()

    async def cancel():
        await until(entered.is_set)
        scope.cancel()
        await anyio.wait_all_tasks_blocked()
        released.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(cancel)
        with anyio.CancelScope() as scope:
            channel = await loop.register(ours, lambda _: (entered.set(), released.wait(BACKSTOP)))
    assert channel.is_open and not scope.cancelled_caught


def test_task_cancel_closes_a_channel_already_made(loop, ours):
    async def main():
        entered, released = threading.Event(), threading.Event()
        task = asyncio.create_task(
            loop.register(ours, lambda _: (entered.set(), released.wait(BACKSTOP)))
        )
        await until(entered.is_set)
        task.cancel()
        released.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert ours.fileno() == -1

    asyncio.run(main())


async def test_register_cancelled_at_each_step_has_one_owner(loop):
    for steps, by_task in ways():
        ours, theirs = tcp_pair()
        with ours, theirs:
            channel = await cancel_after(steps, lambda s=ours: loop.register(s), by_task=by_task)
            if channel is None and (not by_task or ours.fileno() >= 0):
                channel = await loop.register(ours)  # Which refuses a socket that has one.
            if channel is not None:
                theirs.sendall(b"x")
                assert await channel.stream().receive() == b"x"
                await channel.close()
            assert is_cut_off(theirs)
    await until(lambda: loop.statistics().channels == 0)


async def test_connect_cancelled_at_each_step_leaves_nothing(group):
    async with serving(group.serve_tcp, echo) as server:
        for steps, by_task in ways():
            stream = await cancel_after(
                steps, lambda: group.connect_tcp("127.0.0.1", server.port), by_task=by_task
            )
            if stream is not None:
                await stream.aclose()
        await until(lambda: not any(stats.channels for stats in group.statistics()))


async def test_a_cancelled_send_sent_nothing(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    committed = []

    async def send(item):
        await stream.send(item)
        committed.append(item)

    async def sweep():
        for steps, by_task in ways()[:16]:
            await cancel_after(steps, lambda n=steps: send(b"%d," % n), by_task=by_task)

    await sweep()
    assert 0 < len(committed) < len(ways()[:16])
    await send(BIG)
    await sweep()
    if on_asyncio():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await send(b"never")
    assert committed[-1] is BIG
    with in_thread(read_to_eof, theirs) as received:
        await stream.aclose()
    assert received == [b"".join(committed)]


async def test_a_cancelled_receive_took_nothing(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    sent, received = b"", b""
    for number, (steps, by_task) in enumerate(ways()):
        theirs.sendall(bytes([number]))
        sent += bytes([number])
        received += await cancel_after(steps, stream.receive, by_task=by_task) or b""
    theirs.shutdown(socket.SHUT_WR)
    async for chunk in stream:
        received += chunk
    assert received == sent


async def test_numbered_items_survive_tiny_deadlines(group, pair):
    sender = (await group.loops[0].register(pair[0])).stream()
    receiver = (await group.loops[0].register(pair[1])).stream()
    items = [b"%04d" % number for number in range(10_000)]

    async def send():
        for item in items:
            await sender.send(item)

    sending = group.loops[1].submit(send)
    received = bytearray()
    attempt = 0
    while len(received) < 4 * len(items):
        attempt += 1
        with anyio.move_on_after(attempt % 3 * 0.0001):
            received += await receiver.receive(64)
    await sending
    assert received == b"".join(items)
    await sender.aclose()
    await receiver.aclose()


async def test_aclose_cancelled_at_each_step_still_closes(loop):
    for steps, by_task in ways():
        ours, theirs = tcp_pair()
        with ours, theirs:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            stream = (await loop.register(ours)).stream()
            await stream.send(BIG)
            await cancel_after(steps + by_task, stream.aclose, by_task=by_task)
            await until(lambda s=ours: s.fileno() == -1)
            assert theirs.recv(1) == BIG[:1]


async def test_cancelling_a_wait_for_close_or_drain_ends_only_the_wait(loop, ours, theirs):
    channel = await loop.register(ours)
    channel.write(BIG)

    async def closed():
        await channel.close_future

    for call in (closed, channel.drain, channel.wait_draining, channel.detach):
        for by_task in {False, on_asyncio()}:
            await cancel_after(5, call, by_task=by_task)
    settle(loop)
    assert channel.is_open and not channel.close_future.cancel()
    with in_thread(read_to_eof, theirs) as received:
        await channel.close()
    assert received == [BIG]


async def test_serve_cancelled_at_each_step_frees_its_port(group):
    for steps, by_task in ways():
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        await cancel_after(steps, lambda p=port: group.serve_tcp(echo, p), by_task=by_task)
        socket.create_server(("127.0.0.1", port)).close()


async def test_cancelling_serve_waits_for_its_handlers(group):
    steps = []

    async def handler(stream):
        try:
            steps.append("started")
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await stream.send(b"bye")
            steps.append("cleaned up")

    async with serving(group.serve_tcp, handler) as server:
        sock = dial(server)
        await until(lambda: steps)
    assert steps == ["started", "cleaned up"]
    with sock:
        assert read_to_eof(sock) == b"bye"
