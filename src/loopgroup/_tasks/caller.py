"""What a worker thread needs from the cancel scopes of the task that it works for."""

from __future__ import annotations

from asyncio import CancelledError, current_task
from typing import Any

from .._compat.anyio import SCOPE_MESSAGE
from .checkpoints import require_tasks
from .tree import LoopTasks, Node, new_cancellation, node_of


class Caller:
    """The scopes that the calling task is in now. Make it before any shield for the wait.

    Its fields never change, so any thread may read them.
    """

    __slots__ = ("_node", "_tasks", "loop", "task")

    def __init__(self) -> None:
        self._tasks = require_tasks()
        self.loop = self._tasks.loop
        self.task = current_task(self.loop)
        self._node = node_of(self._tasks, self.task)

    def raise_if_cancelled(self) -> None:
        """From any thread."""
        if self._node is not None and self._node.is_cancelled:
            raise CancelledError(_message_of(self._node))

    def adopt(self) -> _Adoption:
        """Put a new task of `loop` under those scopes. Their cancellation leaves the block."""
        return _Adoption(self._tasks, self._node)


class _Adoption(Node):
    """The root of a task that a worker thread has started. Loop thread only."""

    __slots__ = ("_scope", "_tasks")

    def __init__(self, tasks: LoopTasks, scope: Node | None) -> None:
        self.reset()
        self._tasks, self._scope = tasks, scope

    def __enter__(self) -> None:
        tasks, scope = self._tasks, self._scope
        if scope is not None and scope.task is None:  # The caller has abandoned the thread.
            if scope.is_cancelled:
                self.own = new_cancellation(tasks, None, _message_of(scope))
            scope = None
        self.plant(tasks, current_task(tasks.loop), scope)

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        self.uproot(self._tasks)


def _message_of(node: Node) -> str:
    return f"{SCOPE_MESSAGE}{id(node):x}"
