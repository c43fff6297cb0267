"""Waking a loop that sleeps."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from .._locks import Lock


class Waker:
    """Wakes the loop only if it would oversleep, and at most once per sleep.

    Its lock guards everything that other threads hand to the loop. The loop looks for work,
    and says how long it will sleep, under that lock. So a producer either is seen, or
    compares its work with the very sleep that the loop is in.
    """

    __slots__ = ("lock", "sleeps_until", "unlock", "wake", "wakeups")

    def __init__(self, wake: Callable[[], None]) -> None:
        self.lock = Lock()
        self.unlock = self.lock.release  # Bound once, for the hottest paths.
        # Any thread, holding lock, which also keeps the selector from closing under wake().
        self.wake = wake
        self.sleeps_until = -inf  # Awake.
        self.wakeups = 0

    @property
    def asleep(self) -> bool:
        return self.sleeps_until != -inf

    def wake_by(self, deadline: float) -> None:
        """Holding the lock: see that the loop is awake at `deadline`, which is -inf for now."""
        if deadline < self.sleeps_until:
            self.wake()  # First: a Ctrl-C in between must not leave it asleep but marked awake.
            self.sleeps_until = -inf
            self.wakeups += 1
