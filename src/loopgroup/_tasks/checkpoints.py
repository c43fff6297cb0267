"""Checkpoints, sleep and time, for a task on a loop that has our backend.

Compiled, these coroutines are Cython's, which `python -m asyncio ps` cannot read as a task's
own. They are safe because anyio's public functions await them in coroutines of Python's.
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


async def checkpoint_if_cancelled() -> None:
    node = current_node(require_tasks())
    while node is not None and node.is_cancelled:
        await checkpoint()


async def cancel_shielded_checkpoint() -> None:
    node = current_node(require_tasks())
    raise_shield(node)
    try:
        await checkpoint()
    finally:
        lower_shield(node)


def raise_shield(node: Node | None) -> None:
    """For one yield of the task whose innermost node this is. It is cheaper than a scope."""
    if node is not None:
        node.is_yielding = True


def lower_shield(node: Node | None) -> None:
    if node is not None:
        node.is_yielding = False
        if node.cancellation is not None:
            node.cancellation.look_at(node.task)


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
