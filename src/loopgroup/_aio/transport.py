"""asyncio's stream transport, plain or TLS, on a connection. Loop thread only."""

from __future__ import annotations

import asyncio
import ssl
import warnings
from asyncio import trsock
from collections.abc import Callable, Iterable
from contextvars import Context
from functools import cached_property
from typing import Any

from .._channel.connection import Connection
from .._channel.file_region import FileRegion
from .._channel.handshake import shake_hands
from .._channel.outbound import as_bytes
from .._channel.reader import BY_SENDFILE, BY_USER
from .._channel.states import Output
from .adapter import ProtocolAdapter
from .foreign import on_own_loop, require_own_loop

# asyncio's defaults, in seconds.
_HANDSHAKE_TIMEOUT = 60.0
_SHUTDOWN_TIMEOUT = 30.0
_AFTER_EOF = "Cannot call write() after write_eof()"
_IN_SENDFILE = "unable to write; sendfile is in progress"

_SOCKET_INFO: dict[str, Callable[[Connection], Any]] = {
    "sockname": lambda connection: connection.local_address,
    "peername": lambda connection: connection.remote_address,
}
_TLS_INFO: dict[str, Callable[[ssl.SSLObject], Any]] = {
    "ssl_object": lambda session: session,
    "sslcontext": lambda session: session.context,
    "peercert": lambda session: session.getpeercert(),
    "cipher": lambda session: session.cipher(),
    "compression": lambda session: session.compression(),
}


class SocketTransport(asyncio.Transport):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context,
    ) -> None:
        self._loop = loop
        self._connection = connection
        self._callbacks = connection.turn.callbacks
        self._adapter = ProtocolAdapter(loop, connection, self, context)
        self._adapter.set_protocol(protocol)
        self.write = self._adapter.write  # type: ignore[method-assign]  # Saves a frame a message.

    def __repr__(self) -> str:
        state = "closing" if self.is_closing() else "open"
        return f"<{type(self).__name__} fd={self._connection.fd} {state}>"

    def __del__(self, warn: Any = warnings.warn) -> None:
        sock = self._connection.sock
        if sock.fileno() >= 0:
            warn(f"unclosed transport {self!r}", ResourceWarning, source=self)
            sock.close()

    # ---- For the loop ----

    def watch(
        self, on_closed: Callable[[], None], on_error: Callable[[BaseException], None] | None = None
    ) -> None:
        self._adapter.after_close = on_closed
        self._adapter.on_error = on_error

    def start(self, waiter: asyncio.Future[None] | None = None) -> None:
        """Tell the protocol of its connection. Not from within a task, whose context it may be."""
        try:
            if self._adapter.protocol is not None:  # Even if closed, it has yet to hear of that.
                self._adapter.context.run(self._adapter.connect)
        finally:
            if waiter is not None and not waiter.done():
                waiter.set_result(None)

    def begin_tls(
        self,
        context: ssl.SSLContext,
        waiter: asyncio.Future[None] | None,
        on_success: Callable[[asyncio.Future[None] | None], None],
        *,
        ahead: bytes = b"",
        server_side: bool = False,
        server_hostname: str | None = None,
        ssl_handshake_timeout: float | None = None,
        ssl_shutdown_timeout: float | None = None,
    ) -> None:
        require_own_loop(self._callbacks, "loop.start_tls()")
        timeout = _seconds(ssl_handshake_timeout, "ssl_handshake_timeout", _HANDSHAKE_TIMEOUT)
        shutdown = _seconds(ssl_shutdown_timeout, "ssl_shutdown_timeout", _SHUTDOWN_TIMEOUT)

        def finish(error: BaseException | None) -> None:
            if error is None:
                on_success(waiter)
            elif waiter is not None and not waiter.done():
                is_cut_off = isinstance(error, ssl.SSLEOFError)
                waiter.set_exception(ConnectionResetError(*error.args[1:]) if is_cut_off else error)

        if self._adapter.is_close_pending:
            raise BrokenPipeError("TLS cannot begin once the transport is closing")
        late = f"SSL handshake is taking longer than {timeout} seconds: aborting the connection"
        tls = shake_hands(
            self._connection,
            context,
            finish,
            server_side=server_side,
            hostname=None if server_side else server_hostname or None,
            timeout=timeout,
            late=ConnectionAbortedError(late),
        )
        tls.ahead = ahead + tls.ahead
        self._adapter.close_timeout = shutdown
        self._adapter.can_half_close = False

    async def send_file(self, region: FileRegion, *, is_exclusive: bool) -> int:
        """As on the stock loop, reading is paused meanwhile, unless the protocol resumes it."""
        require_own_loop(self._callbacks, "loop.sendfile()")
        connection, adapter = self._connection, self._adapter
        if connection.output is not Output.OPEN:
            raise RuntimeError(adapter.write_refusal or "Transport is closing")
        done: asyncio.Future[BaseException | None] = self._loop.create_future()
        region.on_done = lambda error: None if done.done() else done.set_result(error)
        connection.writer.add_region(region)
        connection.follow_up_soon()
        connection.set_paused(BY_SENDFILE, True)
        if is_exclusive:
            adapter.write_refusal = _IN_SENDFILE
        try:
            if error := await done:
                raise error
            return region.sent
        finally:
            region.end(None)
            region.update_position()
            connection.set_paused(BY_SENDFILE, False)
            if adapter.write_refusal is _IN_SENDFILE:
                adapter.write_refusal = None

    # ---- asyncio's interface ----

    @cached_property
    def _socket(self) -> trsock.TransportSocket:
        """Kept, because callers compare it, and two wrappers of one socket are unequal."""
        return trsock.TransportSocket(self._connection.sock)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        tls = self._connection.writer.tls
        if name == "socket":
            return self._socket
        if name in _SOCKET_INFO:
            return _SOCKET_INFO[name](self._connection)
        if name in _TLS_INFO and tls is not None and tls.is_established:
            return _TLS_INFO[name](tls.session)
        return default

    def get_protocol(self) -> asyncio.BaseProtocol:
        protocol: asyncio.BaseProtocol = self._adapter.protocol
        return protocol

    @on_own_loop
    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._adapter.set_protocol(protocol)

    def is_closing(self) -> bool:
        return self._adapter.is_closing()

    def is_reading(self) -> bool:
        pauses = self._connection.reader.pauses
        return not self.is_closing() and not pauses & (BY_USER | BY_SENDFILE)

    def pause_reading(self) -> None:
        self._adapter.pause_reading()

    def resume_reading(self) -> None:
        self._adapter.resume_reading()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview[Any]]) -> None:
        if self._connection.writer.tls is not None or self._callbacks.is_foreign():
            # As few records as may be; and no other thread's write between the parts.
            list_of_data = [b"".join(map(as_bytes, list_of_data))]
        for data in list_of_data:
            self._adapter.write(data)

    def can_write_eof(self) -> bool:
        return self._adapter.can_half_close

    def write_eof(self) -> None:
        if not self._adapter.can_half_close:
            raise NotImplementedError("asyncio's TLS transports cannot half-close")
        if self._callbacks.is_foreign():
            self._callbacks.hand_over("transport.write_eof()", self.write_eof)
        elif not self.is_closing():
            self._adapter.write_refusal = _AFTER_EOF
            self._connection.shutdown_output()

    def get_write_buffer_size(self) -> int:
        if not self._callbacks.is_foreign():
            self._connection.send_now()  # Bytes that only wait for the turn's batch must not show.
        return self._connection.writer.buffered()

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._connection.low_water, self._connection.high_water

    @on_own_loop
    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = 64 * 1024 if low is None else 4 * low
        if low is None:
            low = high // 4
        if not high >= low >= 0:
            raise ValueError(f"high ({high!r}) must be >= low ({low!r}) must be >= 0")
        self._connection.set_water_marks(low, high)

    @on_own_loop
    def close(self) -> None:
        if not self.is_closing():
            self._adapter.close()

    @on_own_loop
    def abort(self) -> None:
        self._connection.abort()


def _seconds(value: float | None, name: str, default: float) -> float:
    if value is not None and value <= 0:
        raise ValueError(f"{name} should be a positive number, got {value}")
    return default if value is None else value
