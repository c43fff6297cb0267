"""Waking a loop that sleeps."""

from __future__ import annotations

from collections.abc import Callable
from math import inf

from .._locks import Lock, is_interpreted

_IS_INTERPRETED = is_interpreted(lambda: None)


class Waker:
    """Wakes the loop only if it would oversleep, and at most once per sleep.

    A producer hands its work over, and then calls wake_by(). The loop calls begin_sleep(), and
    then looks for work. Both calls pass through one mutex. So a producer either is seen, or
    compares its work with the very sleep that the loop is in.
    """

    __slots__ = ("_mutex", "_wake", "is_disowned", "lock", "sleeps_until", "wakeups")

    _mutex: Lock

    def __init__(self, wake: Callable[[], object]) -> None:
        self.lock = Lock()
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, under which no Python code runs.
            setattr(self, "_mutex", self.lock)  # noqa: B010
        # Any thread, holding lock, which keeps the selector from closing under this call.
        self._wake = wake
        # Any thread, holding _mutex.
        self.sleeps_until = -inf  # Awake.
        self.wakeups = 0
        self.is_disowned = False  # Set only in a forked child, before it has other threads.

    @property
    def asleep(self) -> bool:
        return self.sleeps_until != -inf

    def begin_sleep(self, until: float) -> None:
        with self._mutex:
            self.sleeps_until = until

    def end_sleep(self) -> bool:
        """Return whether a producer ended it."""
        with self._mutex:
            was_woken = self.sleeps_until == -inf
            self.sleeps_until = -inf
        return was_woken

    def wake_by(self, deadline: float) -> None:
        """See that the loop is awake at `deadline`, which is -inf for now."""
        if self.is_disowned:
            return
        try:
            with self._mutex:
                if deadline >= self.sleeps_until:
                    return
                self.sleeps_until = -inf
                self.wakeups += 1
            self._interrupt_selector()
        except BaseException:  # A Ctrl-C must not leave the loop asleep, but marked awake.
            self._interrupt_selector()
            raise

    def _interrupt_selector(self) -> None:
        self.lock.acquire_on_read  # noqa: B018 (on 3.14, `with` would cost a Python call)
        try:
            self._wake()
        finally:
            self.lock.release()

    def disown(self) -> None:
        """In a forked child. The selector is the parent's too, and a C mutex may stay held."""
        self.lock.renew()
        self.is_disowned = True

    def redirect(self, wake: Callable[[], object]) -> None:
        """Once this returns, the old selector may be closed."""
        with self.lock:
            self._wake = wake
