"""Checkpoints, sleep and time, for a task on a loop that has our backend.

What these return must not become a task's own coroutine: `python -m asyncio ps` can read only
Python's. anyio's public functions await them in coroutines of their own.
"""

from __future__ import annotations

from asyncio import Future
from collections.abc import Awaitable
from math import inf
from typing import Any

from .._bridge.waiter import checkpoint_under
from .._turn.deadlines import Deadline
from .tree import LoopTasks, Node, current_node, running_tasks


def require_tasks() -> LoopTasks:
    tasks = running_tasks()
    if tasks is None:
        raise RuntimeError("loopgroup's anyio backend was called outside a loop of loopgroup's")
    return tasks


def current_time() -> float:
    return require_tasks().callbacks.now()


def checkpoint() -> Awaitable[None]:
    """A cancellation that applies is in the loop's queue ahead of the task's next step."""
    return checkpoint_under(False)


class _NoWait:
    def __await__(self) -> Any:
        return iter(())


NO_WAIT = _NoWait()


def checkpoint_if_cancelled() -> Awaitable[None]:
    node = current_node(require_tasks())
    return _await_cancellation() if node is not None and node.is_cancelled else NO_WAIT


async def _await_cancellation() -> None:
    node = current_node(require_tasks())
    while node is not None and node.is_cancelled:  # A shield may go up meanwhile.
        await checkpoint()


class ShieldedYield:
    """One yield that only Task.cancel() can interrupt. It is cheaper than a scope."""

    __slots__ = ("has_yielded", "node")

    node: Node | None  # The task's innermost.
    has_yielded: bool

    def __await__(self) -> Any:
        return self

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> None:
        if self.has_yielded:
            self._lower_shield()
            raise StopIteration
        self.has_yielded = True
        if self.node is not None:
            self.node.is_yielding = True

    def throw(self, error: Any, *_older_form: object) -> None:
        self.close()
        try:
            raise error
        finally:
            error = None  # Its traceback has this frame.

    def close(self) -> None:
        self._lower_shield()
        self.undo()

    def undo(self) -> None:
        """Called if it is interrupted."""

    def _lower_shield(self) -> None:
        node = self.node
        if node is not None:
            node.is_yielding = False
            if node.cancellation is not None:
                node.cancellation.look_at(node.task)


def cancel_shielded_checkpoint() -> Awaitable[None]:
    shielded = ShieldedYield.__new__(ShieldedYield)
    shielded.node, shielded.has_yielded = current_node(require_tasks()), False
    return shielded


class _Alarm(Deadline):
    __slots__ = ("future",)

    future: Any

    def run(self) -> None:
        if not self.future.done():
            self.future.set_result(None)


def sleep(delay: float) -> Awaitable[None]:
    return checkpoint() if delay <= 0 else _sleep(delay)


def _set_alarm(tasks: LoopTasks, delay: float) -> _Alarm:
    alarm = _Alarm.__new__(_Alarm)
    alarm.future, alarm.place = Future(), -1
    if delay != inf:
        tasks.deadlines.add(alarm, tasks.callbacks.now() + delay)
    return alarm


async def _sleep(delay: float) -> None:
    tasks = require_tasks()
    alarm = _set_alarm(tasks, delay)
    try:
        await alarm.future
    finally:
        tasks.deadlines.discard(alarm)


def current_effective_deadline() -> float:
    node = current_node(require_tasks())
    if node is not None and node.is_cancelled:
        return -inf
    deadline = inf
    while node is not None:
        deadline = min(deadline, node.expires)
        node = None if node.is_shield else node.parent
    return deadline
