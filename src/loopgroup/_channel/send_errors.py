"""Errors of sends that had to wait in the outbox, kept for their senders."""

from __future__ import annotations

import asyncio
from typing import Any

from .. import _trio as trio
from .._bridge.waiter import in_trio
from .._locks import Lock


def current_sender() -> Any:
    """The calling task's coroutine, which under either library shows whether it has ended."""
    if in_trio():
        return trio.lowlevel.current_task().coro
    task = asyncio.current_task()
    return None if task is None else task.get_coro()


class SendErrors:
    """Any thread. It keeps each task's first, and few enough that they are no burden."""

    _MOST = 64

    def __init__(self) -> None:
        self._lock = Lock()
        self._errors: dict[Any, Exception] = {}  # Holding _lock.

    def add(self, sender: Any, error: Exception) -> bool:
        with self._lock:
            has_room = len(self._errors) < self._MOST
            if has_room:
                self._errors.setdefault(sender, error)
        return has_room

    def has_callers(self) -> bool:
        with self._lock:
            return current_sender() in self._errors

    def raise_for_caller(self, *, or_for_ended: bool) -> None:
        """Raise the calling task's own; or else perhaps that of a task which cannot call again."""
        caller = current_sender()
        with self._lock:
            ended = [task for task in self._errors if getattr(task, "cr_frame", None) is None]
            error = self._errors.pop(caller, None)
            if error is None and or_for_ended and ended:
                error = self._errors.pop(ended[0])
        try:
            if error is not None:
                raise error
        finally:
            del error  # Its traceback leads to this frame.

    def take_all(self) -> list[Exception]:
        with self._lock:
            errors, self._errors = self._errors, {}
        return list(errors.values())
