"""The children of a block that runs work on the loops, and the cancellation that they share."""

from __future__ import annotations

import concurrent.futures
import enum
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import anyio
import outcome

from .._bridge.cancellation import (
    cancellations,
    is_ctrl_c,
    is_task_cancel,
    keeping,
    leave_block,
    raise_alone,
)
from .._bridge.waiter import Waiter
from .._interrupts import protected
from .._locks import Lock
from .._trio import exception_types
from .._turn.executor import EventExecutor, turn_of
from .._turn.job import Job
from .._turn.jobs import WhenFull
from .._turn.sharing_notes import explain_sharing


class _State(enum.Enum):
    NEW = "not yet entered"
    OPEN = "takes children"
    CLOSED = "its block has been left, and no child is running"


class Nursery:
    """Any thread may start children, fail it or cancel it. The rest belongs to its block's."""

    def __init__(self, *, wraps_lone_error: bool, is_users: bool = False) -> None:
        """Only a user's children may be passed a Task.cancel(), which goes through shields."""
        self._is_users = is_users
        self._wraps_lone_error = wraps_lone_error
        self._lock = Lock()
        # Any thread, holding _lock. `is_cancelled` may be read without it, as a snapshot.
        self._state = _State.NEW
        self._children: set[Job] = set()
        self._starting: set[Job] = set()  # Waited for, but still their callers' to cancel.
        self._errors: list[BaseException] = []
        self._when_empty: Waiter | None = None
        self.is_cancelled = False
        self._is_scope_cancelled = False  # False while they have had just one Task.cancel().

    @protected
    async def __aenter__(self) -> Self:
        if self._state is not _State.NEW:
            raise RuntimeError("a task group serves once: call create_task_group() for another")
        self.host_tasks = anyio.create_task_group()
        await self.host_tasks.__aenter__()
        self.host_thread_id = threading.get_ident()
        self._news = Waiter()
        self._state = _State.OPEN
        self.host_tasks.start_soon(self._link_cancellation)
        return self

    @protected
    async def _link_cancellation(self) -> None:
        """Carry a cancellation from the host's scope to the children, or the other way."""
        try:
            await self._news.wait()
        finally:
            if self._state is _State.OPEN:
                self.cancel()
        if self._is_scope_cancelled:
            self.host_tasks.cancel_scope.cancel()

    @protected
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if error is not None:
            explain_sharing(error)
        original, error = error, _without_grouped_cancellations(error)
        leaving = error
        try:
            await leave_block(
                self._close_soon(),
                error,
                self.cancel,
                lambda: self._failure(error),
                self._cancel_once if self._is_users else None,
            )
        except BaseException as raised:
            leaving = raised
        self._news.resume()
        # The host's task group would wrap an error again, so it is shown cancellations only.
        if leaving is None or isinstance(leaving, cancellations()):
            kind = None if leaving is None else type(leaving)
            is_caught = await self.host_tasks.__aexit__(kind, leaving, traceback)
            # Before 4.16, anyio can take a Task.cancel() for its scope's own cancellation.
            if leaving is None or (is_caught and not is_task_cancel(leaving)):
                return True
        else:
            self.host_tasks.cancel_scope.shield = True
            with keeping(leaving):
                await self.host_tasks.__aexit__(None, None, None)
        if isinstance(leaving, cancellations()) and leaving is not original:
            raise_alone(leaving)
        if leaving is not original:
            raise leaving
        return False

    @protected
    def start(
        self,
        loop: EventExecutor,
        fn: Callable[..., object],
        args: tuple[Any, ...],
        deliver: Callable[[Any], None] | None = None,
    ) -> None:
        """With `deliver`, the block is waiting for the result, so the child may not just vanish."""

        def on_end(job: Job) -> None:
            if deliver is None:
                pass
            elif isinstance(job.ending, outcome.Value):
                deliver(job.ending.value)
            elif job.ending is None and not self.is_cancelled:
                job.ending = outcome.Error(
                    concurrent.futures.CancelledError(f"{loop.name} cancelled a call")
                )
            self.release(job)

        job = Job(turn_of(loop).jobs, fn, args)
        job.on_end = on_end
        self.launch(loop, job, is_starting=False)

    @protected
    def launch(self, loop: EventExecutor, job: Job, *, is_starting: bool) -> None:
        """The job's `on_end` must call release(). One that is starting awaits adopt()."""
        jobs = turn_of(loop).jobs
        jobs.refuse_if_forked()
        job.note_starter()
        with self._lock:
            if self._state is not _State.OPEN:
                raise RuntimeError("this task group is not open: start tasks inside its block")
            (self._starting if is_starting else self._children).add(job)
            job.stop_requested = self.is_cancelled and not is_starting  # Not yet shared.
        try:
            jobs.offer(job, WhenFull.WAIT)
        except BaseException:
            self.release(job)
            raise

    def adopt(self, job: Job) -> None:
        with self._lock:
            if job not in self._starting:
                return
            self._starting.remove(job)
            self._children.add(job)
            if not self.is_cancelled:
                return
        job.request_cancel()

    def release(self, job: Job) -> None:
        ending = job.take_ending()
        if isinstance(ending, outcome.Error):
            self.fail(ending.error)
        with self._lock:
            self._children.discard(job)
            self._starting.discard(job)
            self._close_if_empty()

    @protected
    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
        self.cancel()

    @protected
    def cancel(self) -> None:
        with self._lock:
            if self._is_scope_cancelled:
                return
            self.is_cancelled = self._is_scope_cancelled = True
            children = list(self._children)
        for child in children:
            child.request_cancel()
        self._news.wake()

    @protected
    def _cancel_once(self, cause: BaseException) -> bool:
        with self._lock:
            children = list(self._children)
            if self.is_cancelled or all(child.queue.once_timeout is None for child in children):
                return False
            self.is_cancelled = True
        for child in children:
            if not child.cancel_once(cause):
                child.request_cancel()
        return True

    @protected
    def _close_soon(self) -> Waiter:
        empty = Waiter()
        with self._lock:
            self._when_empty = empty
            self._close_if_empty()
        return empty

    def _close_if_empty(self) -> None:
        if self._when_empty is not None and not self._children and not self._starting:
            self._state = _State.CLOSED
            self._when_empty.wake()

    def _failure(self, body_error: BaseException | None) -> BaseException | None:
        errors, self._errors = self._errors, []
        wraps = errors or (self._wraps_lone_error and not is_ctrl_c(body_error))
        if wraps and body_error is not None and not isinstance(body_error, cancellations()):
            errors.insert(0, body_error)
        return BaseExceptionGroup("failures in a task group", errors) if errors else None


def _without_grouped_cancellations(error: BaseException | None) -> BaseException | None:
    """A trio nursery in the body raises its cancellations in a group. Make them one, or none."""
    if not isinstance(error, BaseExceptionGroup):
        return error
    cancelled: BaseException | None
    cancelled, rest = error.split(exception_types("Cancelled"))
    while isinstance(cancelled, BaseExceptionGroup):
        cancelled = cancelled.exceptions[0]
    return error if cancelled is None else rest or cancelled
