"""`anyio.abc.TaskGroup`. It is not compiled, so that its coroutines are Python's own."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import Context
from types import CoroutineType, TracebackType
from typing import Any, Self

import anyio
import anyio.abc

from .._compat.anyio import call_for_coroutine, get_callable_name, get_coro_name, set_start_value
from .._turn.wrong_thread import refusal
from .checkpoints import cancel_shielded_checkpoint
from .children import Child, Children, new_starting_child
from .scope import Scope, comes_from_scope, new_scope
from .tree import running_tasks

_NOT_ACTIVE = "This task group is not active; no new tasks can be started."


class TaskGroup(anyio.abc.TaskGroup):
    """It belongs to the thread that enters it."""

    cancel_scope: Any
    _children: Children | None = None  # Set once, by entering it under our backend.
    _twin: anyio.abc.TaskGroup | None = None  # Or else that of the backend that it is under.

    def __init__(self) -> None:
        self.cancel_scope = new_scope()

    async def __aenter__(self) -> Self:
        if self._children is not None or self._twin is not None:
            raise RuntimeError("TaskGroup cannot be entered more than once")
        tasks = running_tasks()
        if tasks is not None and asyncio.current_task() is not None:
            self.cancel_scope.__enter__()
            self._children = Children(tasks, self.cancel_scope)
        else:
            self._twin = anyio.create_task_group()
            await self._twin.__aenter__()  # Trio's has no scope until then.
            self.cancel_scope.forward_to(self._twin.cancel_scope)
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> bool:
        children, scope = self._children, self.cancel_scope
        if children is None:
            if self._twin is None:
                raise RuntimeError("This task group has not been entered")
            return await self._twin.__aexit__(exc_type, exc_val, exc_tb)
        if exc_val is not None:
            if children.tasks.loop.is_closed():
                return False  # The collector is closing a task that its loop left unfinished.
            scope.cancel()
            if not isinstance(exc_val, asyncio.CancelledError):
                children.errors.append(exc_val)
        try:
            exc_val = await _join(children, scope, exc_val)
            if children.errors:
                # The error that left the block is among them, and need not be shown twice.
                raise BaseExceptionGroup(
                    "unhandled errors in a TaskGroup", children.errors
                ) from None
            if exc_val is not None:
                raise exc_val
        except BaseException as error:
            if scope.__exit__(type(error), error, error.__traceback__):
                return True
            raise
        finally:
            children.errors = []
            del exc_val, exc_tb  # What is raised has this frame in its traceback.
        return bool(scope.__exit__(None, None, None))

    def create_task(
        self, coro: Coroutine[Any, Any, Any], *, name: object = None, context: Context | None = None
    ) -> Any:
        if self._twin is not None:
            return self._twin.create_task(coro, name=name, context=context)
        if type(coro) is not CoroutineType and not isinstance(coro, Coroutine):
            raise TypeError(f"expected a coroutine, got {type(coro).__qualname__}")
        try:
            children = self._open_children("task_group.start_soon()")
        except RuntimeError:
            coro.close()
            raise
        name = get_coro_name(coro, name)
        if context is None:
            return children.spawn(coro, name)
        return context.run(children.spawn, coro, name)

    async def start(
        self,
        func: Callable[..., Coroutine[Any, Any, Any]],
        *args: object,
        name: object = None,
        return_handle: Any = False,
    ) -> Any:
        if self._twin is not None:
            return await self._twin.start(func, *args, name=name, return_handle=return_handle)
        children = self._open_children("task_group.start()")
        started: asyncio.Future[Any] = asyncio.Future()
        child = new_starting_child(children, started)
        coroutine = call_for_coroutine(func, args, task_status=_TaskStatus(child, children))
        handle = child.launch_for_caller(coroutine, get_callable_name(func, name))
        try:
            value = await started
        except BaseException:
            if handle.status is handle.Status.PENDING and not children.tasks.loop.is_closed():
                handle.cancel()
                with new_scope(shield=True):
                    await handle.wait()
            raise
        if not return_handle:
            return value
        set_start_value(handle, value)
        return handle

    def _open_children(self, call: str) -> Children:
        children = self._children
        if children is not None and children.tasks.callbacks.is_foreign():
            raise refusal(call, children.tasks.callbacks.thread_id)
        if children is None or not children.is_open():
            raise RuntimeError(_NOT_ACTIVE)
        return children


async def _join(
    children: Children, scope: Scope, error: BaseException | None
) -> BaseException | None:
    """Wait for every child. Return `error`, or the cancellation to raise in its place."""
    try:
        wait = children.next_wait()
        if wait is None:
            # Another task may start a child meanwhile, which must not outlive the block.
            try:
                await cancel_shielded_checkpoint()
            except asyncio.CancelledError as cancellation:
                if children.next_wait() is None:
                    raise
                scope.cancel()
                error = cancellation
            wait = children.next_wait()
            if wait is None:
                return error
        with new_scope() as waiting:
            while wait is not None:
                try:
                    await wait
                except asyncio.CancelledError as cancellation:
                    waiting.shield = True  # Once is enough to hear of a scope's.
                    scope.cancel()
                    # Task.cancel() does not come again, so it replaces a scope's cancellation.
                    if error is None or (
                        isinstance(error, asyncio.CancelledError)
                        and not comes_from_scope(cancellation)
                    ):
                        error = cancellation
                wait = children.next_wait()
        return error
    finally:
        del error  # Its traceback may have this frame.


class _TaskStatus(anyio.abc.TaskStatus[Any]):
    def __init__(self, child: Child, children: Children) -> None:
        self._child = child
        self._callbacks = children.tasks.callbacks

    def started(self, value: Any = None) -> None:
        if self._callbacks.is_foreign():  # The tree of scopes belongs to the loop's thread.
            self._callbacks.hand_over("task_status.started()", self._child.note_started, value)
        else:
            self._child.note_started(value)
