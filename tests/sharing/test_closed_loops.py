"""A task whose loop is closed while it waits takes nothing from those that live on."""

import asyncio
import contextlib
import gc
import io
import threading

import anyio
import pytest
from support import BACKSTOP, block_until, tcp_pair

import loopgroup
from loopgroup._bridge.parking_lot import ParkingLot

MOMENTS = pytest.mark.parametrize("handed_over", ["before the close", "after the close"])


@pytest.fixture(params=[asyncio.SelectorEventLoop, loopgroup.new_event_loop])
def doomed(request, logs):
    """`with doomed(fn)` has `fn()` wait on a loop, which closes at the end of the block."""
    kept = []  # So that the collector does not do the work.

    @contextlib.contextmanager
    def wait(fn):
        with contextlib.closing(request.param()) as loop:
            kept.append(loop.create_task(fn()))
            for _ in range(3):
                loop.run_until_complete(asyncio.sleep(0))
            yield

    yield wait
    kept.clear()
    gc.collect()
    logs.take("Task was destroyed but it is pending")


@MOMENTS
@pytest.mark.parametrize("size", [0, 10])
def test_the_live_receiver_gets_every_item_and_the_end(loop, doomed, handed_over, size):
    send, receive = loopgroup.create_memory_object_stream(size)

    async def consume():
        return [item async for item in receive]

    with send, receive:
        with doomed(receive.receive):
            consumer = loop.submit(consume)
            block_until(lambda: send.statistics().tasks_waiting_receive == 2)
            if handed_over == "before the close":
                send.send_nowait(0)
        for item in range(handed_over == "before the close", 3):
            asyncio.run(send.send(item))
        send.close()
        assert consumer.result(BACKSTOP) == [0, 1, 2]
        assert send.statistics().tasks_waiting_receive == 0


def test_a_dead_senders_item_was_never_sent(loop, doomed):
    send, receive = loopgroup.create_memory_object_stream()
    with send, receive:
        with doomed(lambda: send.send("dead")):
            sent = loop.submit(send.send, "live")
            block_until(lambda: send.statistics().tasks_waiting_send == 2)
        assert asyncio.run(receive.receive()) == "live"
        sent.result(BACKSTOP)


def test_a_dead_subscriber_harms_no_publisher(loop, doomed):
    with loopgroup.Broadcast() as news, news.subscribe() as dead, news.subscribe() as live:
        with doomed(dead.receive):
            got = loop.submit(live.receive)
        news.publish("item")
        assert got.result(BACKSTOP) == dead.receive_nowait() == "item"


@MOMENTS
def test_a_parking_lot_passes_the_wake_up_on(loop, doomed, handed_over):
    lot = ParkingLot()

    async def park():
        await lot.wait(lot.enter())

    with doomed(park):
        follower = loop.submit(park)
        block_until(lambda: len(lot) == 2)
        if handed_over == "before the close":
            lot.unpark()
    if handed_over == "after the close":
        lot.unpark(1, threading.get_ident())
    follower.result(BACKSTOP)


def test_a_message_streams_live_receiver_is_woken(loop, doomed):
    ours, theirs = tcp_pair()
    with theirs:
        stream = loop.submit(loop.register, ours).result(BACKSTOP).messages()
        with doomed(stream.receive):
            got = loop.submit(stream.receive)
            loop.submit(anyio.sleep, 0.001).result(BACKSTOP)
        theirs.sendall(b"x")
        assert got.result(BACKSTOP) == b"x"


def test_a_dead_borrower_keeps_no_place_in_a_pool(group, doomed):
    async def connect():
        return io.BytesIO()

    async def borrow():
        async with pool.acquire() as connection:
            return connection

    async def main():
        nonlocal pool
        async with group.open_pool(connect, size=1) as pool:
            async with pool.acquire() as first:
                lent.set()
                await resumed.wait()
            with anyio.fail_after(BACKSTOP):
                assert await borrow() is first

    pool, lent, resumed = None, asyncio.Event(), asyncio.Event()
    with contextlib.closing(asyncio.new_event_loop()) as opener:
        task = opener.create_task(main())
        opener.run_until_complete(lent.wait())
        with doomed(borrow):
            pass
        resumed.set()
        opener.run_until_complete(task)
