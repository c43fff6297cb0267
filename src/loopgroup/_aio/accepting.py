"""Accepting a plain asyncio server's connections. Loop thread only."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any

from .._selectors.contract import Addresses
from .._socket.connection import Connection
from .._socket.sockets import accept
from .transport import SocketTransport

Factory = Callable[[], asyncio.BaseProtocol]


def accept_batch(
    loop: Any,
    factory: Factory,
    listener: socket.socket,
    server: Any,
    most: int,
    context: Context | None,
) -> bool:
    """Serve those that wait. False after an error, for the stock code to meet again and report."""
    served: list[SocketTransport] = []
    try:
        for _ in range(most):
            if server is not None and not server.is_serving():  # A protocol has closed it.
                break
            try:
                sock, addresses = accept(listener, loop.turn.poller.selector)
            except BlockingIOError:
                break
            except OSError:
                return False
            own = copy_context() if context is None else context.copy()
            try:
                served.append(own.run(_open, loop, factory, sock, addresses, server))
                served[-1].start()
            except (SystemExit, KeyboardInterrupt):
                raise
            except BaseException as error:
                message = "Error on transport creation for incoming connection"
                loop.call_exception_handler({"message": message, "exception": error})
        return True
    finally:
        if served:
            _guard_first_steps(loop, served)


def _open(
    loop: Any, factory: Factory, sock: socket.socket, addresses: Addresses, server: Any
) -> SocketTransport:
    try:
        protocol = factory()
        connection = Connection(loop.turn, sock, addresses)
    except BaseException:
        sock.close()
        raise
    transport: SocketTransport = loop.make_transport(connection, protocol, None)
    transport.join(server)
    return transport


def _guard_first_steps(loop: asyncio.AbstractEventLoop, served: list[SocketTransport]) -> None:
    """Close the transports if every task is cancelled before those of their protocols have begun.

    Such a task never reaches its `finally`. The stock loop has a task of its own for each
    connection, which is cancelled with the rest, and closes it. One for a batch does as well.
    """

    async def guard() -> None:
        try:
            await asyncio.sleep(0)
        except asyncio.CancelledError:
            for transport in served:
                transport.close()
            raise

    coroutine = guard()
    coroutine.send(None)  # Into the `try`, which a task that is cancelled unbegun would skip.
    asyncio.Task(coroutine, loop=loop, name="accept")
