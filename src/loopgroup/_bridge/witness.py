"""A record of the mistakes that a program survives, for a test runner to hold against a test."""

from __future__ import annotations

import traceback
import weakref
from typing import Any

from .._locks import global_lock
from .future import Failure

_MOST_KEPT = 20  # Different problems, for one test.

_lock = global_lock()


class Witness:
    """Hears from every group while it is open. Of several, only the newest does."""

    def __init__(self) -> None:
        # Any thread, holding _lock.
        self._problems: dict[str, None] = {}
        self._failures: weakref.WeakSet[Failure] = weakref.WeakSet()
        with _lock:
            _witnesses.append(self)

    def close(self) -> None:
        with _lock:
            _witnesses.remove(self)

    def note_unseen_futures(self) -> None:
        """Futures that are still held have had their chance, and will not be reported again."""
        with _lock:
            unseen = [failure for failure in self._failures if not failure.seen]
            self._failures.clear()
        for failure in unseen:
            failure.seen = True
            _note(f"Nobody looked at a future's failure: {_describe(failure.error)}")

    def take_problems(self) -> list[str]:
        with _lock:
            problems, self._problems = self._problems, {}
        return list(problems)


_witnesses: list[Witness] = []  # Any thread, holding _lock. Its length may be read without.


def note_future(failure: Failure) -> None:
    with _lock:
        if _witnesses:
            _witnesses[-1]._failures.add(failure)


def note_unhandled(context: dict[str, Any]) -> None:
    """`context` is an exception handler's, and the program has set none of its own."""
    if _witnesses:
        error = context.get("exception")
        cause = f": {_describe(error)}" if isinstance(error, BaseException) else ""
        _note(f"{context.get('message')}{cause}")


def note_wrong_thread(call: str, file: str, line: int) -> None:
    place = f", at {file}:{line}" if file else ""
    _note(f"Non-thread-safe call: {call} was made from another thread{place}")


def _note(problem: str) -> None:
    with _lock:
        if _witnesses and len(_witnesses[-1]._problems) < _MOST_KEPT:
            _witnesses[-1]._problems[problem] = None


def _describe(error: BaseException) -> str:
    text = traceback.format_exception_only(error)[0].strip()  # It survives a broken __str__.
    places = list(traceback.walk_tb(error.__traceback__))
    if not places:
        return text
    frame, line = places[-1]
    return f"{text}, at {frame.f_code.co_filename}:{line}"
