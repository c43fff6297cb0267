"""The deadlines of cancel scopes and sleeps, most of which are withdrawn before they are due.

They are not asyncio's timers: there is no handle, context or dead entry for each. An entry
knows its place in the heap, so adding and removing one take a few comparisons of C doubles.
"""

from __future__ import annotations

from math import inf
from typing import Any

from .callbacks import Runnable, TimerHeap


class Deadline(Runnable):
    """When it is due, it leaves the heap and joins the turn's batch. Loop thread only."""

    __slots__ = ("place", "rank", "timer_rank", "when")

    when: float
    rank: int
    timer_rank: int  # What a timer would have had.
    place: int  # -1 once it has left the heap.


class Deadlines:
    """A binary heap, by time and then by arrival. Loop thread only."""

    __slots__ = ("_heap", "_next_rank", "_timers")

    def __init__(self, timers: TimerHeap) -> None:
        self._timers = timers
        self._heap: list[Deadline] = []
        self._next_rank = 0

    def is_empty(self) -> bool:
        return not self._heap

    def earliest(self) -> float:
        return self._at(0).when if self._heap else inf

    def add(self, deadline: Deadline, when: float) -> None:
        deadline.when, deadline.rank = when, self._next_rank
        deadline.timer_rank = self._timers.next_rank
        self._next_rank += 1
        self._heap.append(deadline)
        self._settle(deadline, len(self._heap) - 1)

    def discard(self, deadline: Deadline) -> None:
        place, deadline.place = deadline.place, -1
        if place >= 0:
            last = self._heap.pop()
            if last is not deadline:
                self._settle(last, place)

    def pop_due(self, now: float, due: list[Any]) -> None:
        """Add those that are due to `due`, in one order with the timers."""
        while self._heap and self._at(0).when <= now:
            first = self._at(0)
            self._timers.pop_before(first.when, first.timer_rank, due)
            self.discard(first)
            due.append(first)

    def clear(self) -> None:
        while self._heap:
            self.discard(self._at(len(self._heap) - 1))

    def _settle(self, deadline: Deadline, place: int) -> None:
        """Put it in the hole at `place`, or as far above or below as its time asks for."""
        while place and _precedes(deadline, self._at((place - 1) >> 1)):
            self._put(self._at((place - 1) >> 1), place)
            place = (place - 1) >> 1
        size = len(self._heap)
        while 2 * place + 1 < size:
            child = 2 * place + 1
            if child + 1 < size and _precedes(self._at(child + 1), self._at(child)):
                child += 1
            if _precedes(deadline, self._at(child)):
                break
            self._put(self._at(child), place)
            place = child
        self._put(deadline, place)

    def _at(self, place: int) -> Deadline:
        return self._heap[place]

    def _put(self, deadline: Deadline, place: int) -> None:
        self._heap[place] = deadline
        deadline.place = place


def _precedes(one: Deadline, other: Deadline) -> bool:
    return one.when < other.when or (one.when == other.when and one.rank < other.rank)
