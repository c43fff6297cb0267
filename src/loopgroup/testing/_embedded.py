"""A channel with no thread and no socket."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Coroutine
from contextvars import Context, copy_context
from typing import Any

import anyio

from .._channel.channel import Channel
from .._channel.core import Core
from .._checks import require_seconds
from .._loop.rejection import reject
from .._pipeline.handler import ChannelHandler
from .._socket.connection import Connection
from .._socket.states import Input, Output
from .._turn.executor import EventExecutor
from .._turn.turn import Turn

_EOF = object()


class _Nowhere:
    """A selector and a socket on which nothing ever happens."""

    name = "embedded"
    waited = 0.0
    interrupted = False

    def fileno(self) -> int:
        return 2**31 - 1  # No descriptor's.

    def exchange(self, *args: Any) -> list[Any]:
        return []

    def recv(self, limit: int) -> bytes:
        return b""

    def _nothing(self, *args: Any) -> None:
        pass

    watch = send = wake = close = shutdown = setsockopt = _nothing


class _Loopback(Connection):
    """Flushed messages, of any type, go to a queue. Incoming ones wait while reading is paused."""

    def __init__(self, turn: Turn, nowhere: Any) -> None:
        super().__init__(turn, nowhere, (None, None))
        self.incoming: deque[Any] = deque()
        self.sent: deque[Any] = deque()
        self._unflushed: list[Any] = []

    def write(self, data: Any) -> None:
        self._unflushed.append(data)
        is_bytes = isinstance(data, bytes | bytearray | memoryview)
        super().write(data if is_bytes else b"?")  # For the water marks.

    def flush(self) -> None:
        if self.output is Output.OPEN:
            self.sent += self._unflushed
        self._unflushed.clear()
        self.writer.outbound.flush()
        while self.writer.next_payload() is not None:
            self.note_sent(self.writer.outbound.offered)

    def feed(self) -> bool:
        if not self.incoming or self.closing or not self.reader.is_wanted() or self.has_input():
            return False
        message = self.incoming.popleft()
        if message is _EOF:
            self.incoming.clear()
            self.collect(b"")
        elif self.input is Input.OPEN:
            self.reader.add(message, False)
        self.run_soon()
        return True


class _Core(Core):
    """What passes every handler is kept for the test."""

    def __init__(self, connection: Connection) -> None:
        super().__init__(connection, copy_context())
        self.is_marked = True  # So that it is never held back: nothing would run it again.
        self.received: deque[Any] = deque()
        self.failures: deque[BaseException] = deque()

    def keep(self, message: Any) -> None:
        self.received.append(message)

    def report(self, error: BaseException) -> None:
        self.failures.append(error)


class _NoLibrary:
    open_scope = anyio.CancelScope

    def ensure_started(self) -> None:
        pass

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> None:
        coroutine.close()
        raise TypeError("an EmbeddedChannel runs plain functions only: test async work on a group")


class EmbeddedChannel(Channel):
    """A real pipeline between two queues, run by the calling thread. It starts active.

    Each call below runs whatever is pending, then raises the first exception that fell off
    the end of the pipeline. As on a socket, such an exception closes the channel.
    """

    def __init__(self, *handlers: ChannelHandler) -> None:
        self._time = 0.0
        nowhere: Any = _Nowhere()
        turn = self._turn = Turn("embedded", lambda: nowhere, manual_now=lambda: self._time)
        turn.stopping = True  # Never sleep.
        turn.handle = EventExecutor(turn, 0, reject)
        turn.jobs.thread_id = threading.get_ident()
        turn.jobs.report = lambda context: self._failures.append(context["exception"])
        turn.jobs.library = _NoLibrary()
        self._loopback = _Loopback(turn, nowhere)
        core = _Core(self._loopback)
        self._received, self._failures = core.received, core.failures
        super().__init__(core)
        core.start(lambda channel: channel.pipeline.add_last(*handlers), self)
        self.run_pending()

    def write_inbound(self, *messages: Any) -> bool:
        """Have each message arrive as one read. Return whether any can now be read."""
        self._loopback.incoming += messages
        self.run_pending()
        return bool(self._received)

    def write_outbound(self, *messages: Any) -> bool:
        """Write the messages and flush. Return whether any can now be read."""
        for message in messages:
            self.write(message)
        self.flush()
        self.run_pending()
        return bool(self._loopback.sent)

    def read_inbound(self) -> Any:
        """The oldest message that reached the end of the pipeline, or None."""
        self.run_pending()
        return self._received.popleft() if self._received else None

    def read_outbound(self) -> Any:
        """The oldest message that was flushed towards the socket, or None."""
        self.run_pending()
        return self._loopback.sent.popleft() if self._loopback.sent else None

    def end_input(self) -> None:
        """Have the peer send EOF."""
        self._loopback.incoming.append(_EOF)
        self.run_pending()

    def advance(self, seconds: float) -> None:
        """Move this channel's clock forward, running each timer at its deadline."""
        require_seconds(seconds, "seconds")
        target = self._time + seconds
        self.run_pending()
        while (deadline := self._turn.next_deadline()) <= target:
            self._time = max(self._time, deadline)
            self.run_pending()
        self._time = target

    def run_pending(self) -> None:
        turn = self._turn
        turn.run_once()
        while turn.callbacks.ready or turn.jobs.is_runnable() or self._loopback.feed():
            turn.run_once()
        if self._failures:
            raise self._failures.popleft()

    def finish(self) -> bool:
        """Close the channel and cancel its timers. Return whether any message is left to read."""
        self.close()
        self._turn.jobs.cancel_timed()
        self.run_pending()
        return bool(self._received or self._loopback.sent)
