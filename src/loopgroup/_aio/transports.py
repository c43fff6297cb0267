"""The loop's transports, TLS and sendfile, and the private names of asyncio's that they rely on."""

from __future__ import annotations

import asyncio
import socket
import ssl
import sys
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import IO, TYPE_CHECKING, Any

from .._channel.connection import Connection
from .._channel.file_region import FileRegion
from .._channel.linger import linger_before_exit
from .._channel.opening import open_connection
from .._channel.sockets import accept
from .._selectors.contract import Addresses
from .._turn.turn import Turn
from .datagrams import DatagramBatches
from .foreign import guarded, on_own_loop, require_own_loop
from .transport import SocketTransport

if TYPE_CHECKING:  # The stubs leave out the private names.
    _StockLoop: Any
    _SENDFILE: Any
    _Datagrams: Any
    _ReadPipe: Any
    _WritePipe: Any
else:
    from asyncio import SelectorEventLoop as _StockLoop
    from asyncio.constants import _SendfileMode as _SENDFILE
    from asyncio.selector_events import _SelectorDatagramTransport as _Datagrams
    from asyncio.unix_events import _UnixReadPipeTransport as _ReadPipe
    from asyncio.unix_events import _UnixWritePipeTransport as _WritePipe

_DatagramTransport = guarded(_Datagrams)
_ReadPipeTransport = guarded(_ReadPipe)
_WritePipeTransport = guarded(_WritePipe)


class _IpDatagramTransport(_DatagramTransport):  # type: ignore[misc, valid-type]
    def __init__(self, loop: Any, sock: socket.socket, *args: Any) -> None:
        super().__init__(loop, sock, *args)
        self._batches = DatagramBatches(loop.turn, sock, self, super().sendto)
        self.sendto = self._batches.sendto  # Saves a frame a datagram.

    def _read_ready(self) -> None:
        self._batches.read()

    @on_own_loop
    def resume_reading(self) -> None:
        super().resume_reading()
        self._batches.resume()

    def get_write_buffer_size(self) -> int:
        self._batches.send_gathered()
        size: int = super().get_write_buffer_size()
        return size

    def close(self) -> None:
        self._batches.send_gathered()
        super().close()

    def _force_close(self, error: BaseException | None) -> None:
        self._batches.send_gathered()
        super()._force_close(error)


class _Transport(SocketTransport):
    """Adds what the stock loop's sendfile(), and libraries that know its transports, look for."""

    _start_tls_compatible = True

    @property
    def _sendfile_compatible(self) -> Any:
        return _SENDFILE.TRY_NATIVE if self._connection.writer.tls is None else _SENDFILE.FALLBACK

    @property
    def _sock(self) -> Any:
        return self._connection.sock


class _SSLTransport(_Transport):
    """One that began in TLS. As on the stock loop, the name of its class says so."""


class TransportLoop(_StockLoop):  # type: ignore[misc]
    """The stock selector loop, with stream transports that sit on a connection."""

    turn: Turn

    def make_transport(
        self,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context | None,
        kind: type[_Transport] = _Transport,
    ) -> SocketTransport:
        context = copy_context() if context is None else context
        transport = self._transports[connection.fd] = kind(self, connection, protocol, context)
        return transport

    def close(self) -> None:
        if not self.is_running():
            while linger_before_exit(self.turn):
                pass
        super().close()

    def _accept_connection(
        self,
        factory: Callable[[], asyncio.BaseProtocol],
        listener: socket.socket,
        sslcontext: ssl.SSLContext | None = None,
        server: Any = None,
        backlog: int = 100,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The stock loop gives each connection a task, which only a handshake needs."""
        if (
            not sslcontext
            and not self._debug
            and self._accept_plain(factory, listener, server, backlog)
        ):
            return
        super()._accept_connection(factory, listener, sslcontext, server, backlog, *args, **kwargs)

    def _accept_plain(
        self,
        factory: Callable[[], asyncio.BaseProtocol],
        listener: socket.socket,
        server: Any,
        backlog: int,
    ) -> bool:
        """False after an error, for the stock code to meet again and deal with."""
        for _ in range(backlog + 1):
            try:
                sock, addresses = accept(listener, self.turn.poller.selector)
            except BlockingIOError:
                break
            except OSError:
                return False
            self.call_soon(self._serve_accepted, factory, sock, addresses, server)
        return True

    def _serve_accepted(
        self,
        factory: Callable[[], asyncio.BaseProtocol],
        sock: socket.socket,
        addresses: Addresses,
        server: Any,
    ) -> None:
        if server is not None and server._sockets is None:  # It has closed in the meantime.
            return sock.close()
        try:
            protocol = factory()
            transport = self.make_transport(Connection(self.turn, sock, addresses), protocol, None)
            _attach(transport, server)
        except BaseException:
            sock.close()
            raise
        transport.start()

    def _open_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        extra: dict[str, Any] | None,
        server: Any,
        context: Context | None,
        kind: type[_Transport] = _Transport,
    ) -> SocketTransport:
        require_own_loop(self.turn.callbacks, "opening a transport")
        self._ensure_fd_no_transport(sock)
        connection = open_connection(self.turn, sock, extra and extra.get("peername"))
        transport = self.make_transport(connection, protocol, context, kind)
        _attach(transport, server)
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
        transport = self._open_transport(sock, protocol, extra, server, context)
        self.call_soon(transport.start, waiter, context=Context())
        return transport

    def _make_ssl_transport(
        self,
        rawsock: socket.socket,
        protocol: asyncio.BaseProtocol,
        sslcontext: ssl.SSLContext | None,
        waiter: asyncio.Future[None] | None = None,
        *,
        extra: dict[str, Any] | None = None,
        server: Any = None,
        context: Context | None = None,
        **options: Any,
    ) -> SocketTransport:
        if not sslcontext:
            if options.get("server_side"):
                raise ValueError("Server side SSL needs a valid SSLContext")
            sslcontext = ssl.create_default_context()
            if not options.get("server_hostname"):
                sslcontext.check_hostname = False
        transport = self._open_transport(rawsock, protocol, extra, server, context, _SSLTransport)
        try:
            transport.begin_tls(sslcontext, waiter, transport.start, **options)
        except BaseException:
            transport.abort()
            raise
        return transport

    async def start_tls(
        self, transport: Any, protocol: Any, sslcontext: ssl.SSLContext, **options: Any
    ) -> Any:
        """The transport that this returns is the one that it was given, now speaking TLS."""
        if not isinstance(transport, SocketTransport) or not isinstance(sslcontext, ssl.SSLContext):
            return await super().start_tls(transport, protocol, sslcontext, **options)
        # What a server's StreamReader has read ahead must not pass for what TLS delivered.
        reader = getattr(protocol, "_stream_reader", None) if options.get("server_side") else None
        ahead = reader._buffer if isinstance(reader, asyncio.StreamReader) else bytearray()  # type: ignore[attr-defined]
        waiter = self.create_future()
        transport.begin_tls(sslcontext, waiter, _release, ahead=bytes(ahead), **options)
        ahead.clear()
        transport.set_protocol(protocol)
        transport.resume_reading()
        try:
            await waiter
        except BaseException:
            transport.close()
            raise
        return transport

    async def _sendfile_native(
        self, transport: SocketTransport, file: IO[bytes], offset: int, count: int | None
    ) -> int:
        region = self._region_of(transport, file, offset, count)
        if not region.uses_kernel:
            raise asyncio.SendfileNotAvailableError("not a regular file")
        return await transport.send_file(region, is_exclusive=True)

    async def _sendfile_fallback(
        self, transport: Any, file: IO[bytes], offset: int, count: int | None
    ) -> int:
        if isinstance(transport, SocketTransport):
            region = self._region_of(transport, file, offset, count)
            return await transport.send_file(region, is_exclusive=False)
        sent: int = await super()._sendfile_fallback(transport, file, offset, count)
        return sent

    def _region_of(
        self, transport: SocketTransport, file: IO[bytes], offset: int, count: int | None
    ) -> FileRegion:
        self._check_sendfile_params(transport.get_extra_info("socket"), file, offset, count)
        return FileRegion(file, offset, count)

    def _make_datagram_transport(
        self, sock: Any, protocol: Any, address: Any = None, waiter: Any = None, extra: Any = None
    ) -> Any:
        self._ensure_fd_no_transport(sock)
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        kind = _IpDatagramTransport if is_ip else _DatagramTransport
        return kind(self, sock, protocol, address, waiter, extra)

    def _make_read_pipe_transport(
        self, pipe: Any, protocol: Any, waiter: Any = None, extra: Any = None
    ) -> Any:
        return _ReadPipeTransport(self, pipe, protocol, waiter, extra)

    def _make_write_pipe_transport(
        self, pipe: Any, protocol: Any, waiter: Any = None, extra: Any = None
    ) -> Any:
        return _WritePipeTransport(self, pipe, protocol, waiter, extra)


def _attach(transport: SocketTransport, server: Any) -> None:
    if server is not None:
        identity = (transport,) if sys.version_info >= (3, 13) else ()
        try:
            server._attach(*identity)
        except BaseException:  # The server closed while this was being accepted.
            transport.abort()
            raise
        transport.watch(lambda: server._detach(*identity))


def _release(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
