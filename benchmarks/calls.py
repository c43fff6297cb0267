"""Calls that use no socket. Each subcommand answers as common.answer()."""

import asyncio
import random
import re
import sys
import threading
import time
from functools import partial
from pathlib import Path

import anyio
from anyio.from_thread import start_blocking_portal
from common import answer, loop_factory

import loopgroup

BATCH = 1000


def same(number):
    return number


async def call_rate(call, callers, seconds):
    counts = [0] * callers

    async def caller(index):
        while time.perf_counter() < deadline:
            assert await call(counts[index]) == counts[index]
            counts[index] += 1

    await call(0)
    began = time.perf_counter()
    deadline = began + seconds
    async with anyio.create_task_group() as tasks:
        for index in range(callers):
            tasks.start_soon(caller, index)
    return {"rate": sum(counts) / (time.perf_counter() - began)}


def bridge(target, host, callers):
    with loopgroup.EventLoopGroup(1) if target == "group" else start_blocking_portal() as remote:
        call = partial(remote.run if target == "group" else remote.call_async, same)
        answer(partial(anyio.run, call_rate, call, int(callers), backend=host))


async def same_later(number):
    return number


def pool(library, callers):
    """An async function on one other thread's loop. The caller is on uvloop, as multiloop is."""
    with asyncio.Runner(loop_factory=loop_factory("uvloop")) as runner:
        if library == "loopgroup":
            remote = loopgroup.EventLoopGroup(1)
            call = partial(remote.run, same_later)
        else:
            import multiloop

            remote = multiloop.EventLoopThreadPool(
                num_threads=1, loop_factory=loop_factory("uvloop")
            )
            call = partial(remote.submit, same_later)
        runner.run(remote.__aenter__())
        answer(lambda seconds: runner.run(call_rate(call, int(callers), seconds)))
        runner.run(remote.__aexit__(None, None, None))


async def call_soon(loop, hit):
    for _ in range(BATCH):
        loop.call_soon(hit, None)
    await asyncio.sleep(0)


async def call_soon_threadsafe(loop, hit):
    def post():
        for _ in range(20 * BATCH):
            loop.call_soon_threadsafe(hit, None)
        loop.call_soon_threadsafe(done.set_result, None)

    done, thread = loop.create_future(), threading.Thread(target=post)
    thread.start()
    await done
    thread.join()


async def call_later(loop, hit):
    for _ in range(BATCH):
        hit(loop.call_later(60, same, None).cancel())
    await asyncio.sleep(0)


async def task_switch(loop, hit):
    for _ in range(BATCH):
        hit(await asyncio.sleep(0))


def primitive(name, library):
    async def rate_of(batch, seconds):
        loop, began, count = asyncio.get_running_loop(), time.perf_counter(), 0
        while time.perf_counter() - began < seconds:
            hits = []
            await batch(loop, hits.append)
            assert hits and len(hits) % BATCH == 0
            count += len(hits)
        return count / (time.perf_counter() - began)

    batches = {f.__name__: f for f in (call_soon, call_soon_threadsafe, call_later, task_switch)}
    with asyncio.Runner(loop_factory=loop_factory(library)) as runner:
        answer(lambda seconds: {"rate": runner.run(rate_of(batches[name], seconds))})


def timers(pending):
    """Microseconds to add a timer and have it fire, beside so many that are pending."""

    async def main():
        loop, delays = asyncio.get_running_loop(), random.Random(0)
        for _ in range(int(pending)):
            loop.call_later(delays.uniform(600, 1200), same, None)
        fired, began = [], time.perf_counter()
        for _ in range(100):
            for _ in range(BATCH):
                loop.call_later(0, fired.append, None)
            await asyncio.sleep(1e-6)
        assert len(fired) == 100 * BATCH
        return {"us": (time.perf_counter() - began) / len(fired) * 1e6}

    answer(lambda _: asyncio.run(main(), loop_factory=loopgroup.new_event_loop))


def fan_out(items):
    """The peak memory of a process that puts so many items through as_completed."""

    async def main():
        total, count = 0, int(items)
        async with (
            loopgroup.EventLoopGroup(2) as group,
            group.as_completed(same, range(count), limit=200) as results,
        ):
            async for number in results:
                total += number
        assert total == count * (count - 1) // 2
        # Not getrusage(), whose peak starts at the parent's.
        peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return {"mib": int(peak[1]) / 1024}

    answer(lambda _: anyio.run(main))


if __name__ == "__main__":
    commands = {each.__name__: each for each in (bridge, pool, primitive, timers, fan_out)}
    commands[sys.argv[1]](*sys.argv[2:])
