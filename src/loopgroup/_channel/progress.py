"""When a connection last made progress, and the timeout of its close. Loop thread only."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from math import inf

from .._turn.callbacks import Callbacks, TimerHandle
from .writer import Writer

CLOSE_TIMEOUT = 10.0
# The kernel does not announce that its queue has shrunk, so it is asked this often a timeout.
_LOOKS = 16


class Activity:
    """Times on the loop's clock. Only a connection that someone has asked about keeps them."""

    __slots__ = ("_delivered", "_last_send", "_writer", "last_read")

    def __init__(self, now: float, writer: Writer) -> None:
        self._writer = writer
        self.last_read = self._last_send = now
        self._delivered = writer.delivered()  # At the last look.

    def note_send(self, now: float) -> None:
        self._last_send = now
        if self._writer.is_stalled:
            self._delivered = self._writer.delivered()

    def shift(self, seconds: float) -> None:
        self.last_read += seconds
        self._last_send += seconds

    def idle_times(self, now: float, is_reading: bool) -> tuple[float, float]:
        delivered = self._writer.delivered()
        # With its queue empty, the kernel has only passed on what was noted when it was sent.
        if delivered != self._delivered and delivered != self._writer.sent:
            self._last_send = now
        self._delivered = delivered
        return now - self.last_read if is_reading else 0.0, now - self._last_send


class CloseTimer:
    """Calls `on_expiry(error)` at a deadline, or once the peer takes nothing for too long."""

    def __init__(
        self,
        callbacks: Callbacks,
        writer: Writer,
        on_expiry: Callable[[TimeoutError], None],
    ) -> None:
        self._callbacks = callbacks
        self._writer = writer
        self._on_expiry = on_expiry
        self._deadline = self._timeout = self._stall_limit = inf
        self._progressed_at = callbacks.now()
        self._count: int | None = None
        self._timer: TimerHandle | None = None

    def tighten(self, timeout: float, stall_limit: float) -> None:
        deadline = self._callbacks.now() + timeout
        if deadline < self._deadline:
            self._deadline, self._timeout = deadline, timeout
        self._stall_limit = min(self._stall_limit, stall_limit)
        self._arm()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _arm(self) -> None:
        self.cancel()
        next_look = self._callbacks.now() + self._stall_limit / _LOOKS
        when = min(self._deadline, self._progressed_at + self._stall_limit, next_look)
        self._timer = self._callbacks.call_at(when, self._look, context=Context())

    def _look(self) -> None:
        now, count = self._callbacks.now(), self._writer.delivered()
        # The first look only takes a reading: until then the kernel is filling the peer's
        # buffer, which says nothing of the peer. A late one cannot tell, so it starts again.
        is_late = now - self._progressed_at >= self._stall_limit > 0
        if count != self._count and (self._count is not None or is_late):
            self._progressed_at = now
        self._count = count
        if now >= self._deadline:
            reason = f"the peer did not take the last bytes within {self._timeout:g} s"
        elif now >= self._progressed_at + self._stall_limit:
            reason = f"the peer took none of the last bytes for {self._stall_limit:g} s"
        else:
            return self._arm()
        self._on_expiry(TimeoutError(reason))
