"""Slowing down for a task that swallows each cancellation, and waits again."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Any, Protocol

from .._compat.asyncio_tasks import awaited_future

# A loop that closes a list of things also waits in one place again and again, so this starts
# late and grows slowly.
_PROMPT_CANCELLATIONS = 32
_FIRST_DELAY = 0.001
_GROWTH = 1.05
_LONGEST_DELAY = 0.1
_MOST_STEPS = 100  # By then the delay is the longest, and the power must not overflow.


class Canceller(Protocol):
    def look_at(self, task: Any) -> None: ...


class Backoff:
    """One task under one cancelled scope. Loop thread only.

    Cancellations are counted by the place where the task waits. So one that has moved on, to
    its next `finally` for instance, is cancelled there at once.
    """

    def __init__(self, task: asyncio.Task[Any], canceller: Canceller) -> None:
        self._task = task
        self._loop = task.get_loop()
        self._canceller = canceller
        self._counts: Counter[object] = Counter()
        self._cancelled_at = self._loop.time()
        self._watch: tuple[asyncio.Future[Any], asyncio.TimerHandle] | None = None

    def defers(self, future: asyncio.Future[Any]) -> bool:
        """Whether to spare this wait for now. If so, the canceller is told when to look again."""
        self.stop()
        place, now = _place_of(self._task), self._loop.time()
        steps = self._counts[place] - _PROMPT_CANCELLATIONS
        if steps >= 0:
            # From the last cancellation, or a loop of short waits would never get one.
            delay = min(_FIRST_DELAY * _GROWTH ** min(steps, _MOST_STEPS), _LONGEST_DELAY)
            if now < (due := self._cancelled_at + delay):
                future.add_done_callback(self._look_again)  # It runs after the task's step.
                self._watch = future, self._loop.call_at(due, self._look_again)
                return True
        self._counts[place] += 1
        self._cancelled_at = now
        return False

    def stop(self) -> None:
        if self._watch is not None:
            (future, timer), self._watch = self._watch, None
            future.remove_done_callback(self._look_again)
            timer.cancel()

    def _look_again(self, _future: object = None) -> None:
        self.stop()
        self._canceller.look_at(self._task)


def _place_of(task: asyncio.Task[Any]) -> object:
    place = []
    awaited: Any = task.get_coro()
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        place.append((frame.f_code, frame.f_lasti))
        awaited = awaited.cr_await
    inner = awaited_future(task)
    if isinstance(inner, asyncio.Task):  # Which is what a cancellation goes to.
        frame = getattr(inner.get_coro(), "cr_frame", None)
        place.append((getattr(frame, "f_code", None), getattr(frame, "f_lasti", 0)))
    return tuple(place)
