"""Compiled forms of the loop's methods that libraries call for each request."""

from __future__ import annotations

from asyncio import Future, Task
from collections.abc import Coroutine
from typing import Any

from .._turn.turn import Turn


class Shortcuts:
    """Bound to the loop's instance, they hide its class's. Any thread may call them."""

    __slots__ = ("_loop", "_turn", "makes_tasks")

    def __init__(self, loop: Any, turn: Turn) -> None:
        self._loop, self._turn = loop, turn
        self.makes_tasks = True  # Until the loop closes, and unless it has a task factory.

    def is_running(self) -> bool:
        return self._turn.is_running

    def create_future(self) -> Future[Any]:
        return Future(loop=self._loop)

    def create_task(self, coro: Coroutine[Any, Any, Any], **options: Any) -> Any:
        if not self.makes_tasks:
            return type(self._loop).create_task(self._loop, coro, **options)
        if options:
            return Task(coro, loop=self._loop, **options)
        return Task(coro, loop=self._loop)  # Which copies no dict.
