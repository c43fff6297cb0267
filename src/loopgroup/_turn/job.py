"""One piece of work, and how it runs: as a plain call, or as a task in a cancel scope."""

from __future__ import annotations

import concurrent.futures
import enum
import functools
import weakref
from asyncio import isfuture
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from threading import current_thread
from types import CoroutineType
from typing import Any, Protocol

import anyio
import outcome
from outcome import Value
from sniffio import current_async_library_cvar

from .._bridge.cancellation import Ending, cancellations
from .._bridge.future import Failure, Future, is_waited_for, settle
from .._bridge.waiter import running_task
from .._bridge.witness import note_future
from .._clock import monotonic
from .._errors import logger
from .._interrupts import protected
from .._locks import Lock
from .callbacks import Runnable, TimerHandle
from .job_task import drive
from .sharing_notes import explain_sharing

# In what an exception handler is given: true if the default one has nothing to add to the log.
WAS_LOGGED = "was_logged"
_UNSEEN = "Nobody looked at this job's failure"


class Library(Protocol):
    """What a loop's async jobs run under. Loop thread only."""

    def open_scope(self) -> anyio.CancelScope:
        """`anyio.CancelScope()`, which would first have to find out the library."""

    def ensure_started(self) -> None:
        """Called before each job, which fails if this does."""

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        """Start a task, and return it."""


class Queue(Protocol):
    """What a job needs from the queue that it is offered to."""

    name: str
    lock: Lock
    library: Library
    failures: weakref.WeakSet[Failure]
    report: Callable[[dict[str, Any]], None]
    once_timeout: float | None
    """How long a job may clean up after one Task.cancel(). None if its jobs never get one."""

    def call_on_loop(self, fn: Callable[[], object]) -> None: ...

    def withdraw(self, job: Job) -> bool: ...

    def request_cancel(self, job: Job) -> None: ...

    def finish(self, job: Job, ending: Ending) -> None: ...

    def refuse_deadlock(self, call: str) -> None: ...


def travelling_context() -> Context:
    """A copy of the caller's context variables, for work that runs on another thread."""
    context = copy_context()
    # anyio.run() names its library here. A worker thread would inherit that, and believe it.
    if current_async_library_cvar.get() is not None:
        context.run(current_async_library_cvar.set, None)
    return context


class Stage(enum.IntEnum):
    """A job holds the number, since threads would contend for a member's reference count."""

    NEW = enum.auto()  # Not yet offered.
    IN_LINE = enum.auto()  # Waiting for room in the queue.
    TIMED = enum.auto()  # Waiting for its deadline.
    QUEUED = enum.auto()  # Waiting for its turn.
    RUNNING = enum.auto()
    ENDED = enum.auto()  # Finished or cancelled.


_NEW, _RUNNING, _ENDED = Stage.NEW, Stage.RUNNING, Stage.ENDED


class Job(Runnable):
    """`on_end(job)` is called exactly once, on whichever thread ends it."""

    __slots__ = (
        *("_args", "_context", "_fn", "_future", "_has_task_cancel", "_lock", "_scope", "_task"),
        *("_task_cancel", "created_at", "ending", "is_async", "on_end", "origin", "queue"),
        *("stage", "stop_requested", "takes_room"),
    )

    def __init__(
        self,
        queue: Queue,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        context: Context | None = None,
    ) -> None:
        self.queue = queue
        self._lock = queue.lock
        self.created_at = monotonic()
        # Any thread, once it has been offered holding _lock. Its end lets go of these.
        self._fn: Callable[..., Any] | None = fn
        self._args = args
        self._context: Context | None = travelling_context() if context is None else context
        self._future: Future[Any] | None = None
        self.on_end: Callable[[Job], None] | None = report_failure
        # For dump_tasks(): the task that awaits it. Or else, and these outlast its end,
        # a weak reference to the one that started it, and that one's name.
        self.origin: object = None
        # Any thread, holding _lock. The numbers and flags may be read without it.
        self.stage: int = _NEW
        self.takes_room = False
        self.stop_requested = False
        self._task_cancel: BaseException | None = None  # A waiter's. Set once.
        self._task: Any = None  # Only the loop's thread sets it, and so may read it without.
        # Loop thread only.
        self.is_async = False
        self._scope: anyio.CancelScope | None = None
        self._has_task_cancel = False  # And no other. Its waiter reads it after the end.
        # The thread that ends it, and then the one that `on_end` tells.
        self.ending: Ending = None

    @property
    def args(self) -> tuple[Any, ...]:
        with self._lock:
            return self._args

    @args.setter
    def args(self, args: tuple[Any, ...]) -> None:
        with self._lock:
            self._args = args

    @property
    def future(self) -> Future[Any] | None:
        with self._lock:
            return self._future

    @property
    def task(self) -> Any:
        with self._lock:
            return self._task

    def report_to(self, future: Future[Any]) -> None:
        """Before it is offered: have its ending settle `future`."""
        self._future = future
        self.on_end = functools.partial(_settle, future)

    def note_starter(self) -> None:
        task = running_task()
        if task is None:
            self.origin = None, current_thread().name
        else:
            self.origin = weakref.ref(task), name_of_task(task)

    def parent(self) -> tuple[object, str | None]:
        """The task that awaits or started it, if that is still alive; and its name."""
        with self._lock:
            origin = self.origin
        if isinstance(origin, tuple):
            return origin[0] and origin[0](), origin[1]
        return origin, None if origin is None else name_of_task(origin)

    def name(self) -> str:
        with self._lock:
            fn = self._fn
        if fn is None:
            return "a job"
        while isinstance(fn, functools.partial):
            fn = fn.func
        return getattr(fn, "__qualname__", type(fn).__qualname__)

    def end(self, ending: Ending) -> None:
        self._lock.acquire_on_read  # noqa: B018 (on 3.14, `with` would cost a Python call)
        try:
            on_end = self.on_end
            self.stage = _ENDED
            self.ending = ending
            self._fn = self._context = self.on_end = self._future = None
            self._args = ()
            if type(self.origin) is not tuple:
                self.origin = None
        finally:
            self._lock.release()
        assert on_end is not None
        try:
            on_end(self)
        except BaseException as error:
            self.queue.report({"message": "Exception in a job's done callback", "exception": error})

    @protected
    def withdraw(self) -> bool:
        return self.queue.withdraw(self)

    @protected
    def request_cancel(self) -> None:
        self.queue.request_cancel(self)

    @protected
    def cancel_once(self, cause: BaseException) -> bool:
        with self._lock:
            if self.queue.once_timeout is None or self.stage != _RUNNING:
                return False
            if self._task_cancel is not None:  # By another task that awaits the same future.
                return True
            self._task_cancel = cause
        if not self.queue.withdraw(self):  # That ends a periodic job's repetition too.
            self.queue.call_on_loop(functools.partial(self._cancel_task, cause.args[:1]))
        return True

    def has_handled(self, cause: BaseException) -> bool:
        with self._lock:
            return self._has_task_cancel and self._task_cancel is cause

    @protected
    def abandon(self) -> None:
        """Its waiter has left, so a failure is logged instead."""
        with self._lock:
            has_ended = self.on_end is None
            if not has_ended:
                self.on_end = report_failure
        if has_ended:
            report_failure(self)

    def is_running(self) -> bool:
        return self.stage == _RUNNING

    def take_ending(self) -> Ending:
        ending, self.ending = self.ending, None
        return ending

    def refuse_deadlock(self, call: str) -> None:
        self.queue.refuse_deadlock(call)

    def note_failure(self, failure: Failure) -> None:
        with self._lock:
            self.queue.failures.add(failure)
        note_future(failure)

    def report_unseen(self, error: BaseException) -> None:
        self.queue.report({"message": _UNSEEN, "exception": error})

    def run(self) -> None:
        fn, args, context = self._fn, self._args, self._context  # Only this thread can end it now.
        ending: Ending
        try:
            assert fn is not None and context is not None
            self.queue.library.ensure_started()
            result = context.run(fn, *args)
            if type(result) is CoroutineType or isinstance(result, Coroutine):
                return self._spawn(result, context)
            ending = Value(result)
        except BaseException as error:
            ending = _ending_of(error)
        self.queue.finish(self, ending)
        del ending  # As in drive().

    def _spawn(self, coroutine: Coroutine[Any, Any, Any], context: Context) -> None:
        self.is_async = True
        driver: Any = drive(self, coroutine)
        try:
            task = self.queue.library.spawn(driver, context, _name_of(coroutine))
        except BaseException:  # From a task factory.
            driver.close()
            coroutine.close()
            raise
        if self.stage != _RUNNING:  # It has ended in its first step.
            return
        self._set_task(task)  # Or asyncio would let a task that nothing refers to be collected.
        if not driver.cr_suspended and isfuture(task):
            task.add_done_callback(functools.partial(self._end_if_unstarted, driver, coroutine))

    def _end_if_unstarted(self, driver: Any, coroutine: Any, task: Any) -> None:
        """A task that is cancelled before its first step never runs its coroutine."""
        if self._task is task:
            self._set_task(None)
            driver.close()
            coroutine.close()
            error = None if task.cancelled() else task.exception()
            self.queue.finish(self, None if error is None else outcome.Error(error))

    def open_scope(self) -> anyio.CancelScope:
        scope = self._scope = self.queue.library.open_scope()
        # request_cancel() sets the flag before it posts interrupt(), so either
        # this sees the flag or that sees the scope.
        if self.stop_requested:
            scope.cancel()
        return scope

    def ending_of(self, error: BaseException) -> Ending:
        return _ending_of(error, self.stop_requested or self._has_task_cancel)

    def end_task(self, ending: Ending) -> None:
        if self._has_task_cancel and self._scope is not None and self._scope.cancel_called:
            self._has_task_cancel = False
        self._scope = None
        if self._task is not None:
            self._set_task(None)
        self.queue.finish(self, ending)

    def _set_task(self, task: Any) -> None:
        self._lock.acquire_on_read  # noqa: B018 (as in end())
        try:
            self._task = task
        finally:
            self._lock.release()

    def interrupt(self) -> None:
        if self._scope is not None:
            self._scope.cancel()

    def _cancel_task(self, message: tuple[Any, ...]) -> None:
        if self._task is None or self.stop_requested:
            return
        self._task.cancel(*message)
        if self._scope is not None:
            self._has_task_cancel = True
            self._scope.deadline = self._task.get_loop().time() + self.queue.once_timeout


class Pace(enum.Enum):
    """When a periodic job runs next."""

    FIXED_DELAY = "a period after the last run ended"
    CATCH_UP = "a period after the last run was due"
    SKIP = "the first such time that has not passed"


class TimedJob(Job):
    """A job with a deadline. With a period, it runs again after each success."""

    # Any thread, holding the queue's lock.
    deadline = 0.0
    rank = 0
    timer: TimerHandle | None = None
    repeats = False
    # Set before the job is offered.
    period = 0.0
    pace = Pace.FIXED_DELAY
    _was_logged = False  # Set before its future is settled.

    def log_end(self, ending: Ending) -> None:
        """For a periodic job that has raised. Its future is usually kept only to cancel it by."""
        future = self.future
        if future is None or is_waited_for(future):
            return
        text = "%s: the periodic job %s %s, and will not run again"
        if isinstance(ending, outcome.Error):
            self._was_logged = True
            logger.error(text, self.queue.name, self.name(), "failed", exc_info=ending.error)
        else:
            logger.warning(text, self.queue.name, self.name(), "raised a cancellation")

    def report_unseen(self, error: BaseException) -> None:
        self.queue.report({"message": _UNSEEN, "exception": error, WAS_LOGGED: self._was_logged})


class InternalCall(Runnable):
    """It keeps its place among the jobs, but takes no room and is never cancelled."""

    __slots__ = ("args", "fn", "updates")

    def __init__(self, fn: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.fn = fn
        # Holding its queue's lock, until it is taken.
        self.args = args
        self.updates = 0

    def run(self) -> None:
        self.fn(*self.args)


def _settle(future: Future[Any], job: Job) -> None:
    settle(future, job.take_ending())


def report_failure(job: Job) -> None:
    """The `on_end` of a job that nobody waits for."""
    ending = job.take_ending()
    if isinstance(ending, outcome.Error):
        starter = job.parent()[1]
        message = "Exception in a job that nobody waits for"
        if starter is not None:
            message += f", which {starter} started"
        job.queue.report({"message": message, "exception": ending.error})


def name_of_task(task: Any) -> str:
    name: str = task.get_name() if hasattr(task, "get_name") else task.name
    if name.startswith("Task-"):  # asyncio's own choice says nothing.
        return f"{_name_of(task.get_coro())} ({name})"
    return name


def _name_of(coroutine: object) -> str:
    return getattr(coroutine, "__qualname__", "job")


def _ending_of(error: BaseException, was_told_to_stop: bool = False) -> Ending:
    """A cancellation means nothing outside its own task, so it never leaves as an error."""
    explain_sharing(error)
    kinds = cancellations()
    if was_told_to_stop:  # Work that it awaited may have been cancelled just before it was.
        kinds += (concurrent.futures.CancelledError,)
    if isinstance(error, kinds):
        return None
    if isinstance(error, BaseExceptionGroup):
        cancelled, rest = error.split(kinds)
        if cancelled is not None:
            return None if rest is None else outcome.Error(rest)
    return outcome.Error(error)
