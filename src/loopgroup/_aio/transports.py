"""The loop's transports, TLS and sendfile."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextvars import Context, copy_context
from functools import partial
from typing import IO, Any

from .._compat.asyncio import (
    DatagramHooks,
    LoopBase,
    StockDatagramTransport,
    StockReadPipeTransport,
    StockWritePipeTransport,
    hold_clients_strongly,
    unread_by_stream,
)
from .._socket.connection import Connection
from .._socket.file_region import FileRegion
from .._socket.linger import linger_before_exit
from .._socket.sockets import prepare
from .._turn.turn import Turn
from .accepting import Factory, ServerSocket
from .datagrams import DatagramBatches
from .foreign import Server, guarded, on_own_loop, require_own_loop
from .transport import SocketTransport, SSLTransport

_DatagramTransport = guarded(StockDatagramTransport)
_ReadPipeTransport = guarded(StockReadPipeTransport)
_WritePipeTransport = guarded(StockWritePipeTransport)


class _IpDatagramTransport(DatagramHooks, _DatagramTransport):  # type: ignore[misc, valid-type]
    def __init__(self, loop: Any, sock: socket.socket, *args: Any) -> None:
        super().__init__(loop, sock, *args)
        self._batches = DatagramBatches(loop.turn, sock, self, super().sendto)
        self.sendto = self._batches.sendto  # Saves a frame a datagram.
        self._watch = partial(loop.watch_reads, sock.fileno())
        self._unwatch = partial(loop.unwatch_reads, sock.fileno())

    def read_ready(self) -> None:
        if self._batches.is_paused:  # It paused before asyncio first watched it.
            self._unwatch()
        else:
            self._batches.read()

    def before_force_close(self) -> None:
        self._batches.send_gathered()

    def after_close(self) -> None:
        """Cut the references that lead back here."""
        self._batches = self._batches.spent()
        self.sendto = self._batches.sendto

    # Before Python 3.11.4, asyncio's own has none of the next three.

    def is_reading(self) -> bool:
        return self._batches.is_reading()

    @on_own_loop
    def pause_reading(self) -> None:
        if self.is_reading():
            self._batches.is_paused = True
            self._unwatch()

    @on_own_loop
    def resume_reading(self) -> None:
        if self._batches.is_paused and not self.is_closing():
            self._batches.is_paused = False
            self._watch(self.read_ready)
            self._batches.resume()

    def get_write_buffer_size(self) -> int:
        self._batches.send_gathered()
        size: int = super().get_write_buffer_size()
        return size

    def close(self) -> None:
        self._batches.send_gathered()
        super().close()


class TransportLoop(LoopBase):
    """The stock selector loop, with stream transports that sit on a connection."""

    turn: Turn
    # Loop thread only. A service accepts for these, and is given any server that is made on one.
    placed_sockets: dict[socket.socket, Callable[[ServerSocket], None]]

    def make_transport(
        self,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context | None,
        kind: type[SocketTransport] = SocketTransport,
    ) -> SocketTransport:
        context = copy_context() if context is None else context
        transport = self.transports[connection.fd] = kind(self, connection, protocol, context)
        return transport

    def close(self) -> None:
        if not self.is_running():
            while linger_before_exit(self.turn):
                pass
        super().close()
        self.transports.clear()

    async def create_connection(self, *args: Any, sock: Any = None, **options: Any) -> Any:
        return _owning(sock is None, await super().create_connection(*args, sock=sock, **options))

    async def create_unix_connection(self, *args: Any, sock: Any = None, **options: Any) -> Any:
        opened = await super().create_unix_connection(*args, sock=sock, **options)
        return _owning(sock is None, opened)

    def start_accepting(
        self, factory: Factory, sock: Any, tls: Any, server: Any, *args: Any, **options: Any
    ) -> None:
        server.__class__ = Server
        hold_clients_strongly(server)
        fd = sock.fileno()
        take_over = next((fn for s, fn in self.placed_sockets.items() if s.fileno() == fd), None)
        is_known = not options and len(args) in (3, 4) and self.stock_accept_ready
        if not is_known or (self.get_debug() and take_over is None):
            return self.stock_start_accepting(factory, sock, tls, server, *args, **options)  # type: ignore[no-any-return]
        self.check_has_no_transport(sock)
        meet_error = partial(self.stock_accept_ready, factory, sock, tls, server, *args)
        accepting = ServerSocket(self, factory, sock, tls, server, meet_error, *args)
        (take_over or ServerSocket.start)(accepting)

    def _open_transport(
        self,
        sock: socket.socket,
        protocol: asyncio.BaseProtocol,
        extra: dict[str, Any] | None,
        server: Any,
        context: Context | None,
        kind: type[SocketTransport] = SocketTransport,
    ) -> SocketTransport:
        require_own_loop(self.turn.callbacks, "opening a transport")
        self.check_has_no_transport(sock)
        connection = Connection(self.turn, sock, prepare(sock, extra and extra.get("peername")))
        transport = self.make_transport(connection, protocol, context, kind)
        transport.ownership.is_borrowed = server is None
        transport.join(server)
        return transport

    def open_plain(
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

    def open_tls(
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
        transport = self._open_transport(rawsock, protocol, extra, server, context, SSLTransport)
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
        ahead = unread_by_stream(protocol) if options.get("server_side") else bytearray()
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

    async def send_file_by_kernel(
        self, transport: SocketTransport, file: IO[bytes], offset: int, count: int | None
    ) -> int:
        region = self._region_of(transport, file, offset, count)
        if not region.uses_kernel:
            raise asyncio.SendfileNotAvailableError("not a regular file")
        return await transport.send_file(region, is_exclusive=True)

    async def send_file_by_reading(
        self, transport: Any, file: IO[bytes], offset: int, count: int | None
    ) -> int:
        if isinstance(transport, SocketTransport):
            region = self._region_of(transport, file, offset, count)
            return await transport.send_file(region, is_exclusive=False)
        sent: int = await self.stock_send_file_by_reading(transport, file, offset, count)
        return sent

    def _region_of(
        self, transport: SocketTransport, file: IO[bytes], offset: int, count: int | None
    ) -> FileRegion:
        self.check_sendfile(transport.get_extra_info("socket"), file, offset, count)
        return FileRegion(file, offset, count)

    def open_datagram(
        self, sock: Any, protocol: Any, address: Any = None, waiter: Any = None, extra: Any = None
    ) -> Any:
        self.check_has_no_transport(sock)
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        kind = _IpDatagramTransport if is_ip else _DatagramTransport
        return kind(self, sock, protocol, address, waiter, extra)

    def open_read_pipe(
        self, pipe: Any, protocol: Any, waiter: Any = None, extra: Any = None
    ) -> Any:
        return _ReadPipeTransport(self, pipe, protocol, waiter, extra)

    def open_write_pipe(
        self, pipe: Any, protocol: Any, waiter: Any = None, extra: Any = None
    ) -> Any:
        return _WritePipeTransport(self, pipe, protocol, waiter, extra)


def _owning(is_loops_own: bool, opened: Any) -> Any:
    """Nobody can have copied a socket that the loop itself made."""
    if is_loops_own and isinstance(opened[0], SocketTransport):
        opened[0].ownership.is_borrowed = False
    return opened


def _release(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
