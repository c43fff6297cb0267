"""The one measure of a peer's progress, for closes, lingering, relays and idle timeouts."""

from __future__ import annotations

from collections.abc import Callable


class Progress:
    """When a count of the peer's bytes last changed. One loop's thread only, by its clock.

    The kernel does not announce that its queue has shrunk, so the owner has to look from time to
    time. The first look only takes a reading: until then the kernel may have been filling the
    peer's buffer, which says nothing of the peer.
    """

    __slots__ = ("count", "made_at", "measure")

    def __init__(self, measure: Callable[[], int], now: float) -> None:
        self.measure = measure
        self.count: int | None = None
        self.made_at = now

    def look(self, now: float, noise: int = 0) -> float:
        """Return for how long the peer has taken no more than `noise` bytes."""
        count = self.measure()
        if self.count is None:
            self.count = count
        elif abs(count - self.count) > noise:
            self.count, self.made_at = count, now
        return now - self.made_at
