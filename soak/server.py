"""A bounded soak on loopback: many connections, and everything that can disturb them.

It fails on a wrong or missing byte, an error in the log, memory that keeps growing, or a
thread or descriptor left over.
"""

import argparse
import asyncio
import collections
import contextlib
import logging
import random
import resource
import statistics
import sys
import threading
from pathlib import Path

import anyio
import psutil

import loopgroup

done = collections.Counter()  # The host's thread only.


async def impatient_echo(stream):
    """Its calls are cancelled now and then, which must lose nothing."""
    chance = random.Random(stream.channel.remote_address[1])
    while True:
        chunk = None
        while chunk is None:
            with anyio.move_on_after(chance.choice([0, 0.001, 5, 5])):
                chunk = await stream.receive(chance.choice([100, 65536]))
        while chunk:
            with anyio.move_on_after(chance.choice([0, 5])):
                await stream.send(chunk)
                chunk = None


class Echo(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)

    def channel_writability_changed(self, ctx):
        ctx.channel.auto_read = ctx.channel.is_writable


class EchoProtocol(asyncio.Protocol):
    def connection_made(self, transport):
        self.data_received = transport.write
        self.pause_writing = transport.pause_reading
        self.resume_writing = transport.resume_reading


async def disturb(group, channels):
    chance = random.Random(0)
    while True:
        await chance.choice(group.loops).rebuild_selector()
        done["rebuilds"] += 1
        members = list(channels)
        for channel in chance.sample(members, min(len(members), 50)):
            with contextlib.suppress(anyio.ClosedResourceError):
                await channel.move_to(chance.choice(group.loops))
                done["moves"] += 1
            with anyio.move_on_after(chance.random() / 1000) as scope:
                await group.run(anyio.sleep, chance.random() / 1000)
                await group.schedule(chance.random() / 1000, int)
            done["cancellations"] += scope.cancelled_caught
        del members
        await anyio.sleep(0.3)


async def sample_memory(samples):
    while True:
        samples.append(psutil.Process().memory_info().rss / 2**20)
        await anyio.sleep(1)


async def soak(options, memory):
    channels = loopgroup.ChannelGroup()

    def pipeline(channel):
        channels.add(channel)
        channel.pipeline.add_last(loopgroup.handlers.IdleStateHandler(both=1), Echo())

    async with (
        loopgroup.EventLoopGroup(3, max_sleep=None) as group,
        anyio.create_task_group() as tasks,
    ):
        servers = [
            await tasks.start(
                lambda task_status, how=how: group.serve_tcp(**how, task_status=task_status)
            )
            for how in (
                {"handler": impatient_echo, "initializer": channels.add},
                {"initializer": pipeline},
                {"protocol_factory": EchoProtocol},
            )
        ]
        tasks.start_soon(disturb, group, channels)
        tasks.start_soon(sample_memory, memory)
        arguments = [options.connections, options.seconds, *(server.port for server in servers)]
        command = [sys.executable, Path(__file__).with_name("clients.py"), *map(str, arguments)]
        await anyio.run_process(command, stdout=None, stderr=None)
        with anyio.fail_after(30):  # Every client has left, so each connection must end unasked.
            for server in servers:
                await server.drain()
        tasks.cancel_scope.cancel()


class Complaints(logging.StreamHandler):
    count = 0

    def emit(self, record):
        self.count += 1
        super().emit(record)


def resources():
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("Trio")]
    return len(threads), psutil.Process().num_fds()


def main():
    parser = argparse.ArgumentParser(prog="nox -s soak --", description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--connections", type=int, default=10_000)
    options = parser.parse_args()
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if 0 < limit < options.connections * 1.2:
        parser.error(f"only {limit} descriptors are allowed: raise ulimit -n, or use fewer")
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    complaints = Complaints()
    logging.basicConfig(handlers=[complaints])

    before, memory = resources(), []
    anyio.run(soak, options, memory, backend="trio")
    third = len(memory) // 3
    middle, late = statistics.median(memory[third:-third]), statistics.median(memory[-third:])
    print(f"server: {dict(done)}; {middle:.0f} MiB in the middle third, {late:.0f} MiB in the last")
    print(f"threads and descriptors: {before} before, {resources()} after")
    problems = {
        "memory kept growing": late > middle * 1.1 + 8,
        "a thread or descriptor leaked": resources() != before,
        "warnings were logged": complaints.count,
        "nothing was disturbed": len(+done) < 3,
    }
    sys.exit("; ".join(problem for problem, found in problems.items() if found) or 0)


main()
