"""When a connection last made progress. Loop thread only."""

from __future__ import annotations

from .writer import Writer


class Activity:
    """Times on the loop's clock. Only a connection that someone has asked about keeps them."""

    __slots__ = ("_delivered", "_last_send", "_was_queued", "_writer", "last_read")

    def __init__(self, now: float, writer: Writer) -> None:
        self._writer = writer
        self.last_read = self._last_send = now
        self._delivered = writer.delivered()  # At the last look.
        self._was_queued = False  # Whether any was then waiting for the peer.

    def note_send(self, now: float) -> None:
        self._last_send = now
        if self._writer.is_stalled:
            self._delivered = self._writer.delivered()

    def shift(self, seconds: float) -> None:
        self.last_read += seconds
        self._last_send += seconds

    def idle_times(self, now: float, is_reading: bool) -> tuple[float, float]:
        delivered = self._writer.delivered()
        # If nothing has waited, the kernel has only passed on what was noted when it was sent.
        queued = self._writer.sent - delivered
        if delivered != self._delivered and (queued or self._was_queued):
            self._last_send = now
        self._delivered, self._was_queued = delivered, queued > 0
        return now - self.last_read if is_reading else 0.0, now - self._last_send
