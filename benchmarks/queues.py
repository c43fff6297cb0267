"""Items from one loop to another, through our memory object stream or a peer's queue.

Run as `queues.py LIBRARY SIZE [slow]`, it answers as common.answer().
"""

import asyncio
import importlib
import sys
import time

import anyio
import psutil
from common import answer, loop_factory

import loopgroup


def open_queue(library, size):
    if library == "loopgroup":
        send, receive = loopgroup.create_memory_object_stream(size)
        return send.send, receive.receive
    queue = importlib.import_module(library).Queue(size)
    return queue.async_put, queue.async_get


async def produce(put, seconds):
    count, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for number in range(count, count + 100):
            await put(number)
        count += 100
    await put(None)
    return count


async def consume(get):
    count = 0
    while (number := await get()) is not None:
        assert number == count
        count += 1
    return count


async def flood(put):
    while True:
        await put(bytes(bytearray(65536)))


async def lag(get, seconds):
    """Return how much the process grew while this took an item each millisecond."""
    await anyio.sleep(0.1)
    before = psutil.Process().memory_info().rss
    with anyio.move_on_after(seconds):
        while True:
            await get()
            await anyio.sleep(0.001)
    return (psutil.Process().memory_info().rss - before) / 2**20


def on_multiloop(size):
    """Its channel, between two uvloop threads of its own pool."""
    import multiloop

    channel = multiloop.Channel(size)
    pool = multiloop.EventLoopThreadPool(num_threads=2, loop_factory=loop_factory("uvloop"))

    async def rate(seconds):
        began = time.perf_counter()
        sent = pool.submit(produce, channel.send, seconds, pin_to=0)
        assert await pool.submit(consume, channel.recv, pin_to=1) == await sent
        return {"rate": sent.result() / (time.perf_counter() - began)}

    with asyncio.Runner() as runner:
        runner.run(pool.start())
        answer(lambda seconds: runner.run(rate(seconds)))
        runner.run(pool.close())


def main(library, size, load="fast"):
    if library == "multiloop":
        return on_multiloop(int(size))
    put, get = open_queue(library, int(size))
    with loopgroup.EventLoopGroup(2) as group:
        sender, receiver = group.loops

        def rate(seconds):
            began = time.perf_counter()
            sent = sender.submit(produce, put, seconds)
            assert receiver.submit(consume, get).result() == sent.result()
            return {"rate": sent.result() / (time.perf_counter() - began)}

        def growth(seconds):
            flooding = sender.submit(flood, put)
            mib = receiver.submit(lag, get, seconds).result()
            flooding.request_cancel()
            return {"mib": mib}

        answer(rate if load == "fast" else growth)


if __name__ == "__main__":
    main(*sys.argv[1:])
