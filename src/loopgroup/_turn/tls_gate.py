"""Keeping loops that work through many small TLS records from trading the GIL at each one.

`ssl` releases the GIL for every record. If another loop is waiting for it, each release wakes
that loop, and soon puts one of the two back to sleep, which costs more than the record did.
So such loops run their callbacks one loop at a time, while the others make their system calls.
"""

from __future__ import annotations

import os
import threading

from .._clock import monotonic
from .._locks import gil_is_on

_FEWEST_RECORDS = 8
# Seconds. A holder may be blocked, so nobody waits for one that has been at it this long.
_LONGEST_HOLD = 0.003
# Steps that take this long may be doing real work without the GIL, which should overlap.
_SLOW_STEP = 100e-6
_MOST_SKIPPED = 255


class _Shared:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        # A stock lock will do: no wait for it is unbounded, so nothing hangs if it stays held.
        self.lock = threading.Lock()
        self.taken_at = 0.0  # Written holding lock, and read without it, as a hint.


_shared = _Shared()
os.register_at_fork(after_in_child=_shared.renew)


class TlsGate:
    """One loop's side of it. Loop thread only. `steps` is always the loop's count so far."""

    __slots__ = ("_held", "_next_skip", "_steps_before", "_to_skip", "small_records")

    def __init__(self) -> None:
        self.small_records = 0  # How many sockets brought some, in the last select.
        self._held: threading.Lock | None = None
        self._steps_before = 0
        self._to_skip = 0
        self._next_skip = 0  # It grows while steps stay slow, so a single pause skips nothing.

    def enter(self, steps: int) -> None:
        if self.small_records < _FEWEST_RECORDS or not gil_is_on():
            return
        if self._to_skip:
            self._to_skip -= 1
        elif _shared.lock.acquire(timeout=max(_shared.taken_at + _LONGEST_HOLD - monotonic(), 0)):
            self._held, self._steps_before = _shared.lock, steps
            _shared.taken_at = monotonic()

    def leave(self, steps: int) -> None:
        if self._held is None:
            return
        held, self._held = self._held, None
        took = monotonic() - _shared.taken_at
        held.release()
        if took <= _SLOW_STEP * (steps - self._steps_before):
            self._next_skip = 0
        else:
            self._to_skip = self._next_skip
            self._next_skip = min(2 * self._next_skip + 1, _MOST_SKIPPED)

    def end_batch(self, steps: int) -> None:
        self.small_records = 0
        self.leave(steps)
