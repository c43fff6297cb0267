"""The task that closes new connections if every task is cancelled. Not compiled: it is listed."""

from __future__ import annotations

import asyncio

from .transport import SocketTransport


def guard(transports: list[SocketTransport], done: asyncio.Future[None] | None) -> None:
    """Close them if this task is cancelled in its first turn, or before `done`."""
    coroutine = _close_if_cancelled(transports, done)
    coroutine.send(None)  # Into the `try`, which a task that is cancelled unbegun would skip.
    asyncio.Task(coroutine, loop=transports[0].loop, name="accept")


async def _close_if_cancelled(
    transports: list[SocketTransport], done: asyncio.Future[None] | None
) -> None:
    try:
        await asyncio.sleep(0)
        if done is not None:
            await asyncio.wait([done])
            done.exception()  # As on the stock loop, a failed handshake is not reported.
    except asyncio.CancelledError:
        if done is not None and not done.cancel():
            done.exception()
        for transport in transports:
            transport.close()
        raise
