"""The calls that give a loop work."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, Literal, ParamSpec, TypeVar, TypeVarTuple, overload

from .. import _trio as trio
from .._bridge.cancellation import wait_for
from .._bridge.future import CallbackRunner, Future, ScheduledFuture
from .._bridge.waiter import ThreadWaiter, in_trio, new_waiter, running_task
from .._checks import require_function, require_number, require_seconds
from .._compat.anyio import asyncio_checkpoint_if_cancelled
from .._interrupts import protected
from .job import Job, Pace, TimedJob
from .jobs import WhenFull
from .turn import Turn

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
P = ParamSpec("P")

_raise_if_asyncio_cancelled = asyncio_checkpoint_if_cancelled()


class Submitter(CallbackRunner):
    """Ways to give a loop work.

    `fn` is a function or an async function. It runs in a copy of the caller's context
    variables. Jobs from one thread to one loop start in order.
    """

    def __init__(
        self, choose: Callable[[], Turn], on_rejected: Callable[[Any, int], object]
    ) -> None:
        super().__init__(self._offer_callback)
        self._next_turn = choose
        self._on_rejected = on_rejected

    @overload
    async def run(
        self, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts, abandon_on_cancel: bool = ...
    ) -> T: ...
    @overload
    async def run(self, fn: Callable[[*Ts], T], *args: *Ts, abandon_on_cancel: bool = ...) -> T: ...
    @protected
    async def run(
        self, fn: Callable[[*Ts], Any], *args: *Ts, abandon_on_cancel: bool = False
    ) -> Any:
        """Call `fn(*args)` on a loop and return its result, waiting for room if need be.

        Cancelling withdraws a queued call, waits for a function that is running, and
        cancels an async function and waits for its clean-up. With `abandon_on_cancel` it
        does not wait, and a late error is logged.
        """
        require_function(fn)
        await raise_if_cancelled()
        return await run_on(self._next_turn(), fn, args, abandon=abandon_on_cancel, is_users=True)

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue `fn(*args, **kwargs)`, from any thread. A full queue calls `on_rejected`."""
        require_function(fn)
        turn = self._next_turn()
        job = Job(turn.jobs, functools.partial(fn, **kwargs) if kwargs else fn, args)
        future = _future_of(job)
        self._offer(turn, job)
        return future

    def execute(self, fn: Callable[[*Ts], object], *args: *Ts) -> None:
        """Like `submit`, with no future: a failure goes to the loop's exception handler."""
        require_function(fn)
        turn = self._next_turn()
        self._offer(turn, Job(turn.jobs, fn, args))

    @overload
    def schedule(
        self, delay: float, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts
    ) -> ScheduledFuture[T]: ...
    @overload
    def schedule(self, delay: float, fn: Callable[[*Ts], T], *args: *Ts) -> ScheduledFuture[T]: ...
    def schedule(self, delay: float, fn: Callable[[*Ts], Any], *args: *Ts) -> ScheduledFuture[Any]:
        """Call `fn(*args)` once, no sooner than `delay` seconds from now. From any thread."""
        require_function(fn)
        require_number(delay, "delay")
        return self._schedule(max(delay, 0), fn, args)

    def schedule_at_fixed_rate(
        self,
        initial_delay: float,
        period: float,
        fn: Callable[[*Ts], object],
        *args: *Ts,
        missed: Literal["catch_up", "skip"] = "catch_up",
    ) -> ScheduledFuture[None]:
        """Call `fn(*args)` every `period` seconds, until it raises or is cancelled.

        Runs never overlap. After a slow or late one, those that were missed follow at once.
        With `missed="skip"` they are dropped, and the next run keeps its usual time.
        A failure is logged at once, unless a task or thread is waiting for the future.
        """
        require_function(fn)
        require_seconds(initial_delay, "initial_delay")
        require_seconds(period, "period", allow_zero=False)
        if missed not in ("catch_up", "skip"):
            raise ValueError(f"missed must be 'catch_up' or 'skip', not {missed!r}")
        pace = Pace.SKIP if missed == "skip" else Pace.CATCH_UP
        return self._schedule(initial_delay, fn, args, period, pace)

    def schedule_with_fixed_delay(
        self, initial_delay: float, delay: float, fn: Callable[[*Ts], object], *args: *Ts
    ) -> ScheduledFuture[None]:
        """Call `fn(*args)` again `delay` seconds after each run ends."""
        require_function(fn)
        require_seconds(initial_delay, "initial_delay")
        require_seconds(delay, "delay", allow_zero=False)
        return self._schedule(initial_delay, fn, args, delay)

    def _offer(self, turn: Turn, job: Job) -> None:
        job.note_starter()
        if not turn.jobs.offer(job, WhenFull.REJECT):
            for attempt in itertools.count(1):
                self._on_rejected(turn.handle, attempt)
                if turn.jobs.offer(job, WhenFull.REJECT):
                    return

    def _offer_callback(self, fn: Callable[[Any], object], future: object) -> None:
        jobs = self._next_turn().jobs
        jobs.offer_callback(Job(jobs, fn, (future,)))

    @protected
    def _schedule(
        self,
        delay: float,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        period: float = 0.0,
        pace: Pace = Pace.FIXED_DELAY,
    ) -> ScheduledFuture[Any]:
        turn = self._next_turn()
        job = TimedJob(turn.jobs, fn, args)
        job.deadline = turn.now() + delay
        job.period, job.repeats, job.pace = period, bool(period), pace
        future: ScheduledFuture[Any] = ScheduledFuture(job, job)
        job.report_to(future)
        job.note_starter()
        turn.jobs.offer_timed(job)
        return future


class EventExecutor(Submitter):
    """A loop, as a place to run work. Any thread may use it."""

    def __init__(self, turn: Turn, index: int, on_rejected: Callable[[Any, int], object]) -> None:
        super().__init__(lambda: turn, on_rejected)
        self._turn = turn
        self._index = index

    @property
    def name(self) -> str:
        """The group's name and the loop's index. Its thread has this name too."""
        return self._turn.name

    @property
    def index(self) -> int:
        """This loop's place in `group.loops`."""
        return self._index

    def in_loop(self) -> bool:
        """Whether the caller is on this loop's thread."""
        return threading.get_ident() == self._turn.jobs.thread_id

    @protected
    def execute_after_turn(self, fn: Callable[[*Ts], object], *args: *Ts) -> None:
        """Like `execute`, at the end of a turn: after its jobs, and outside their budget."""
        require_function(fn)
        self._turn.jobs.offer_tail(Job(self._turn.jobs, fn, args))


def turn_of(loop: EventExecutor) -> Turn:
    return loop._turn


def load_of(loop: EventExecutor) -> int:
    return loop._turn.jobs.unfinished + len(loop._turn.connections)


def raise_if_cancelled() -> Coroutine[Any, Any, None]:
    return trio.lowlevel.checkpoint_if_cancelled() if in_trio() else _raise_if_asyncio_cancelled()


def run_on(
    turn: Turn,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    abandon: bool = False,
    is_users: bool = False,
    discard: Callable[[Any], Any] | None = None,
) -> Coroutine[Any, Any, Any]:
    """Queue the job now. The caller must await what this returns."""
    waiter = new_waiter(None)
    job = Job(turn.jobs, fn, args)
    job.on_end = waiter.wake
    job.origin = running_task()
    try:
        turn.jobs.offer(job, WhenFull.WAIT)
    except KeyboardInterrupt:  # Under an asyncio loop that leaves Ctrl-C to Python.
        job.request_cancel()
        raise
    return wait_for(
        job,
        waiter,
        abandon=job.abandon if abandon else None,
        discard=discard,
        once=job if is_users else None,
    )


@protected
def submit_when_room(turn: Turn, fn: Callable[..., T], *args: Any) -> Future[T]:
    """Block while the queue is full."""
    job = Job(turn.jobs, fn, args)
    future, admitted = _future_of(job), ThreadWaiter()
    turn.jobs.offer(job, WhenFull.WAIT, admitted)
    try:
        admitted.block()
    except BaseException:
        job.withdraw()
        raise
    return future


@protected
def submit_unbounded(turn: Turn, fn: Callable[[], Any]) -> Future[Any]:
    job = Job(turn.jobs, fn, ())
    future = _future_of(job)
    turn.jobs.offer(job, WhenFull.BYPASS)
    return future


def _future_of(job: Job) -> Future[Any]:
    future: Future[Any] = Future(job, job)
    job.report_to(future)
    return future
