"""A connection's news, as calls on an asyncio protocol. Loop thread only."""

from __future__ import annotations

from asyncio import BufferedProtocol
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._channel.connection import BY_FULL_INBOX, Connection
from .._channel.face import Face, Sink


class ProtocolFace(Face):
    def __init__(
        self, loop: Any, connection: Connection, sink: Sink, transport: Any, context: Context
    ) -> None:
        self.loop = loop
        self.context = context
        self._connection = connection
        self._sink = sink
        self._transport = transport
        self.protocol: Any = None
        self._is_buffered = False
        self._told_to_pause = False
        self.close_pending = False
        self.write_refusal: str | None = None
        self.after_close: Callable[[], None] | None = None
        self.on_error: Callable[[BaseException], None] | None = None

    def set_protocol(self, protocol: Any) -> None:
        self.protocol = protocol
        self._is_buffered = isinstance(protocol, BufferedProtocol)

    def write(self, data: Any) -> None:
        if self.write_refusal is not None:
            raise RuntimeError(self.write_refusal)
        connection = self._connection
        if self._sink is connection:
            connection.write(data)
        else:
            self._sink.write(data)
        connection.flush()

    def close(self) -> None:
        if self._told_to_pause:
            # A paused protocol may hold bytes back, as asyncio's TLS does with its last
            # records, and counts on being resumed to write them.
            self.close_pending = True
            self._connection.pause(BY_FULL_INBOX)
        else:
            self._sink.close(inf)

    def tell_of_connection(self) -> None:
        try:
            self.protocol.connection_made(self._transport)
        except Exception as error:
            if self.on_error is None:
                raise
            self._fail(error, "")

    def on_data(self, data: Any) -> None:
        try:
            if self._is_buffered:
                self.context.run(self._fill_buffers, data)
            else:
                self.context.run(self.protocol.data_received, data)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._fail(error, "Fatal error: the protocol failed to take received data.")

    def _fill_buffers(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            connection = self._connection
            if not self._is_buffered or connection.pauses or connection.closing:
                if self._sink is connection:
                    connection.unread(bytes(rest))
                    return
                if not self._is_buffered:  # Plaintext cannot go back under TLS.
                    self.protocol.data_received(bytes(rest))
                    return
            with memoryview(self.protocol.get_buffer(-1)) as view, view.cast("B") as buffer:
                count = min(len(buffer), len(rest))
                if not count:
                    raise RuntimeError("get_buffer() returned an empty buffer")
                buffer[:count] = rest[:count]
            rest = rest[count:]
            self.protocol.buffer_updated(count)

    def on_eof(self) -> None:
        try:
            keep_open = self.context.run(self.protocol.eof_received)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._fail(error, "Fatal error: protocol.eof_received() call failed.")
        else:
            if not keep_open:
                self.close()

    def on_writability(self) -> None:
        if self._connection.writable:
            self.loop.call_soon(self._tell_of_writability, context=self.context)
        else:
            self._tell_of_writability()

    def _tell_of_writability(self) -> None:
        must_pause = not self._connection.writable
        if must_pause == self._told_to_pause or self._connection.closed:
            return
        self._told_to_pause = must_pause
        method = "pause_writing" if must_pause else "resume_writing"
        try:
            getattr(self.protocol, method)()
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._report(error, f"protocol.{method}() failed")
        if self.close_pending and not self._told_to_pause:
            self._sink.close(inf)

    def on_closed(self, error: BaseException | None) -> None:
        try:
            self.context.run(self._tell_of_loss, error)
        except Exception as failure:
            if self.on_error is None:
                raise
            self.on_error(failure)
        finally:
            self._connection.sock.close()
            after_close = self.after_close
            self.protocol = self._transport = self.after_close = self.on_error = None
            if after_close is not None:
                after_close()

    def _tell_of_loss(self, error: BaseException | None) -> None:
        try:
            if self._told_to_pause and not self._connection.lost_output:
                self.protocol.resume_writing()  # The last bytes went as it closed.
        finally:
            self.protocol.connection_lost(error)

    def _fail(self, error: BaseException, message: str) -> None:
        if self.on_error is not None:
            self.on_error(error)
        elif not isinstance(error, OSError):
            self._report(error, message)
        self._connection.fail(error)

    def _report(self, error: BaseException, message: str) -> None:
        self.loop.call_exception_handler(
            {
                "message": message,
                "exception": error,
                "transport": self._transport,
                "protocol": self.protocol,
            }
        )
