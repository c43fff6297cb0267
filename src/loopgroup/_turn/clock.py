"""What a loop needs from a clock that is moved by hand."""

from collections.abc import Callable
from typing import Protocol

from .._locks import Lock


class Driven(Protocol):
    """Something whose deadlines follow the clock. Any thread may call these."""

    def clock_moved(self) -> None: ...

    def when_settled(self, report: Callable[[int, float], None]) -> None:
        """Once idle, call `report(a count that grows with each event, next deadline)`."""


class ManualTime:
    """The time, and who follows it. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = Lock()
        # Any thread, holding _lock.
        self._now = 0.0
        self._driven: set[Driven] = set()

    def now(self) -> float:
        with self._lock:
            return self._now

    def move_to(self, time: float) -> None:
        with self._lock:
            self._now = max(self._now, time)
        for one in self.followers():
            one.clock_moved()

    def followers(self) -> set[Driven]:
        with self._lock:
            return set(self._driven)

    def attach(self, driven: Driven) -> None:
        with self._lock:
            self._driven.add(driven)

    def detach(self, driven: Driven) -> None:
        with self._lock:
            self._driven.discard(driven)


class Clock:
    """What a group takes as its `clock`."""

    def __init__(self, time: ManualTime) -> None:
        self._time = time


def time_of(clock: Clock | None) -> ManualTime | None:
    if clock is not None and not isinstance(clock, Clock):
        raise TypeError(f"clock must be a loopgroup.testing.ManualClock, not {clock!r}")
    return None if clock is None else clock._time
