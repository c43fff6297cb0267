"""The tasks of one task group: starting them, and hearing of their end."""

from __future__ import annotations

import asyncio
import contextlib
from asyncio import CancelledError, Future, current_task
from collections.abc import Coroutine
from typing import Any

from .._compat.anyio import end_unstarted, handle_coroutine, new_task_handle
from .._compat.asyncio_tasks import constructor_behind
from .._errors import logger
from .locks import new_event
from .scope import Scope, new_scope
from .tree import LoopTasks, Node, current_node

# From Python 3.14, for `python -m asyncio pstree`.
_add_awaiter: Any = getattr(asyncio, "future_add_to_awaited_by", None)
_discard_awaiter: Any = getattr(asyncio, "future_discard_from_awaited_by", None)


class Children:
    """Made as the group's block is entered. Loop thread only, but any may read `tasks`."""

    __slots__ = ("_all_ended", "_count", "_scope", "errors", "tasks")

    def __init__(self, tasks: LoopTasks, scope: Scope) -> None:
        self.tasks = tasks
        self._scope = scope
        self._count = 0
        self._all_ended: Future[None] | None = None
        self.errors: list[BaseException] = []

    def is_open(self) -> bool:
        return self._scope.task is not None

    def next_wait(self) -> Future[None] | None:
        """A future for the end of the last child, or None if there is no child."""
        self._all_ended = Future() if self._count else None
        return self._all_ended

    def spawn(self, coroutine: Coroutine[Any, Any, Any], name: str) -> Any:
        """Start a task, and return its handle."""
        child = Child.__new__(Child)
        child.prepare(self, None)
        child.handle = new_task_handle(coroutine, name, new_scope(), new_event())
        child.launch(self._scope, self._scope.task)
        return child.handle

    def _note_end(self) -> None:
        self._count -= 1
        if not self._count and self._all_ended is not None and not self._all_ended.done():
            self._all_ended.set_result(None)

    def _note_failure(self, error: BaseException) -> None:
        if not isinstance(error, CancelledError):
            self.errors.append(error)
        if not self._scope.is_cancelled:
            self._scope.cancel()


class Child(Node):
    """A task's root, and its done callback. Loop thread only."""

    __slots__ = ("_children", "_started", "handle")

    _children: Children
    _started: Future[Any] | None  # What start() waits for.
    handle: Any

    def prepare(self, children: Children, started: Future[Any] | None) -> None:
        self.reset()
        self._children, self._started = children, started

    def launch(self, parent: Node, parent_task: object) -> None:
        children = self._children
        tasks = children.tasks
        task = _create_task(tasks.loop, self.handle)
        children._count += 1
        self.parent_id = id(parent_task)
        self.plant(tasks, task, parent)
        task.add_done_callback(self, context=tasks.context)
        if _add_awaiter is not None:
            _add_awaiter(task, children._scope.task)

    def launch_for_caller(self, coroutine: Coroutine[Any, Any, Any], name: str) -> Any:
        """Until it has started, it is under the calling task's scopes and not the group's."""
        tasks = self._children.tasks
        parent = current_node(tasks)
        self.handle = new_task_handle(coroutine, name, new_scope(), new_event())
        self.launch(self._children._scope if parent is None else parent, current_task(tasks.loop))
        return self.handle

    def note_started(self, value: object) -> None:
        started, scope = self._started, self._children._scope
        assert started is not None
        if started.cancelled():
            return  # start() is cancelling it.
        if started.done():
            raise RuntimeError("called 'started' twice on the same task status")
        started.set_result(value)
        if self.task is not None:
            self.parent_id = id(scope.task)
            self.move_under(scope)

    def __call__(self, task: asyncio.Task[Any]) -> None:
        children, started = self._children, self._started
        if _discard_awaiter is not None and children._scope.task is not None:
            _discard_awaiter(task, children._scope.task)
        self.uproot(children.tasks)
        children._note_end()
        error = _error_of(task)
        handle, self.handle = self.handle, None
        if error is not None:
            end_unstarted(handle, error)
        if started is not None and not started.done():
            if error is None:
                error = RuntimeError("Child exited without calling task_status.started()")
            started.set_exception(error)
        elif error is None:
            pass
        elif started is None or not started.cancelled():
            children._note_failure(error)
        elif not isinstance(error, CancelledError):  # anyio's start() raises the cancellation.
            logger.error("%s failed as its start() was cancelled", handle.name, exc_info=error)


def new_starting_child(children: Children, started: Future[Any]) -> Child:
    child = Child.__new__(Child)
    child.prepare(children, started)
    return child


def _create_task(loop: Any, handle: Any) -> Any:
    wrapper, task = handle_coroutine(handle), None
    # Not `except`. Compiled, that copies an error which an outer coroutine is handling into the
    # caller's frame, where it becomes the context of whatever start() is later resumed with.
    try:
        factory = loop.get_task_factory()
        # Under anyio a child never starts eagerly, so that start_soon() runs none of its code.
        constructor = None if factory is None else constructor_behind(factory)
        if constructor is None:
            task = loop.create_task(wrapper, name=handle.name)
        else:
            task = constructor(wrapper, loop=loop, name=handle.name)
        return task
    finally:
        if task is None:
            for coroutine in (wrapper, handle.coro):
                with contextlib.suppress(BaseException):
                    coroutine.close()


def _error_of(task: asyncio.Task[Any]) -> BaseException | None:
    try:
        return task.exception()
    except CancelledError as cancellation:
        # Without this frame, which would keep it, and so the task's own frames, in a cycle.
        first = cancellation.with_traceback(getattr(cancellation.__traceback__, "tb_next", None))
    while isinstance(first.__context__, CancelledError):  # Only the first has the message.
        first = first.__context__
    return first
