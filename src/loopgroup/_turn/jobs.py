"""A loop's job queue: the order of its jobs, and their way from offer to end."""

from __future__ import annotations

import enum
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any, Protocol

import outcome

from .._bridge.cancellation import Ending
from .._bridge.future import Failure
from .._bridge.waiter import Waiter
from .._bridge.witness import note_unhandled
from .._errors import DeadlockError, LoopClosedError, logger
from .._interrupts import protected
from .callbacks import Callbacks, Runnable, new_handle
from .job import InternalCall, Job, Library, Stage, TimedJob
from .lifecycle import Kind, Lifecycle, Phase
from .timers import Timers

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
# ruff: noqa: B018 (what every job passes through avoids `with`, a Python call on 3.14)
length_of: Callable[[OrderedDict[Any, Any]], int]
get_ident: Callable[[], int]
globals().update(length_of=len, get_ident=threading.get_ident)


class WhenFull(enum.Enum):
    """What an offer does about `max_pending`."""

    REJECT = "fail if there is no room"
    WAIT = "wait in line for room"
    BYPASS = "take no room"


class Holding(Protocol):
    """Contexts that are held open by one job on each loop, and are left together."""

    rank: int  # The highest is left first, since it may use the others.


_IS_COMPILED = not __file__.endswith(".py")
# Compiled code has no cache for an enum's members, and every job needs these.
_OPEN, _JOB, _AWAITED_JOB = Phase.OPEN, Kind.JOB, Kind.AWAITED_JOB
_FORKED = Phase.FORKED
_WAIT, _BYPASS = WhenFull.WAIT, WhenFull.BYPASS
_QUEUED, _RUNNING, _ENDED = Stage.QUEUED, Stage.RUNNING, Stage.ENDED
_MOST_UPDATES = 15  # A call that stood for any number would keep the loop from its sockets.


def log_report(context: dict[str, Any]) -> None:
    note_unhandled(context)
    logger.error("%s", context["message"], exc_info=context.get("exception"))


class JobQueue:
    # Set by the layers above, before the first job.
    library: Library
    once_timeout: float | None

    def __init__(self, name: str, callbacks: Callbacks, max_pending: int | None) -> None:
        self.name = name
        self.once_timeout = None
        self._callbacks = callbacks
        self._waker = callbacks.waker
        self.lock = callbacks.waker.lock
        self._max_pending = inf if max_pending is None else max_pending
        self.report: Callable[[dict[str, Any]], None] = log_report  # Replaced before the first job.

        # Any thread, holding lock. Lengths and counts are also read without it: for
        # statistics, and by the loop as hints, which it checks again before it sleeps.
        self.lifecycle = Lifecycle(name)
        self.timers = Timers(callbacks.waker, callbacks.now)
        self._queue: OrderedDict[Runnable, None] = OrderedDict()
        self._tail: OrderedDict[Job, None] = OrderedDict()
        self._line: OrderedDict[Job, Waiter | None] = OrderedDict()
        self._unfinished: set[Job] = set()
        self._is_held = False
        self.pending = 0
        self.newest_at = -inf  # When the youngest job that has joined the queue was made.
        self.failures: weakref.WeakSet[Failure] = weakref.WeakSet()
        self.on_idle: list[Callable[[], None]] = []  # Called when only the holders are left.
        self.holders: dict[Holding, Waiter] = {}  # Jobs that only wait to be told to end.

        # Written by the loop thread, read by any.
        self.thread_id = 0

    # ---- Offering, from any thread ----

    def admit(self, *, awaited: bool = False) -> bool:
        """Raise if a job would be refused, or else say whether it would run."""
        with self.lock:
            return self.lifecycle.admit(Kind.AWAITED_JOB if awaited else Kind.JOB)

    def offer(self, job: Job, when_full: WhenFull, admitted: Waiter | None = None) -> bool:
        """False if it was rejected. `admitted` is woken once it no longer waits for room."""
        # Python runs signal handlers only between bytecodes. Compiled, and with no thread to
        # start or job to cancel, this runs none between its first change and its last.
        if _IS_COMPILED and self._is_open():
            return self._offer(job, when_full, admitted)
        return _offer_whole(self, job, when_full, admitted)

    def _is_open(self) -> bool:
        """Whether it admits all work, and has its thread."""
        return self.thread_id != 0 and self.lifecycle.phase is _OPEN

    def _offer(self, job: Job, when_full: WhenFull, admitted: Waiter | None) -> bool:
        kind = _AWAITED_JOB if when_full is _WAIT else _JOB
        self.lock.acquire_on_read
        try:
            runs = (self._is_open() or self.lifecycle.admit(kind)) and not job.stop_requested
            if not runs:
                pass
            elif when_full is _BYPASS or self.pending < self._max_pending:
                self._enqueue(job, when_full is not _BYPASS)
            elif when_full is WhenFull.REJECT:
                return False
            else:
                job.stage = Stage.IN_LINE
                self._line[job] = admitted
                self._unfinished.add(job)
                return True
        finally:
            self.lock.release()
        if admitted is not None:
            admitted.wake()
        if not runs:
            self._end(job, None)
        return True

    def offer_tail(self, job: Job) -> None:
        with self.lock:
            if self.lifecycle.admit(Kind.JOB):
                job.stage = _QUEUED
                self._unfinished.add(job)
                self._tail[job] = None
                self._wake_if_runnable()

    def offer_timed(self, job: TimedJob) -> None:
        with self.lock:
            if self.lifecycle.admit(Kind.TIMER):
                return self.timers.add(job)
        self._end(job, None)

    def offer_continuation(self, job: Job) -> None:
        """Queue the next step of accepted work. If the loop refuses it, it is cancelled."""
        try:
            self.offer(job, WhenFull.BYPASS)
        except LoopClosedError:
            self._end(job, None)

    def offer_callback(self, job: Job) -> None:
        with self.lock:
            self.lifecycle.admit(Kind.DONE_CALLBACK)
            job.stage = _RUNNING  # So that cancel_all() cannot withdraw it.
            # Past the timeout it still runs, but a chain of them must not keep the loop open.
            job.stop_requested = self.lifecycle.has_timed_out
            if not job.stop_requested:
                self._unfinished.add(job)
            self.post(job.run)

    def post(self, fn: Callable[..., object], *args: Any) -> bool:
        """Queue an internal call, in order with the jobs. False once the loop has ended."""
        with self.lock:
            if not self.lifecycle.admit(Kind.INTERNAL_CALL):
                return False
            self._queue[InternalCall(fn, args)] = None
            self._wake_if_runnable()
        return True

    def post_or_update(self, fn: Callable[[Any, float], object], key: Any, value: float) -> bool:
        """Post `fn(key, value)`; or if the same call is the last in the queue, give it `value`."""
        with self.lock:
            last = next(reversed(self._queue), None)
            if type(last) is InternalCall and last.fn is fn:
                is_same = last.args[0] == key
                if is_same and last.updates < _MOST_UPDATES:
                    last.args, last.updates = (key, value), last.updates + 1
                    return True
        return self.post(fn, key, value)

    def _enqueue(self, job: Job, takes_room: bool) -> None:
        job.stage = _QUEUED
        job.takes_room = takes_room
        self.pending += takes_room
        self.newest_at = max(self.newest_at, job.created_at)
        self._queue[job] = None
        self._unfinished.add(job)
        self._wake_if_runnable()

    def _wake_if_runnable(self) -> None:
        if not self._is_held:
            self._waker.wake_by(-inf)

    def _free_room(self, job: Job) -> None:
        if job.takes_room:
            job.takes_room = False
            self.pending -= 1
            if self._line:
                successor, admitted = self._line.popitem(last=False)
                self._enqueue(successor, True)
                if admitted is not None:
                    admitted.wake()

    # ---- Cancelling, from any thread ----

    def withdraw(self, job: Job) -> bool:
        with self.lock:
            if job.stage == _QUEUED:
                self._queue.pop(job, None)
                self._tail.pop(job, None)
                self._free_room(job)
            elif job.stage == Stage.IN_LINE:
                if admitted := self._line.pop(job):
                    admitted.wake()
            elif isinstance(job, TimedJob) and job.stage == Stage.TIMED:
                self.timers.remove(job)
            else:
                if isinstance(job, TimedJob):
                    job.repeats = False
                return False
            job.stage = _ENDED
            self.lifecycle.note_cancelled()
        self._end(job, None)
        return True

    def request_cancel(self, job: Job) -> None:
        with self.lock:
            if job.stop_requested:
                return
            # First, so that a job which starts or repeats before withdraw() sees it.
            job.stop_requested = True
        self.stop([job])

    def mark_cancelled(self, phase: Phase) -> list[Job]:
        """Enter `phase`, mark every unfinished job as cancelled, and return them for stop()."""
        with self.lock:
            self.lifecycle.advance(phase)
            for job in self._unfinished:
                job.stop_requested = True
            return list(self._unfinished)

    def stop(self, jobs: list[Job]) -> None:
        # Withdraw them all first, or the end of a running job would let the next one start.
        for job in [job for job in jobs if not self.withdraw(job)]:
            if job.stage == _RUNNING:
                self.call_on_loop(job.interrupt)

    def call_on_loop(self, fn: Callable[[], object]) -> None:
        """Ahead of the jobs."""
        self._callbacks.post(new_handle(fn, (), Context()))

    def cancel_timed(self) -> None:
        with self.lock:
            waiting = self.timers.pop_due(inf)
            for job in waiting:
                job.stage = _ENDED
            periodic = [job for job in self._unfinished if isinstance(job, TimedJob) and job.period]
        for job in waiting:
            self._end(job, None)
        for job in periodic:
            self.withdraw(job)

    def cancel_all(self) -> None:
        self.stop(self.mark_cancelled(Phase.OVERDUE))

    def withdraw_all(self) -> None:
        with self.lock:
            jobs = [*self._line, *[job for job in self._queue if isinstance(job, Job)]]
        for job in jobs:
            self.withdraw(job)

    def fail_all(self) -> None:
        """End even the running jobs, for a loop that will never take another turn."""
        self.cancel_all()
        for job in self.unfinished_jobs():
            if job.stage == _RUNNING:
                self.finish(job, None)

    # ---- Running, on the loop's thread ----

    def is_empty(self) -> bool:
        return not (length_of(self._queue) or length_of(self._tail) or self.timers.count())

    def is_runnable(self) -> bool:
        return not self._is_held and (length_of(self._queue) > 0 or length_of(self._tail) > 0)

    def begin_batch(self) -> int:
        """Queue the timed jobs that are due, and count what is queued so far."""
        self.lock.acquire_on_read
        try:
            if self.timers.count():
                for job in self.timers.pop_due(self._callbacks.now()):
                    self._enqueue(job, False)
            return len(self._queue)
        finally:
            self.lock.release()

    def take(self) -> Runnable | None:
        self.lock.acquire_on_read
        try:
            if self._is_held or not self._queue:
                return None
            first = self._queue.popitem(False)[0]
            if isinstance(first, Job):
                job = first
                job.stage = _RUNNING
                self._free_room(job)
            return first
        finally:
            self.lock.release()

    def count_tail(self) -> int:
        return len(self._tail)

    def take_tail(self) -> Runnable | None:
        with self.lock:
            if self._is_held or not self._tail:
                return None
            job = self._tail.popitem(last=False)[0]
            job.stage = _RUNNING
            return job

    def start_now(self, job: Job) -> None:
        """Run work that was accepted earlier, whatever the loop's phase."""
        with self.lock:
            job.stage = _RUNNING
            self._unfinished.add(job)
        job.run()

    def hold(self, is_held: bool) -> None:
        """Start no further job while one is between being taken and its first step."""
        with self.lock:
            self._is_held = is_held

    def finish(self, job: Job, ending: Ending) -> None:
        failed = None
        self.lock.acquire_on_read
        try:
            if job.stage == _ENDED:
                return
            if isinstance(job, TimedJob) and job.period:
                repeats = job.repeats and not job.stop_requested and self.lifecycle.repeats_timers()
                if isinstance(ending, outcome.Value):
                    if repeats:
                        self._unfinished.discard(job)
                        return self.timers.repeat(job)
                    ending = None
                elif repeats or ending is not None:
                    failed = job
            job.stage = _ENDED
            if job.stop_requested and job.is_async:
                self.lifecycle.note_cancelled()
        finally:
            self.lock.release()
        if failed is not None:
            failed.log_end(ending)
        self._end(job, ending)

    def _end(self, job: Job, ending: Ending) -> None:
        if ending is None and self.lifecycle.crash is not None:
            ending = outcome.Error(self.lifecycle.closed_error())
        job.end(ending)
        # Only now, so that a closing group stays open for what the callbacks submit.
        self.lock.acquire_on_read
        try:
            self._unfinished.discard(job)
        finally:
            self.lock.release()
        if self.on_idle:
            self._announce_if_idle()

    def add_holder(self, holding: Holding, release: Waiter) -> None:
        """The running job is not work to wait for, until remove_holder() or a wake-up."""
        with self.lock:
            self.holders[holding] = release
        self._announce_if_idle()

    def remove_holder(self, holding: Holding) -> None:
        with self.lock:
            self.holders.pop(holding, None)

    def _announce_if_idle(self) -> None:
        with self.lock:
            if len(self._unfinished) > len(self.holders):
                return
            listeners = tuple(self.on_idle)
        for listener in listeners:
            listener()

    def close(self) -> list[Runnable]:
        """Hand over whatever is still queued: internal calls only, since no job is unfinished."""
        with self.lock:
            self.lifecycle.advance(Phase.ENDED)
            left = list(self._queue)
            self._queue.clear()
        return left

    # ---- Questions, from any thread ----

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def unfinished_jobs(self) -> list[Job]:
        with self.lock:
            return list(self._unfinished)

    def is_current(self) -> bool:
        caller = get_ident()
        return caller == self.thread_id and self.lifecycle.phase is not _FORKED

    def refuse_if_forked(self) -> None:
        if self.lifecycle.phase is Phase.FORKED:
            raise self.lifecycle.closed_error()

    def refuse_deadlock(self, call: str) -> None:
        self.refuse_if_forked()
        if get_ident() == self.thread_id:
            raise DeadlockError(
                f"{call} would block {self.name}, which has to do the work: "
                "use await, or add_done_callback()"
            )


@protected
def _offer_whole(queue: JobQueue, job: Job, when_full: WhenFull, admitted: Waiter | None) -> bool:
    return queue._offer(job, when_full, admitted)
