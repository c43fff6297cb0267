"""Accepting an asyncio server's connections. Loop thread only."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import Protocol

from .._compat.asyncio import attach_to_server
from .._selectors.contract import Addresses
from .._socket.connection import Connection
from .._socket.listener import Listener
from .._turn.turn import Turn
from .guard import guard
from .transport import SocketTransport, SSLTransport

Factory = Callable[[], asyncio.BaseProtocol]


class Loop(Protocol):
    turn: Turn

    def make_transport(
        self,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context | None,
        kind: type[SocketTransport],
    ) -> SocketTransport: ...


class ServerSocket:
    """The stock loop gives each connection a task. If every task is cancelled, as by
    asyncio.run(), that one closes it. Here only two kinds of connection need such a task: one in
    its handshake, and one whose protocol has made a task that has yet to reach its `try`.
    """

    def __init__(
        self,
        loop: Loop,
        factory: Factory,
        sock: socket.socket,
        tls: ssl.SSLContext | None,
        server: asyncio.Server,
        meet_error: Callable[[], object],
        backlog: int,
        handshake_timeout: float | None,
        shutdown_timeout: float | None,
        context: Context | None = None,  # Newer Pythons pass that in which the server was made.
    ) -> None:
        self._loop = loop
        self._factory = factory
        self._sock = sock
        self._tls = tls
        self._server = server
        self._meet_error = meet_error
        self._backlog = backlog
        self._timeouts = handshake_timeout, shutdown_timeout
        self._context = context
        self._ready = loop.turn.callbacks.ready
        self._unguarded: list[SocketTransport] = []

    def start(self) -> None:
        most = max(self._backlog, 0) + 1
        listener = Listener(self._loop.turn, self._sock, most, self._serve, self._on_error)
        listener.after_batch = self._guard_batch
        listener.start(self._context)

    def _on_error(self, listener: Listener, error: OSError) -> None:
        self._meet_error()  # The stock code meets it again, reports it, and may pause.

    def is_serving(self) -> bool:
        return self._server.is_serving()

    def adopt(
        self, sock: socket.socket, addresses: Addresses, on_closed: Callable[[], None]
    ) -> Connection | None:
        """Serve what a service accepted. If this gives a connection, `on_closed` will follow."""
        connection = self._serve(sock, addresses, on_closed)
        self._unguarded.clear()  # If every task is cancelled, the service closes it.
        return connection

    def _serve(
        self, sock: socket.socket, addresses: Addresses, on_closed: Callable[[], None] | None = None
    ) -> Connection | None:
        queued, context, joined = len(self._ready), copy_context(), None
        try:
            try:
                protocol = context.run(self._factory)
                connection = Connection(self._loop.turn, sock, addresses)
            except BaseException:
                sock.close()
                raise
            kind = SSLTransport if self._tls else SocketTransport
            transport = self._loop.make_transport(connection, protocol, context, kind)
            if on_closed is None:
                transport.join(self._server)
            else:
                detach = attach_to_server(self._server, transport)
                transport.watch(partial(_call_both, detach, on_closed))
            joined = connection
            if self._tls:
                self._shake_hands(transport, self._tls)
                return joined
            try:
                transport.start()
            finally:
                if len(self._ready) > queued:
                    self._unguarded.append(transport)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            message = "Error on transport creation for incoming connection"
            self._server.get_loop().call_exception_handler({"message": message, "exception": error})
        return joined

    def _shake_hands(self, transport: SocketTransport, tls: ssl.SSLContext) -> None:
        done = self._server.get_loop().create_future()
        try:
            transport.begin_tls(
                tls,
                done,
                transport.start,
                server_side=True,
                ssl_handshake_timeout=self._timeouts[0],
                ssl_shutdown_timeout=self._timeouts[1],
            )
        except BaseException:
            transport.abort()
            raise
        guard([transport], done)

    def _guard_batch(self) -> None:
        if self._unguarded:
            transports, self._unguarded = self._unguarded, []
            guard(transports, None)


def _call_both(first: Callable[[], None], second: Callable[[], None]) -> None:
    try:
        first()
    finally:
        second()
