"""`loopgroup demo`: a few seconds of real work under trio, checked."""

import hashlib
import platform
import random
import threading
import time

import anyio
import trio
from anyio.abc import SocketStream

from .._backend.choice import describe_choice
from .._group.group import EventLoopGroup
from .._locks import gil_is_on
from .._services.server import Server

_LOOPS, _CLIENTS, _ROUND_TRIPS, _PAGES = 4, 16, 200, 40


async def _echo(stream: SocketStream) -> None:
    async for chunk in stream:
        await stream.send(chunk)


async def _check_echo(group: EventLoopGroup) -> tuple[bool, str]:
    intact = 0

    async def client(port: int, seed: int) -> None:
        nonlocal intact
        async with await trio.open_tcp_stream("127.0.0.1", port) as stream:
            for trip in range(_ROUND_TRIPS):
                message, reply = random.Random(seed * _ROUND_TRIPS + trip).randbytes(1024), b""
                await stream.send_all(message)
                while len(reply) < len(message) and (chunk := await stream.receive_some()):
                    reply += chunk
                intact += reply == message

    async with anyio.create_task_group() as serving:
        server: Server = await serving.start(group.serve_tcp, _echo)
        async with anyio.create_task_group() as clients:
            for seed in range(_CLIENTS):
                clients.start_soon(client, server.address[1], seed)
        await server.drain()
    total = _CLIENTS * _ROUND_TRIPS
    return intact == total, (
        f"echo on port {server.port}: {intact} of {total} replies to {_CLIENTS} clients intact"
    )


def _digest(page: bytes) -> str:
    return hashlib.sha256(page).hexdigest()


async def _check_submit(group: EventLoopGroup) -> tuple[bool, str]:
    pages = [bytes([number]) * 100_000 for number in range(_PAGES)]
    futures = [group.submit(_digest, page) for page in pages]
    right = sum(
        [await future == _digest(page) for future, page in zip(futures, pages, strict=True)]
    )
    return right == _PAGES, f"submit: {right} of {_PAGES} digests right"


async def _check_schedule(group: EventLoopGroup) -> tuple[bool, str]:
    began = time.monotonic()
    delay = await group.schedule(0.1, time.monotonic) - began
    return delay >= 0.1, f"schedule: a job due in 100 ms ran after {delay * 1000:.1f} ms"


async def _check_cancel(group: EventLoopGroup) -> tuple[bool, str]:
    rang, cleaned_up = threading.Event(), threading.Event()

    async def endless() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            cleaned_up.set()

    with trio.move_on_after(0.1):
        await group.schedule(0.5, rang.set)
    with trio.move_on_after(0.5):
        await group.run(endless)
    return cleaned_up.is_set() and not rang.is_set(), (
        f"deadlines: the cancelled timer {'rang' if rang.is_set() else 'never rang'}, and the "
        f"cancelled task {'cleaned up' if cleaned_up.is_set() else 'did not clean up'}"
    )


async def _show() -> bool:
    passed = True
    async with EventLoopGroup(_LOOPS) as group:
        print(
            f"Python {platform.python_version()}, GIL {'on' if gil_is_on() else 'off'}, "
            f"{_LOOPS} loops on the {group.loops[0].selector_name} selector, under trio\n"
            f"{describe_choice()}\n"
        )
        for check in (_check_echo, _check_submit, _check_schedule, _check_cancel):
            with trio.fail_after(60):
                is_right, summary = await check(group)
            passed &= is_right
            print(f"{'ok' if is_right else 'FAILED':6} {summary}")
    print(f"\n{'loop':12} {'turns':>7} {'wake-ups':>9} {'busy ms':>8}")
    for loop in group.statistics():
        print(f"{loop.name:12} {loop.turns:7} {loop.wakeups:9} {loop.busy_seconds * 1000:8.1f}")
    return passed


def run() -> int:
    return 0 if trio.run(_show) else 1
