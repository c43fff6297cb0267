"""The loop's stream transports, and the private names of asyncio's that they rely on."""

from __future__ import annotations

import asyncio
import socket
import sys
from asyncio import sslproto, trsock
from contextvars import Context, copy_context
from typing import TYPE_CHECKING, Any

from .._channel.connection import Connection
from .._channel.opening import open_connection
from .._channel.tls import TlsLayer
from .._turn.turn import Turn
from .transport import SocketTransport

if TYPE_CHECKING:  # The stubs leave out the private names.
    _StockLoop: Any
    _FlowControl: Any
    _SENDFILE: Any
else:
    from asyncio import SelectorEventLoop as _StockLoop
    from asyncio.constants import _SendfileMode as _SENDFILE
    from asyncio.transports import _FlowControlMixin as _FlowControl


class _Transport(SocketTransport, _FlowControl):  # type: ignore[misc]
    """Adds what the stock loop's start_tls() and sendfile() look for."""

    _start_tls_compatible = True

    @property
    def _sendfile_compatible(self) -> Any:
        return _SENDFILE.TRY_NATIVE if self._sink is self._connection else _SENDFILE.FALLBACK

    @property
    def _sock(self) -> Any:
        return self._connection.sock

    @property
    def _sock_fd(self) -> int:
        return self._connection.fd

    @property
    def _protocol_paused(self) -> bool:
        return not self._connection.writable

    @property
    def _loop(self) -> Any:
        return self._face.loop

    def _force_close(self, error: BaseException | None) -> None:
        self._connection.fail(error)

    def _make_empty_waiter(self) -> asyncio.Future[None]:
        connection = self._connection
        empty: asyncio.Future[None] = self._loop.create_future()

        def hand_over() -> None:
            if empty.done():
                return
            if connection.closed:
                empty.set_exception(ConnectionError("Connection is closed by peer"))
            else:
                connection.step_aside()
                empty.set_result(None)

        self._face.write_refusal = "unable to write; sendfile is in progress"
        connection.when_drained(hand_over)
        return empty

    def _reset_empty_waiter(self) -> None:
        self._face.write_refusal = None


class TransportLoop(_StockLoop):  # type: ignore[misc]
    """The stock selector loop, with stream transports that are faces on a connection."""

    turn: Turn

    def make_transport(
        self,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        tls: TlsLayer | None = None,
        extra: dict[str, Any] | None = None,
        context: Context | None = None,
    ) -> SocketTransport:
        extra = {**(extra or {}), "socket": trsock.TransportSocket(connection.sock)}
        context = copy_context() if context is None else context
        transport = _Transport(self, connection, protocol, context, extra, tls)
        self._transports[connection.fd] = transport
        return transport

    def _make_socket_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        waiter: asyncio.Future[None] | None = None,
        *,
        extra: dict[str, Any] | None = None,
        server: Any = None,
        context: Context | None = None,
    ) -> SocketTransport:
        self._ensure_fd_no_transport(sock)
        connection = open_connection(self.turn, sock)
        transport = self.make_transport(connection, protocol, None, extra, context)
        if server is not None:
            identity = (transport,) if sys.version_info >= (3, 13) else ()
            transport.watch(lambda: server._detach(*identity))
            try:
                server._attach(*identity)
            except BaseException:  # The server closed while this was being accepted.
                self.turn.connections.discard(connection)
                sock.close()
                raise
        transport.start(waiter)
        return transport

    def _make_ssl_transport(
        self,
        rawsock: socket.socket,
        protocol: asyncio.BaseProtocol,
        sslcontext: Any,
        waiter: Any = None,
        *,
        extra: dict[str, Any] | None = None,
        server: Any = None,
        context: Context | None = None,
        **options: Any,
    ) -> Any:
        tls: Any = sslproto.SSLProtocol(self, protocol, sslcontext, waiter, **options)
        self._make_socket_transport(rawsock, tls, extra=extra, server=server, context=context)
        return tls._app_transport
