"""A connection's events, as calls on an asyncio protocol. Loop thread only, or handed to it."""

from __future__ import annotations

from asyncio import BufferedProtocol
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._socket import closing
from .._socket.connection import Connection
from .._socket.outbound import as_bytes
from .._socket.reader import BY_CLOSE, BY_SENDFILE, BY_SETUP, BY_USER
from .._socket.receiver import Receiver

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
call_with_in: Callable[[Context, Any, Any], object]
globals()["call_with_in"] = Context.run


class ProtocolAdapter(Receiver):
    def __init__(self, loop: Any, connection: Connection, transport: Any, context: Context) -> None:
        # Set once, so any thread may read them.
        self.loop = loop
        self._connection = connection
        self._callbacks = connection.turn.callbacks
        # Loop thread only: compiled, a read from another could meet an object being freed.
        self.context = context
        self._transport = transport
        self._protocol: Any = None
        self.after_close: Callable[[], None] | None = None
        self.on_error: Callable[[BaseException], None] | None = None
        # The loop's thread sets these flags and numbers, and any thread may read them.
        self._is_buffered = self._is_connected = self.is_told_to_pause = False
        self.is_close_pending = self.has_written_eof = self.is_sending_file = False
        self.can_half_close = True
        self.close_timeout = inf  # Counted from the last progress.
        connection.receiver = self
        connection.sends_when_full = connection.allows_truncation = True
        connection.low_water = connection.high_water // 4

    def set_protocol(self, protocol: Any) -> None:
        if self._transport is None:  # The connection has been lost.
            return
        self._protocol = self._transport.protocol = protocol
        self._is_buffered = isinstance(protocol, BufferedProtocol)

    def connect(self) -> None:
        if self._transport is None:  # If it has only closed, the protocol has yet to hear of that.
            return
        self._is_connected = True
        try:
            call_with_in(self.context, self._protocol.connection_made, self._transport)
        except Exception as error:
            if self.on_error is None:
                raise
            self.fail(error, "")
        finally:
            self._connection.set_paused(BY_SETUP, False)

    def write(self, data: Any) -> None:
        if self.has_written_eof or self.is_sending_file:
            self.refuse_write()
        if self._callbacks.is_foreign():
            return self._callbacks.hand_over("transport.write()", self.write, as_bytes(data))
        self._connection.write(data)
        self._connection.flush()

    def refuse_write(self) -> None:
        if self.has_written_eof:
            raise RuntimeError("Cannot call write() after write_eof()")
        if self.is_sending_file:
            raise RuntimeError("unable to write; sendfile is in progress")

    def share_socket(self) -> None:
        """From any thread. What the program does with the socket must follow what it wrote."""
        self._connection.ownership.share()  # type: ignore[union-attr]  # Set before this was made.
        if not (self._callbacks.is_foreign() or self.loop.is_closed()):
            self._connection.send_now()

    # anyio calls these two for each message, so they are here, where they are compiled.

    def pause_reading(self) -> None:
        if self._callbacks.is_foreign():
            return self._callbacks.hand_over("transport.pause_reading()", self.pause_reading)
        if not self.is_closing():
            self._connection.set_paused(BY_USER, True)

    def resume_reading(self) -> None:
        if self._callbacks.is_foreign():
            return self._callbacks.hand_over("transport.resume_reading()", self.resume_reading)
        self._connection.set_paused(BY_USER | BY_SENDFILE, False)

    def close(self) -> None:
        connection = self._connection
        if not self.is_told_to_pause:
            return closing.close(connection, self.close_timeout)
        # A paused protocol may hold bytes back, and counts on being resumed to write them.
        # Meanwhile input is dropped, or a peer that writes before it reads never would.
        self.is_close_pending = True
        connection.set_paused(BY_CLOSE, not connection.may_drain())
        connection.set_paused(BY_USER | BY_SENDFILE, False)
        closing.set_limit(connection, closing.Limit.STALL, self.close_timeout)

    def on_data(self, data: Any) -> None:
        try:
            if self.is_close_pending:
                self._connection.reader.has_unused = True
            elif self._is_buffered:
                self.context.run(self._fill_buffers, data)
            else:
                call_with_in(self.context, self._protocol.data_received, data)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            method = "buffer_updated" if self._is_buffered else "data_received"
            self.fail(error, f"Fatal error: protocol.{method}() call failed.")

    def _fill_buffers(self, data: bytes) -> None:
        connection = self._connection
        rest = memoryview(data)
        while rest:
            if not self._is_buffered or connection.reader.pauses or self.is_closing():
                return connection.reader.put_back(bytes(rest))
            with memoryview(self._protocol.get_buffer(-1)) as view, view.cast("B") as buffer:
                count = min(len(buffer), len(rest))
                if not count:
                    raise RuntimeError("get_buffer() returned an empty buffer")
                buffer[:count] = rest[:count]
            rest = rest[count:]
            self._protocol.buffer_updated(count)

    def is_closing(self) -> bool:
        return self._connection.closing or self.is_close_pending

    def on_eof(self) -> None:
        if self.is_close_pending:
            return
        try:
            keep_open = self.context.run(self._protocol.eof_received)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self.fail(error, "Fatal error: protocol.eof_received() call failed.")
        else:
            if not (keep_open and self.can_half_close):
                self.close()

    def on_writability(self) -> None:
        if self._connection.writable:
            self.loop.call_soon(self._tell_of_writability, context=self.context)
        else:
            self._tell_of_writability()

    def _tell_of_writability(self) -> None:
        must_pause = not self._connection.writable
        if must_pause == self.is_told_to_pause or self._connection.closed:
            return
        self.is_told_to_pause = must_pause
        method = "pause_writing" if must_pause else "resume_writing"
        try:
            getattr(self._protocol, method)()
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:
            self._report(error, f"protocol.{method}() failed")
        if self.is_close_pending and not self.is_told_to_pause:
            self.close()

    def on_closed(self, error: BaseException | None) -> None:
        try:
            if self._is_connected:
                is_plain = not self.is_told_to_pause
                tell = self._protocol.connection_lost if is_plain else self._resume_and_lose
                call_with_in(self.context, tell, error)
        except Exception as failure:
            if self.on_error is None:
                raise
            self.on_error(failure)
        finally:
            if self.loop.transports.get(self._connection.fd) is self._transport:
                self.loop.transports.pop(self._connection.fd, None)
            self._connection.release_socket()
            after_close = self.after_close
            self.set_protocol(None)
            self._transport = self.after_close = self.on_error = None
            self.context = Context() if self.context else self.context  # It may lead back here.
            if after_close is not None:
                after_close()

    def _resume_and_lose(self, error: BaseException | None) -> None:
        try:
            if not self._connection.lost_output:
                self._protocol.resume_writing()  # The last bytes went as it closed.
        finally:
            self._protocol.connection_lost(error)

    def fail(self, error: BaseException, message: str) -> None:
        if self.on_error is not None:
            self.on_error(error)
        elif not isinstance(error, OSError):
            self._report(error, message)
        self._connection.abort(error)

    def _report(self, error: BaseException, message: str) -> None:
        self.loop.call_exception_handler(
            {
                "message": message,
                "exception": error,
                "transport": self._transport,
                "protocol": self._protocol,
            }
        )
