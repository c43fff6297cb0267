"""A nursery whose children run on the loops."""

from __future__ import annotations

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVarTuple

import anyio
import outcome
import trio

from .._bridge.cancellation import (
    CANCELLATIONS,
    Ending,
    is_ctrl_c,
    leave_block,
    raise_alone,
    wait_for,
)
from .._bridge.waiter import Waiter
from .._checks import require_function
from .._locks import Lock
from .._loop.event_loop import EventLoop
from .._turn.job import Job
from .._turn.jobs import Room

Ts = TypeVarTuple("Ts")


class SharedCancelScope:
    """A task group's cancel scope. Any thread may cancel it; the rest is the host's."""

    def __init__(self, scope: anyio.CancelScope, cancel: Callable[[], None]) -> None:
        self._scope = scope
        self._cancel = cancel
        self._host = threading.get_ident()
        self._called = False  # Only ever set to true, by any thread.

    def cancel(self) -> None:
        self._called = True
        self._cancel()
        if threading.get_ident() == self._host:
            self._scope.cancel()

    @property
    def cancel_called(self) -> bool:
        return self._called or (threading.get_ident() == self._host and self._scope.cancel_called)

    @property
    def cancelled_caught(self) -> bool:
        return self._scope.cancelled_caught

    @property
    def deadline(self) -> float:
        return self._scope.deadline

    @deadline.setter
    def deadline(self, deadline: float) -> None:
        self._scope.deadline = deadline

    @property
    def shield(self) -> bool:
        return self._scope.shield

    @shield.setter
    def shield(self, shield: bool) -> None:
        self._scope.shield = shield


class TaskGroup:
    """What `group.create_task_group()` gives.

    Leaving the block waits for every child. The first failure cancels the block and the
    other children, and all failures are raised as one `ExceptionGroup`. Children may
    start children, from their own threads.
    """

    cancel_scope: SharedCancelScope

    def __init__(self, choose: Callable[[], EventLoop], *, wraps_lone_error: bool = True) -> None:
        self._choose = choose
        self._wraps_lone_error = wraps_lone_error
        self._lock = Lock()
        # Any thread, holding _lock.
        self._children: set[Job] = set()
        self._errors: list[BaseException] = []
        self._is_open = False
        self._is_cancelled = False
        self._when_empty: Waiter | None = None

    async def __aenter__(self) -> Self:
        if hasattr(self, "cancel_scope"):
            raise RuntimeError("a task group serves once: call create_task_group() for another")
        self._host_tasks = anyio.create_task_group()
        await self._host_tasks.__aenter__()
        self.cancel_scope = SharedCancelScope(self._host_tasks.cancel_scope, self._cancel)
        self._news = Waiter()
        self._is_open = True
        self._host_tasks.start_soon(self._link_cancellation)
        return self

    async def _link_cancellation(self) -> None:
        """Carry a cancellation from the host's scope to the children, or the other way."""
        try:
            await self._news.wait()
        finally:
            if self._is_open or self._is_cancelled:
                self._cancel()
        if self._is_cancelled:
            self._host_tasks.cancel_scope.cancel()

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        original, error = error, _without_grouped_cancellations(error)
        empty = Waiter()
        with self._lock:
            self._when_empty = empty
            self._close_if_empty()
        leaving = error
        try:
            await leave_block(empty, error, self._cancel, lambda: self._failure(error))
        except BaseException as raised:
            leaving = raised
        self._news.wake()
        # The host's task group would wrap an error again, so it is shown cancellations only.
        if leaving is None or isinstance(leaving, CANCELLATIONS):
            kind = None if leaving is None else type(leaving)
            if await self._host_tasks.__aexit__(kind, leaving, traceback) or leaving is None:
                return True
        else:
            self._host_tasks.cancel_scope.shield = True
            await self._host_tasks.__aexit__(None, None, None)
        if isinstance(leaving, CANCELLATIONS) and leaving is not original:
            raise_alone(leaving)
        if leaving is not original:
            raise leaving
        return False

    def start_soon(
        self, fn: Callable[[*Ts], object], *args: *Ts, loop: EventLoop | None = None
    ) -> None:
        """Start `fn(*args)` on `loop`, or on the group's next. From any thread."""
        self._launch(self._new_child(fn, args, loop), self._child_ended)

    @trio.lowlevel.enable_ki_protection
    async def start(
        self, fn: Callable[..., object], *args: Any, loop: EventLoop | None = None
    ) -> Any:
        """Start `fn(*args, task_status=...)`, and return what it gives `task_status.started`.

        Until then the child is the caller's: it is cancelled with it, and fails in it.
        """
        require_function(fn)
        await anyio.lowlevel.checkpoint_if_cancelled()
        status = _Starting(self._child_ended)
        status.job = self._new_child(functools.partial(fn, task_status=status), args, loop)
        self._launch(status.job, status.child_ended)
        try:
            return await wait_for(status, status.waiter)
        except concurrent.futures.CancelledError:
            # The child heard of the group's cancellation before the host's scope did.
            if self._is_cancelled and threading.get_ident() == self.cancel_scope._host:
                self.cancel_scope.cancel()
                await anyio.lowlevel.checkpoint_if_cancelled()
            raise

    def _start_needed(
        self,
        fn: Callable[..., object],
        args: tuple[Any, ...],
        loop: EventLoop,
        deliver: Callable[[Any], None],
    ) -> None:
        """Start a child that the block is waiting to hear from, and so may not just vanish."""

        def on_end(job: Job) -> None:
            if isinstance(job.ending, outcome.Value):
                deliver(job.ending.value)
            elif job.ending is None and not self._is_cancelled:
                job.ending = outcome.Error(
                    concurrent.futures.CancelledError(f"{loop.name} cancelled a call")
                )
            self._child_ended(job)

        self._launch(self._new_child(fn, args, loop), on_end)

    def _new_child(
        self, fn: Callable[..., object], args: tuple[Any, ...], loop: EventLoop | None
    ) -> Job:
        require_function(fn)
        return Job((loop or self._choose())._turn.jobs, fn, args)

    def _launch(self, job: Job, on_end: Callable[[Job], None]) -> None:
        job.on_end = on_end
        with self._lock:
            if not self._is_open:
                raise RuntimeError("this task group is not open: start tasks inside its block")
            self._children.add(job)
            job.stop_requested = self._is_cancelled  # Not yet shared with any other thread.
        try:
            job.queue.offer(job, Room.AWAITED)
        except BaseException:
            self._child_ended(job)
            raise

    def _child_ended(self, job: Job) -> None:
        ending = job.take_ending()
        if isinstance(ending, outcome.Error):
            self._fail(ending.error)
        with self._lock:
            self._children.discard(job)
            self._close_if_empty()

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
        self._cancel()

    def _close_if_empty(self) -> None:
        if self._when_empty is not None and not self._children:
            self._is_open = False
            self._when_empty.wake()

    def _cancel(self) -> None:
        with self._lock:
            if self._is_cancelled:
                return
            self._is_cancelled = True
            children = list(self._children)
        for child in children:
            child.request_cancel()
        self._news.wake()

    def _failure(self, body_error: BaseException | None) -> BaseException | None:
        errors, self._errors = self._errors, []
        wraps = errors or (self._wraps_lone_error and not is_ctrl_c(body_error))
        if wraps and body_error is not None and not isinstance(body_error, CANCELLATIONS):
            errors.insert(0, body_error)
        return BaseExceptionGroup("failures in a task group", errors) if errors else None


def _without_grouped_cancellations(error: BaseException | None) -> BaseException | None:
    """A trio nursery in the body raises its cancellations in a group. Make them one, or none."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    cancelled: BaseException | None
    cancelled, rest = error.split(trio.Cancelled)
    while isinstance(cancelled, BaseExceptionGroup):
        cancelled = cancelled.exceptions[0]
    return error if cancelled is None else rest or cancelled


class _Starting:
    """The `task_status` of a child, and the work that `start()` waits for."""

    job: Job

    def __init__(self, release_child: Callable[[Job], None]) -> None:
        self._release_child = release_child
        self.waiter = Waiter()
        self._lock = Lock()
        # Any thread, holding _lock.
        self._ending: Ending = None
        self._has_started = False
        self._is_cancelled = False

    def started(self, value: object = None) -> None:
        with self._lock:
            if self._has_started:
                raise RuntimeError("task_status.started() was called twice")
            if self._is_cancelled:
                return  # The caller now waits for the child's end.
            self._has_started = True
            self._ending = outcome.Value(value)
        self.waiter.wake()

    def request_cancel(self) -> None:
        with self._lock:
            if self._has_started:
                return
            self._is_cancelled = True
        self.job.request_cancel()

    def take_ending(self) -> Ending:
        with self._lock:
            return self._ending

    def child_ended(self, job: Job) -> None:
        with self._lock:
            if not self._has_started:
                self._ending = job.take_ending()
                if isinstance(self._ending, outcome.Value):
                    early = RuntimeError("the child returned without task_status.started()")
                    self._ending = None if self._is_cancelled else outcome.Error(early)
        self._release_child(job)
        self.waiter.wake()
