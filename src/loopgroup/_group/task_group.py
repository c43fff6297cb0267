"""The task group whose children run on the loops."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVarTuple

import outcome

from .._bridge.cancellation import Ending, wait_for
from .._bridge.waiter import Waiter
from .._checks import require_function
from .._interrupts import protected
from .._locks import Lock
from .._turn.executor import EventExecutor, raise_if_cancelled, turn_of
from .._turn.job import Job
from .nursery import Nursery

Ts = TypeVarTuple("Ts")


class SharedCancelScope:
    """A task group's cancel scope. Any thread may cancel it; the rest is the host's."""

    def __init__(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self._scope = nursery.host_tasks.cancel_scope
        self._called = False  # Only ever set to true, by any thread.

    @protected
    def cancel(self) -> None:
        self._called = True
        self._nursery.cancel()
        if self._is_on_host():
            self._scope.cancel()

    @property
    @protected
    def cancel_called(self) -> bool:
        return self._called or (self._is_on_host() and self._scope.cancel_called)

    def _is_on_host(self) -> bool:
        return threading.get_ident() == self._nursery.host_thread_id

    @property
    def cancelled_caught(self) -> bool:
        return self._scope.cancelled_caught

    @property
    def deadline(self) -> float:
        return self._scope.deadline

    @deadline.setter
    @protected
    def deadline(self, deadline: float) -> None:
        self._scope.deadline = deadline

    @property
    def shield(self) -> bool:
        return self._scope.shield

    @shield.setter
    @protected
    def shield(self, shield: bool) -> None:
        self._scope.shield = shield


class TaskGroup:
    """What `group.create_task_group()` gives.

    Leaving the block waits for every child. The first failure cancels the block and the
    other children, and all failures are raised as one `ExceptionGroup`. Children may
    start children, from their own threads.
    """

    cancel_scope: SharedCancelScope

    def __init__(self, choose: Callable[[], EventExecutor]) -> None:
        self._choose = choose
        self._nursery = Nursery(wraps_lone_error=True, is_users=True)

    @protected
    async def __aenter__(self) -> Self:
        self.cancel_scope = SharedCancelScope(await self._nursery.__aenter__())
        return self

    @protected
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        return await self._nursery.__aexit__(kind, error, traceback)

    def start_soon(
        self, fn: Callable[[*Ts], object], *args: *Ts, loop: EventExecutor | None = None
    ) -> None:
        """Start `fn(*args)` on `loop`, or on the group's next. From any thread."""
        require_function(fn)
        self._nursery.start(loop or self._choose(), fn, args)

    @protected
    async def start(
        self, fn: Callable[..., object], *args: Any, loop: EventExecutor | None = None
    ) -> Any:
        """Start `fn(*args, task_status=...)`, and return what it gives `task_status.started`.

        Until then the child is the caller's: it is cancelled with the caller and not with
        the task group, and it fails in the caller.
        """
        require_function(fn)
        await raise_if_cancelled()
        loop = loop or self._choose()
        status = _Starting(self._nursery)
        status.job = Job(turn_of(loop).jobs, functools.partial(fn, task_status=status), args)
        status.job.on_end = status.child_ended
        self._nursery.launch(loop, status.job, is_starting=True)
        return await wait_for(status, status.waiter, once=status)


class _Starting:
    """The `task_status` of a child, and the work that `start()` waits for."""

    job: Job

    def __init__(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self.waiter = Waiter()
        self._lock = Lock()
        # Any thread, holding _lock.
        self._ending: Ending = None
        self._has_started = False
        self._is_cancelled = False

    @protected
    def started(self, value: object = None) -> None:
        with self._lock:
            if self._has_started:
                raise RuntimeError("task_status.started() was called twice")
            if self._is_cancelled:
                return  # The caller now waits for the child's end.
            self._has_started = True
            self._ending = outcome.Value(value)
        self.waiter.wake()
        self._nursery.adopt(self.job)

    @protected
    def request_cancel(self) -> None:
        if self._claim_for_cancelling():
            self.job.request_cancel()

    @protected
    def cancel_once(self, cause: BaseException) -> bool:
        return self._claim_for_cancelling() and self.job.cancel_once(cause)

    def has_handled(self, cause: BaseException) -> bool:
        return self.job.has_handled(cause)

    def _claim_for_cancelling(self) -> bool:
        with self._lock:
            self._is_cancelled = not self._has_started
            return self._is_cancelled

    def take_ending(self) -> Ending:
        return self._ending  # It no longer changes once the waiter has been woken.

    def child_ended(self, job: Job) -> None:
        with self._lock:
            if not self._has_started:
                self._ending = job.take_ending()
                if isinstance(self._ending, outcome.Value):
                    early = RuntimeError("the child returned without task_status.started()")
                    self._ending = None if self._is_cancelled else outcome.Error(early)
        self._nursery.release(job)
        self.waiter.wake()
