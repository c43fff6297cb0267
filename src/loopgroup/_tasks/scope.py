"""`anyio.CancelScope`."""

from __future__ import annotations

from asyncio import CancelledError, current_task
from math import inf
from types import TracebackType
from typing import Any, Self

import anyio

from .._compat.anyio import SCOPE_MESSAGE, is_scope_cancellation
from .._compat.asyncio import running_loop
from .._errors import split_group
from .._locks import Lock, is_interpreted
from .._turn.callbacks import new_handle
from .._turn.deadlines import Deadline
from .tree import LoopTasks, Node, new_cancellation, running_tasks

_IS_INTERPRETED = is_interpreted(lambda: None)


class Scope(Node):
    """All of CancelScope. A compiled class cannot have anyio's as its base.

    Any thread may cancel it, or set its deadline or shield. That changes a field at once, and
    the loop that it was entered on then brings the tree in line with the fields.
    """

    __slots__ = (
        "_cancel_called",
        "_cancelling_at_entry",
        "_caught",
        "_expiry",
        "_message",
        "_mutex",
        "_tasks",
        "_twin",
    )

    _mutex: Lock
    # Any thread, holding _mutex. The flag may be read without it, and so may the last two by
    # the thread that enters the scope, which alone writes them.
    _cancel_called: bool
    _message: str | None  # Set once, with the flag.
    _tasks: LoopTasks | None  # While it is entered.
    _twin: Any  # Set once, if it is entered under another backend: that backend's scope.
    # The thread that enters it.
    _expiry: _Expiry | None
    _cancelling_at_entry: int
    _caught: bool

    def __init__(self, *, deadline: float = inf, shield: bool = False) -> None:
        self._prepare(deadline, shield)

    def _prepare(self, deadline: float, shield: bool) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex.
            setattr(self, "_mutex", Lock())  # noqa: B010
        self.reset()
        self.expires, self.is_shield = _checked(deadline), shield
        self._cancel_called = self._caught = False
        self._message = self._tasks = self._twin = self._expiry = None

    def __enter__(self) -> Self:
        self.enter()
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> bool:
        try:
            return self.exit(exc_val)
        finally:
            exc_val = None  # What is raised here has this frame in its traceback.

    def enter(self) -> None:
        if self._tasks is not None:
            raise RuntimeError("Each CancelScope may only be used for a single 'with' block")
        tasks = running_tasks()
        task = None if tasks is None else current_task(tasks.loop)
        if tasks is None or task is None or self._twin is not None:
            self._enter_twin()
            return
        parent = tasks.innermost.get(task)
        self.task, self.parent = task, parent
        self._cancelling_at_entry = task.cancelling()
        with self._mutex:
            self._tasks = tasks
        self.cancellation = self.inherited()
        self.is_cancelled = self.cancellation is not None
        if parent is not None:
            parent.inner = self
        tasks.innermost[task] = self
        if self._cancel_called or self.expires != inf:
            self._apply(tasks)

    def exit(self, error: BaseException | None) -> bool:
        """Return whether to swallow `error`. If only a part of it is ours, raise the rest."""
        tasks = self._tasks
        if tasks is None:
            if self._twin is None:
                raise RuntimeError("This cancel scope is not active")
            kind, trace = (None, None) if error is None else (type(error), error.__traceback__)
            return bool(self._twin.__exit__(kind, error, trace))
        if tasks.callbacks.closed:
            return False  # The collector is closing a task that its loop left unfinished.
        if running_loop() is not tasks.loop or self.task is not current_task(tasks.loop):
            raise RuntimeError(
                "Attempted to exit cancel scope in a different task than it was entered in"
            )
        if self.inner is not None:
            raise RuntimeError(
                "Attempted to exit a cancel scope that isn't the current tasks's current cancel "
                "scope"
            )
        task: Any = self.task
        parent, own, requests = self.parent, self.own, self.requests
        is_outermost_cancelled = own is not None and self.inherited() is None
        if own is not None:
            requests += own.requests
            own.host = None
        self._leave(tasks)
        if not is_outermost_cancelled:
            if parent is not None:
                parent.requests += requests
            return False
        for _ in range(requests):
            task.uncancel()
        # asyncio merges a Task.cancel() into a cancellation of ours that is on its way, and
        # only the count shows that the error stands for both.
        if error is None or task.cancelling() > self._cancelling_at_entry:
            return False
        try:
            return self._catch(error)
        finally:
            error = None  # As in __exit__().

    def _leave(self, tasks: LoopTasks) -> None:
        task, parent = self.task, self.parent
        with self._mutex:
            self._tasks = None
        self._disarm(tasks)
        self.hand_branches_up()
        if parent is None:
            del tasks.innermost[task]
        else:
            parent.inner = None
            tasks.innermost[task] = parent
            if parent.cancellation is not None and parent.cancellation is not self.cancellation:
                parent.cancellation.look_at(task)
        # `is_cancelled` stays, for a worker thread that the task has abandoned.
        self.task = self.parent = self.own = self.cancellation = None
        self.requests = 0

    def _catch(self, error: BaseException | None) -> bool:
        if not isinstance(error, BaseExceptionGroup):
            if not comes_from_scope(error):
                return False
            self._caught = True
            return True
        ours, rest = split_group(error, comes_from_scope)
        if ours is None:
            return False
        self._caught = True
        if rest is None:
            return True
        context = rest.__context__
        try:
            raise rest
        finally:
            rest.__context__ = context  # Raising has made it the whole group.
            error = ours = rest = context = None

    def cancel(self, reason: str | None = None) -> None:
        if not self._cancel_called:
            self._note_cancel(reason)
        self._announce()  # Even if it is not the first: another thread's may still be on its way.

    def _note_cancel(self, reason: str | None) -> None:
        message = f"{SCOPE_MESSAGE}{id(self):x}"
        loop = running_loop()
        task = None if loop is None else current_task(loop)
        if task is not None:
            message += f" by task {task.get_name()!r}"
        if reason:
            message += f"; reason: {reason}"
        with self._mutex:
            if not self._cancel_called:
                self._message = message
                self._cancel_called = True

    @property
    def cancel_called(self) -> bool:
        with self._mutex:
            twin = self._twin
        return self._cancel_called or (twin is not None and twin.cancel_called)

    @property
    def cancelled_caught(self) -> bool:
        with self._mutex:
            twin = self._twin
        return self._caught if twin is None else bool(twin.cancelled_caught)

    @property
    def deadline(self) -> float:
        return self.expires

    @deadline.setter
    def deadline(self, value: float) -> None:
        self.expires = _checked(float(value))
        self._announce()

    @property
    def shield(self) -> bool:
        return self.is_shield

    @shield.setter
    def shield(self, value: bool) -> None:
        self.is_shield = value
        self._announce()

    def _announce(self) -> None:
        """After a field has changed. If it has yet to be entered, enter() will see the change."""
        with self._mutex:
            tasks, twin = self._tasks, self._twin
        if twin is not None:
            self._copy_to(twin)
        elif tasks is None or tasks.callbacks.closed:
            pass
        elif tasks.callbacks.is_foreign() or tasks.callbacks.waker.asleep:
            # If it is this thread that sleeps, this is a signal's handler under the select.
            tasks.callbacks.post(new_handle(_announce, (self,), tasks.context))
        else:
            self._apply(tasks)

    def _apply(self, tasks: LoopTasks) -> None:
        if self._cancel_called:
            if self.own is None:
                with self._mutex:
                    message = self._message
                self.own = new_cancellation(tasks, self.task, message)  # type: ignore[arg-type]
        elif self._expiry is None or self._expiry.when != self.expires:
            self._disarm(tasks)
            self._arm(tasks, self.expires)
        self.update()

    def _arm(self, tasks: LoopTasks, when: float) -> None:
        if when == inf:
            return
        now: float = tasks.callbacks.now()
        if when <= now:
            self.cancel("deadline exceeded")
        else:
            self._expiry = _Expiry.__new__(_Expiry)
            self._expiry.scope = self
            tasks.deadlines.add(self._expiry, when)

    def _disarm(self, tasks: LoopTasks) -> None:
        if self._expiry is not None:
            tasks.deadlines.discard(self._expiry)
            self._expiry.scope = None  # It may be in this turn's batch already.
            self._expiry = None

    def _enter_twin(self) -> None:
        if self._twin is None:
            twin = anyio.CancelScope()
            if isinstance(twin, Scope):
                raise RuntimeError("a cancel scope can only be entered in a task")
            self.forward_to(twin)
        self._twin.__enter__()

    def forward_to(self, twin: Any) -> None:
        """From now on stand for `twin`, a scope of the backend that it is being entered under."""
        with self._mutex:
            self._twin = twin
        self._copy_to(twin)

    def _copy_to(self, twin: Any) -> None:
        if twin.deadline != self.expires:
            twin.deadline = self.expires
        twin.shield = self.is_shield
        with self._mutex:
            message = self._message
        if message is not None:
            twin.cancel(message.partition("; reason: ")[2])


class CancelScope(Scope, anyio.CancelScope):  # type: ignore[misc]
    __slots__ = ()


def new_scope(deadline: float = inf, shield: bool = False) -> Scope:
    scope = Scope.__new__(CancelScope)
    scope._prepare(deadline, shield)
    return scope


class _Expiry(Deadline):
    __slots__ = ("scope",)

    scope: Scope | None

    def run(self) -> None:
        if self.scope is not None:
            self.scope.cancel("deadline exceeded")


def comes_from_scope(error: BaseException | None) -> bool:
    """Some libraries catch a scope's cancellation, and raise a new one in its place."""
    while isinstance(error, CancelledError):
        if is_scope_cancellation(error):
            return True
        error = error.__context__
    return False


def _announce(scope: Scope) -> None:
    scope._announce()


def _checked(deadline: float) -> float:
    if deadline != deadline:
        raise ValueError("deadline must not be NaN")
    return deadline
