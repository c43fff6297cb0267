"""Holding back the channel whose input feeds a burst, while one of our own loops catches up."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol

from .._locks import Lock

# One read has at most this many bytes, and each of them may become an item.
_MOST_ALLOWED = 256 * 1024


class Feeder(Protocol):
    """A channel. Any thread may call these."""

    @property
    def bytes_read(self) -> int: ...

    def is_forked(self) -> bool: ...

    def hold(self, lag: Lag) -> None:
        """Stop input until `lag` is over, which it may be already."""

    def follow_holds(self) -> None:
        """A lag is over."""


# The channel whose input the current code is handling. Jobs and tasks inherit it, so it is weak.
FEEDER: ContextVar[weakref.ref[Feeder] | None] = ContextVar("loopgroup.feeder", default=None)

# By the id of each task that waits to send on another loop's channel: whether that loop is what it
# waits for. Any thread, through single calls, which are atomic.
waiting_senders: dict[int, Callable[[], bool]] = {}


def mark_feeder(feeder: Feeder) -> None:
    FEEDER.set(weakref.ref(feeder))


def current_feeder() -> Feeder | None:
    known = FEEDER.get()
    feeder = None if known is None else known()
    return None if feeder is None or feeder.is_forked() else feeder


class Lag:
    """One spell of being behind, and the channels that wait for its end. Any thread.

    `look` is for a lag whose end may go unannounced: the channels' loops call it now and then.
    """

    def __init__(self, look: Callable[[], None] | None = None) -> None:
        self.look = look
        self._lock = Lock()
        # Any thread, holding _lock. The last two may be read without it, as a snapshot.
        self._feeders: set[Feeder] = set()
        self.is_over = False
        # How many items may go beyond the usual bound, since a pause cannot stop code that is in
        # the middle of splitting what it has read.
        self.allowance = 0

    def add(self, feeder: Feeder) -> bool:
        """If this returns True, call `feeder.hold()`, outside any lock."""
        with self._lock:
            if self.is_over or feeder in self._feeders:
                return False
            self._feeders.add(feeder)
            self.allowance = min(self.allowance + feeder.bytes_read, _MOST_ALLOWED)
            return True

    def end(self) -> None:
        """Outside any lock, since it wakes loops."""
        with self._lock:
            self.is_over = True
            feeders, self._feeders = self._feeders, set()
        for feeder in feeders:
            feeder.follow_holds()
