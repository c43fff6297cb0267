"""asyncio's stream transport, as a face on a connection. Loop thread only."""

from __future__ import annotations

import asyncio
import contextlib
import warnings
from collections.abc import Callable, Iterable
from contextvars import Context
from typing import Any

from .._channel.connection import BY_SETUP, BY_USER, Connection
from .._channel.tls import TlsLayer
from .protocol_face import ProtocolFace


class SocketTransport(asyncio.Transport):
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connection: Connection,
        protocol: asyncio.BaseProtocol,
        context: Context,
        extra: dict[str, Any],
        tls: TlsLayer | None = None,
    ) -> None:
        self._info = extra
        self._connection = connection
        self._sink = tls or connection
        self._face = ProtocolFace(loop, connection, self._sink, self, context)
        self._face.set_protocol(protocol)
        self._sink.face = self._face
        self.write = self._face.write  # type: ignore[method-assign]  # Saves a frame a message.
        connection.sends_when_full = True
        self.set_write_buffer_limits()

        with contextlib.suppress(OSError):
            extra["sockname"] = connection.sock.getsockname()
            if "peername" not in extra:
                extra["peername"] = connection.sock.getpeername()
        if tls is not None:
            session = tls.session
            extra.update(
                ssl_object=session,
                sslcontext=session.context,
                peercert=session.getpeercert(),
                cipher=session.cipher(),
                compression=session.compression(),
            )

    def start(self, waiter: asyncio.Future[None] | None = None) -> None:
        face = self._face

        def begin_reading() -> None:
            self._connection.resume(BY_SETUP)
            if waiter is not None and not waiter.cancelled():
                waiter.set_result(None)

        face.loop.call_soon(face.tell_of_connection, context=face.context)
        face.loop.call_soon(begin_reading, context=face.context)

    def watch(
        self, on_closed: Callable[[], None], on_error: Callable[[BaseException], None] | None = None
    ) -> None:
        self._face.after_close = on_closed
        self._face.on_error = on_error

    def __repr__(self) -> str:
        state = "closing" if self.is_closing() else "open"
        return f"<{type(self).__name__} fd={self._connection.fd} {state}>"

    def __del__(self, warn: Any = warnings.warn) -> None:
        sock = self._connection.sock
        if sock.fileno() >= 0:
            warn(f"unclosed transport {self!r}", ResourceWarning, source=self)
            sock.close()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._info.get(name, default)

    def get_protocol(self) -> asyncio.BaseProtocol:
        protocol: asyncio.BaseProtocol = self._face.protocol
        return protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._face.set_protocol(protocol)

    def is_closing(self) -> bool:
        return self._connection.closing or self._face.close_pending

    def is_reading(self) -> bool:
        return not self.is_closing() and not self._connection.pauses & BY_USER

    def pause_reading(self) -> None:
        self._connection.pause(BY_USER)

    def resume_reading(self) -> None:
        self._connection.resume(BY_USER)

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview[Any]]) -> None:
        for data in list_of_data:
            self._face.write(data)

    def can_write_eof(self) -> bool:
        return True

    def write_eof(self) -> None:
        if not self.is_closing():
            self._face.write_refusal = "Cannot call write() after write_eof()"
            self._sink.shutdown_output()

    def get_write_buffer_size(self) -> int:
        self._connection.send_now()  # Bytes that only wait for the turn's batch must not show.
        return self._connection.outbound.size

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._connection.low_water, self._connection.high_water

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = 64 * 1024 if low is None else 4 * low
        if low is None:
            low = high // 4
        if not high >= low >= 0:
            raise ValueError(f"high ({high!r}) must be >= low ({low!r}) must be >= 0")
        self._connection.set_water_marks(low, high)

    def close(self) -> None:
        if not self.is_closing():
            self._face.close()

    def abort(self) -> None:
        self._connection.abort()
