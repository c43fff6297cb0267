"""What a TCP stream's calls do to its connection, between their waits.

The socket is read only while a `receive` waits. So an idle stream's input stays in the kernel,
where a pool such as httpcore's looks for it, and at most one read is ever held here.
"""

from __future__ import annotations

import sys
from asyncio import Future
from collections.abc import Awaitable
from typing import Any

import anyio

from ..._compat.asyncio import running_loop
from ..._socket.connection import Connection
from ..._socket.reader import BY_SETUP, BY_USER
from ..._socket.receiver import Receiver
from ..._tasks.checkpoints import cancel_shielded_checkpoint, checkpoint


class StreamIO(Receiver):
    """Loop thread only, unless it says otherwise.

    It does not refer to its stream, so a stream that nobody closed can still be collected.
    """

    def __init__(self, loop: Any, connection: Connection) -> None:
        # Set once, so any thread may read them.
        self.loop = loop
        self.connection = connection

        self.is_closed = False  # By the program. Any thread may read it.
        self._input = b""
        self._taken = 0  # Of that. It belongs to the one task that is receiving, on any thread.
        self._is_receiving = self._is_sending = self._has_got_eof = self._has_sent_eof = False
        self._input_waiter: Future[None] | None = None
        self._drain_waiter: Future[None] | None = None
        connection.receiver = self
        connection.high_water = sys.maxsize  # The limit is one send at a time.
        connection.set_paused(BY_USER, True)
        connection.set_paused(BY_SETUP, False)

    def is_on_own_loop(self) -> bool:
        """From any thread."""
        return running_loop() is self.loop

    # ---- Receiving ----

    def begin_receive(self) -> Awaitable[None]:
        """Await this, and then call end_receive() whatever happens."""
        if self._is_receiving:
            raise anyio.BusyResourceError("reading from")
        self._is_receiving = True
        self._drop_if_taken()
        if self._input or self._has_got_eof or self.connection.closed:
            return checkpoint()
        self._input_waiter = Future()
        self.connection.set_paused(BY_USER, False)
        return self._input_waiter

    def end_receive(self) -> None:
        self._is_receiving = False
        if self._input_waiter is not None:  # It was cancelled, or its loop has closed.
            self._input_waiter = None
            self._stop_reading()

    def take(self, max_bytes: int) -> bytes:
        data = self.peek(max_bytes)
        self.skip(len(data))
        self._drop_if_taken()
        return data

    def peek(self, max_bytes: int) -> bytes:
        if not self._input:
            if self._has_got_eof and self.connection.error is None and not self.is_closed:
                raise anyio.EndOfStream
            self._raise_for_ending()
        if not self._taken and len(self._input) <= max_bytes:
            return self._input
        return self._input[self._taken : self._taken + min(max_bytes, len(self._input))]

    def has_unreceived(self) -> bool:
        """From any thread, which cannot look at the bytes and so assumes that there are some."""
        if not self.is_on_own_loop():
            return True
        return self._taken < len(self._input) or self.connection.reader.unread is not None

    def skip(self, count: int) -> None:
        """From the thread of the task that got them from peek()."""
        self._taken += count

    def _drop_if_taken(self) -> None:
        if self._taken >= len(self._input):
            self._input, self._taken = b"", 0

    def on_data(self, data: Any) -> None:
        self._input = data
        self._stop_reading()
        self.connection.turn.expect_reply()

    def on_eof(self) -> None:
        self._has_got_eof = True
        self._stop_reading()

    def _stop_reading(self) -> None:
        waiter, self._input_waiter = self._input_waiter, None
        self.connection.set_paused(BY_USER, True)
        _wake(waiter)

    # ---- Sending ----

    def begin_send(self) -> None:
        if self._is_sending:
            raise anyio.BusyResourceError("writing to")
        self._is_sending = True

    def end_send(self) -> None:
        self._is_sending = False

    def write(self, item: Any) -> Awaitable[None]:
        """Queue it. By the end of the wait that this returns, the kernel has been offered it."""
        if type(item) is not bytes:
            item = _copy_of(item)
        self.require_open()
        if self._has_sent_eof:
            raise RuntimeError("cannot send after send_eof()")
        self.connection.write(item)
        self.connection.flush()
        return cancel_shielded_checkpoint()

    def is_all_sent(self) -> bool:
        return not (self.connection.writer.has_unsent() or self.connection.lost_output)

    def drained(self) -> Awaitable[None]:
        """Await this, and then call require_open(). A cancelled wait leaves the bytes queued."""
        self.require_open()
        self._drain_waiter = Future()
        self.connection.report_drain()
        return self._drain_waiter

    def on_drained(self) -> None:
        waiter, self._drain_waiter = self._drain_waiter, None
        _wake(waiter)

    def send_eof(self) -> None:
        self._has_sent_eof = True
        self.connection.shutdown_output()

    # ---- Ending ----

    def require_open(self) -> None:
        """From any thread."""
        if self.connection.closing:
            self._raise_for_ending()

    def _raise_for_ending(self) -> None:
        if self.is_closed:
            raise anyio.ClosedResourceError
        if self.connection.error is None:
            raise anyio.BrokenResourceError("the stream's loop has shut down")
        raise anyio.BrokenResourceError from self.connection.error

    def close(self) -> None:
        self.is_closed = True
        self._input, self._taken = b"", 0
        self.connection.abort()
        self.connection.release_socket()
        self.on_closed(None)

    def on_loop_closing(self) -> bool:
        self.connection.abort()
        return True

    def on_closed(self, error: BaseException | None) -> None:
        self._stop_reading()
        self.on_drained()


def _wake(waiter: Any) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)


def _copy_of(item: Any) -> bytes:
    """A cancelled send returns to its caller while the bytes are still queued."""
    if not isinstance(item, bytes | bytearray | memoryview):
        raise TypeError(f"a socket stream sends bytes, not {type(item).__name__}: encode it first")
    return bytes(item)
