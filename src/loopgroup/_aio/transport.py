"""asyncio's stream transport, plain or TLS, on a connection."""

from __future__ import annotations

import asyncio
import ssl
import warnings
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from .._compat.asyncio import SocketView, TransportBase, attach_to_server
from .._socket.connection import Connection
from .._socket.file_region import FileRegion
from .._socket.handshake import shake_hands
from .._socket.outbound import as_bytes
from .._socket.ownership import Ownership
from .._socket.reader import BY_SENDFILE, BY_USER
from .._socket.states import Output
from .adapter import ProtocolAdapter
from .foreign import on_own_loop, require_own_loop

# asyncio's defaults, in seconds.
_HANDSHAKE_TIMEOUT = 60.0
_SHUTDOWN_TIMEOUT = 30.0


class SocketTransport(TransportBase):
    """Any thread may call asyncio's methods, but a call that changes something is handed over.

    One that only asks reads flags, numbers, and the fields of this class, which is not compiled.
    """

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context,
    ) -> None:
        # Set once.
        self.loop = loop
        self.ownership = connection.ownership = Ownership()
        self._connection = connection
        self._callbacks = connection.turn.callbacks
        self._adapter = ProtocolAdapter(loop, connection, self, context)
        self.write = self._adapter.write  # type: ignore[method-assign]  # Saves a frame a message.
        # The loop's thread changes these, and any thread may read them.
        self.protocol = protocol  # The adapter keeps it equal to its own.
        self.has_tls = connection.writer.tls is not None
        self._details: dict[str, Any] = {}  # Any thread, through the dict's own atomic calls.
        self._adapter.set_protocol(protocol)
        if self.has_tls:
            self._note_session()

    def __repr__(self) -> str:
        state = "closing" if self.is_closing() else "open"
        return f"<{type(self).__name__} fd={self._connection.fd} {state}>"

    def __del__(self, warn: Any = warnings.warn) -> None:
        sock = self._connection.sock
        if sock.fileno() >= 0:
            warn(f"unclosed transport {self!r}", ResourceWarning, source=self)
            sock.close()

    @property
    def extra(self) -> dict[str, Any]:
        """What get_extra_info() gives. It is filled when first asked for."""
        details, connection = self._details, self._connection
        if "sockname" not in details:
            details.setdefault("socket", SocketView(connection.sock, self._adapter.share_socket))
            details.setdefault("peername", connection.remote_address)
            details.setdefault("sockname", connection.local_address)
        return details

    @extra.setter
    def extra(self, details: dict[str, Any]) -> None:
        self._details = details

    # ---- For the loop ----

    def watch(
        self, on_closed: Callable[[], None], on_error: Callable[[BaseException], None] | None = None
    ) -> None:
        self._adapter.after_close = on_closed
        self._adapter.on_error = on_error

    def join(self, server: asyncio.Server | None) -> None:
        """Count among the server's connections."""
        if server is not None:
            try:
                self.watch(attach_to_server(server, self))
            except BaseException:  # The server closed while this was being accepted.
                self.abort()
                raise

    def start(self, waiter: asyncio.Future[None] | None = None) -> None:
        """Tell the protocol of its connection. Not from within a task, whose context it may be."""
        try:
            self._adapter.connect()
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
                self._note_session()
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
        self.has_tls = True
        self.ownership.is_borrowed = False  # No copy could go on with a session that ends here.

    def _note_session(self) -> None:
        """Once, since another thread must not call into a session that the loop is using."""
        tls = self._connection.writer.tls
        if tls is not None and tls.is_established:
            session = tls.session
            self._details.update(
                ssl_object=session,
                sslcontext=session.context,
                peercert=tls.details.get("peer_certificate"),
                cipher=tls.details.get("cipher"),
                compression=session.compression(),
            )

    async def send_file(self, region: FileRegion, *, is_exclusive: bool) -> int:
        """As on the stock loop, reading is paused meanwhile, unless the protocol resumes it."""
        require_own_loop(self._callbacks, "loop.sendfile()")
        connection, adapter = self._connection, self._adapter
        if connection.output is not Output.OPEN:
            adapter.refuse_write()
            raise RuntimeError("Transport is closing")
        done: asyncio.Future[BaseException | None] = self.loop.create_future()
        region.on_done = lambda error: None if done.done() else done.set_result(error)
        connection.writer.add_region(region)
        connection.follow_up_soon()
        connection.set_paused(BY_SENDFILE, True)
        adapter.is_sending_file |= is_exclusive
        try:
            if error := await done:
                raise error
            return region.sent
        finally:
            connection.withdraw(region)
            region.update_position()
            connection.set_paused(BY_SENDFILE, False)
            adapter.is_sending_file = False

    # ---- For the private names in TransportBase ----

    def share_socket(self) -> Any:
        self._adapter.share_socket()
        return self._connection.sock if self._connection.fd >= 0 else None

    def is_reading_paused(self) -> bool:
        return bool(self._connection.reader.pauses & (BY_USER | BY_SENDFILE))

    def is_writing_paused(self) -> bool:
        return self._adapter.is_told_to_pause

    @on_own_loop
    def force_close(self, error: BaseException | None) -> None:
        self._connection.abort(error)

    @on_own_loop
    def fail(self, error: BaseException, message: str) -> None:
        self._adapter.fail(error, message)

    # ---- asyncio's interface ----

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self.protocol

    @on_own_loop
    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._adapter.set_protocol(protocol)

    def is_closing(self) -> bool:
        return self._adapter.is_closing()

    def is_reading(self) -> bool:
        return not (self.is_closing() or self.is_reading_paused())

    def pause_reading(self) -> None:
        self._adapter.pause_reading()

    def resume_reading(self) -> None:
        self._adapter.resume_reading()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview[Any]]) -> None:
        if self.has_tls or self._callbacks.is_foreign():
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
            self._adapter.has_written_eof = True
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


class SSLTransport(SocketTransport):
    """One that began in TLS. As on the stock loop, the name of its class says so."""


def _seconds(value: float | None, name: str, default: float) -> float:
    if value is not None and value <= 0:
        raise ValueError(f"{name} should be a positive number, got {value}")
    return default if value is None else value
