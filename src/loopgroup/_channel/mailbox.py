"""How other threads reach a channel's loop, whichever loop that is by then."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .._locks import Lock
from .._turn.turn import Turn
from .pipeline import Pipeline


class Mailbox:
    """Calls wait here, and the loop gets only a reminder of each.

    That keeps them in order even if the channel moves between two of them.
    """

    __slots__ = ("_errands", "_lock", "_pipeline", "_turn")

    def __init__(self, turn: Turn, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._lock = Lock()
        # Any thread, holding _lock. `_turn` may be read without it, as a snapshot.
        self._turn = turn
        self._errands: deque[tuple[Callable[..., object], tuple[Any, ...]]] | None = None

    def _on_loop(self, fn: Callable[..., object], *args: Any) -> bool:
        """Call `fn` on the loop: now, if this is it. False if that loop has ended."""
        if not self._pipeline._is_owner():
            return self._post(fn, *args)
        fn(*args)
        return True

    def _post(self, fn: Callable[..., object], *args: Any) -> bool:
        with self._lock:
            if self._errands is None:
                self._errands = deque()
            self._errands.append((fn, args))
            if self._turn.jobs.post(self._run_errand):
                return True
            self._errands.pop()
            return False

    def _run_errand(self) -> None:
        with self._lock:
            if not self._pipeline._is_owner() or not self._errands:
                return
            fn, args = self._errands.popleft()
        fn(*args)

    def _catch_up(self) -> None:
        """After a move: the reminders went to the old loop, and nothing may overtake them."""
        with self._lock:
            waiting = len(self._errands or ())
        for _ in range(waiting):
            self._run_errand()
