"""A loop's job queue: what it accepts, in what order, and what becomes of it."""

from __future__ import annotations

import enum
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from math import inf
from typing import Any

import outcome

from .._bridge.cancellation import Ending
from .._bridge.future import Future
from .._errors import DeadlockError, LoopClosedError, logger
from .callbacks import Callbacks, Runnable, TimerHandle, TimerHeap, new_handle
from .job import Errand, Job, Stage, TimedJob


class Room(enum.Enum):
    """What an offer does about `max_pending`."""

    NEEDED = "fail if there is none"
    AWAITED = "wait in line for it"
    EXEMPT = "take none"


class Mercy(enum.IntEnum):
    """What a closing loop does with the work that it still admits."""

    FULL = enum.auto()  # Runs it.
    CLEAN_UP = enum.auto()  # Runs only what is awaited: that is cancelled work cleaning up.
    NONE = enum.auto()  # Cancels it: the shutdown timeout has passed.


def _log(context: dict[str, Any]) -> None:
    logger.error("%s", context["message"], exc_info=context.get("exception"))


class JobQueue:
    def __init__(self, name: str, callbacks: Callbacks, max_pending: int | None) -> None:
        self.name = name
        self._callbacks = callbacks
        self._doorbell = callbacks.doorbell
        self.lock = callbacks.doorbell.lock
        self._max_pending = inf if max_pending is None else max_pending

        # Set by the layers above, before the first job.
        self.report: Callable[[dict[str, Any]], None] = _log
        self.spawn: Callable[[Coroutine[Any, Any, None], Context, str], object]

        # Any thread, holding lock. The loop also reads the two flags without it, as hints
        # that it checks again before it sleeps; statistics read the counts without it.
        self.start_thread: Callable[[], None] | None = None
        self._queue: OrderedDict[Runnable, None] = OrderedDict()
        self._line: OrderedDict[Job, threading.Event | None] = OrderedDict()
        self._tail: deque[Job] = deque()
        self.timers = TimerHeap()
        self._unfinished: set[Job] = set()
        self._held = False
        self.runnable = False
        self.needs_turn = False
        self.pending = 0
        self.tail_count = 0
        self.failed_futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        self.admit: Callable[[], bool] | None = None
        self.on_idle: list[Callable[[], None]] = []
        self.mercy = Mercy.FULL
        self.cut_short = False
        self.refusal: str | None = None
        self.crash: BaseException | None = None
        self.forked = False
        self._takes_errands = True

        # Written by the loop thread, read by any.
        self.thread_id = 0

    # ---- Offering, from any thread ----

    def offer(self, job: Job, room: Room, admitted: threading.Event | None = None) -> bool:
        """False if it needs room and there is none. `admitted` is set once it has room."""
        with self.lock:
            runs = self.open_door(awaited=room is Room.AWAITED) and not job.stop_requested
            if not runs:
                pass
            elif room is Room.EXEMPT or self.pending < self._max_pending:
                self._enqueue(job, takes_room=room is not Room.EXEMPT)
            elif room is Room.NEEDED:
                return False
            else:
                job.stage = Stage.IN_LINE
                self._line[job] = admitted
                self._unfinished.add(job)
                return True
        if admitted is not None:
            admitted.set()
        if not runs:
            self._end(job, None)
        return True

    def offer_tail(self, job: Job) -> None:
        with self.lock:
            if self.open_door():
                job.stage = Stage.QUEUED
                self._unfinished.add(job)
                self._tail.append(job)
                self.tail_count += 1
                self._announce()

    def offer_timed(self, job: TimedJob) -> None:
        with self.lock:
            self.open_door()
            if self.admit is None:
                job.rank = self.timers.next_rank
                self._arm(job)
                return
        self._end(job, None)  # A closing loop keeps no timers.

    def offer_sequel(self, job: Job) -> None:
        """Queue the next step of accepted work. If the loop refuses it, it is cancelled."""
        try:
            self.offer(job, Room.EXEMPT)
        except LoopClosedError:
            self._end(job, None)

    def offer_callback(self, job: Job) -> None:
        """Queue a done callback: the end of accepted work, which a closing loop still owes."""
        with self.lock:
            if self.refusal is not None or self.start_thread is not None:
                self.open_door()
            job.stage = Stage.RUNNING  # So that cancel_all() cannot withdraw it.
            self._unfinished.add(job)
            self.run_errand(job.run)

    def run_errand(self, fn: Callable[..., object], *args: Any) -> bool:
        """Queue an internal call for a loop that has started. False once it has ended."""
        with self.lock:
            if self.forked:
                raise self.closed_error()
            if self._takes_errands:
                self._queue[Errand(fn, args)] = None
                self._announce()
            return self._takes_errands

    def open_door(self, *, awaited: bool = False) -> bool:
        """Holding the lock: raise if work is refused, else say whether it may run."""
        if self.refusal is not None:
            raise self.closed_error()
        if self.admit is not None:
            if not self.admit():
                raise self.closed_error()
            if self.mercy is Mercy.NONE:
                self.cut_short = True
                return False
            if self.mercy is Mercy.CLEAN_UP and not awaited:
                return False
        if self.start_thread is not None:
            self.start_thread()
        return True

    def _enqueue(self, job: Job, *, takes_room: bool) -> None:
        job.stage = Stage.QUEUED
        job.takes_room = takes_room
        self.pending += takes_room
        # In this order, a Ctrl-C in between leaves nothing that a shutdown would wait for.
        self._queue[job] = None
        self._unfinished.add(job)
        self._announce()

    def _announce(self) -> None:
        self.needs_turn = True
        if not self._held:
            self.runnable = True
            self._doorbell.ring()

    def _arm(self, job: TimedJob) -> None:
        job.stage = Stage.TIMED
        self.needs_turn = True
        if job.deadline < self.timers.earliest:
            self._doorbell.ring()
        job.timer = self.timers.add(job.deadline, job.rank, job, (), None)

    def _free_room(self, job: Job) -> None:
        if job.takes_room:
            job.takes_room = False
            self.pending -= 1
            if self._line:
                successor, admitted = self._line.popitem(last=False)
                self._enqueue(successor, takes_room=True)
                if admitted is not None:
                    admitted.set()

    # ---- Cancelling, from any thread ----

    def withdraw(self, job: Job) -> bool:
        with self.lock:
            if job.stage is Stage.QUEUED:
                if job in self._queue:
                    del self._queue[job]
                else:
                    self._tail.remove(job)
                    self.tail_count -= 1
                self._free_room(job)
            elif job.stage is Stage.IN_LINE:
                if admitted := self._line.pop(job):
                    admitted.set()
            elif isinstance(job, TimedJob) and job.stage is Stage.TIMED and job.timer:
                job.timer.cancel()
            else:
                if isinstance(job, TimedJob):
                    job.repeats = False
                return False
            job.stage = Stage.ENDED
            self.cut_short |= self.mercy is Mercy.NONE
        self._end(job, None)
        return True

    def request_cancel(self, job: Job) -> None:
        with self.lock:
            if job.stop_requested:
                return
            # First, so that a job which starts or repeats before withdraw() sees it.
            job.stop_requested = True
        self.stop([job])

    def condemn(self, mercy: Mercy) -> list[Job]:
        """Mark every unfinished job as cancelled, and return them for stop()."""
        with self.lock:
            self.mercy = max(self.mercy, mercy)
            for job in self._unfinished:
                job.stop_requested = True
            return list(self._unfinished)

    def stop(self, jobs: list[Job]) -> None:
        # Withdraw them all first, or the end of a running job would let the next one start.
        for job in [job for job in jobs if not self.withdraw(job)]:
            if job.stage is Stage.RUNNING:
                self._callbacks.post(new_handle(job.interrupt, (), Context()))

    def cancel_timed(self) -> None:
        timers: list[TimerHandle] = []
        with self.lock:
            self.timers.pop_due(inf, timers)
            for timer in timers:
                timer.callback.stage = Stage.ENDED
            periodic = [job for job in self._unfinished if isinstance(job, TimedJob) and job.period]
        for timer in timers:
            self._end(timer.callback, None)
        for job in periodic:
            self.withdraw(job)

    def cancel_all(self) -> None:
        self.stop(self.condemn(Mercy.NONE))

    def withdraw_all(self) -> None:
        with self.lock:
            jobs = [*self._line, *(job for job in self._queue if isinstance(job, Job))]
        for job in jobs:
            self.withdraw(job)

    def fail_all(self) -> None:
        """End even the running jobs, for a loop that will never take another turn."""
        self.cancel_all()
        with self.lock:
            jobs = [job for job in self._unfinished if job.stage is Stage.RUNNING]
        for job in jobs:
            self.finish(job, None)

    # ---- Running, on the loop's thread ----

    def next_deadline(self) -> float:
        """Call it holding the lock."""
        return self.timers.next_deadline()

    def begin_batch(self) -> int:
        """Queue the timed jobs that are due, and count what is queued so far."""
        with self.lock:
            if self.timers.live:
                due: list[TimerHandle] = []
                self.timers.pop_due(self._callbacks.now(), due)
                for timer in due:
                    self._enqueue(timer.callback, takes_room=False)
            self._update_flags()
            return len(self._queue)

    def take(self) -> Runnable | None:
        with self.lock:
            if self._held or not self._queue:
                self._update_flags()
                return None
            job = self._queue.popitem(last=False)[0]
            if isinstance(job, Job):
                job.stage = Stage.RUNNING
                self._free_room(job)
            if not self._queue:
                self._update_flags()
            return job

    def take_tail(self) -> Job | None:
        with self.lock:
            if self._held or not self._tail:
                return None
            job = self._tail.popleft()
            job.stage = Stage.RUNNING
            self.tail_count -= 1
            self._update_flags()
            return job

    def start_now(self, job: Job) -> None:
        """Run work that was accepted earlier, whatever the loop's state."""
        with self.lock:
            job.stage = Stage.RUNNING
            self._unfinished.add(job)
        job.run()

    def hold(self, held: bool) -> None:
        """Start no further job while one is between being taken and its first step."""
        with self.lock:
            self._held = held
            self._update_flags()

    def _update_flags(self) -> None:
        queued = bool(self._queue or self._tail)
        self.runnable = queued and not self._held
        self.needs_turn = queued or self.timers.live > 0

    def finish(self, job: Job, ending: Ending) -> None:
        with self.lock:
            if job.stage is Stage.ENDED:
                return
            if isinstance(job, TimedJob) and job.period and isinstance(ending, outcome.Value):
                if job.repeats and not job.stop_requested and self.admit is None:
                    since = job.deadline if job.fixed_rate else self._callbacks.now()
                    job.deadline = since + job.period
                    self._unfinished.discard(job)
                    self._arm(job)
                    return
                ending = None
            job.stage = Stage.ENDED
            self.cut_short |= self.mercy is Mercy.NONE and job.is_async
        self._end(job, ending)

    def _end(self, job: Job, ending: Ending) -> None:
        if ending is None and self.crash is not None:
            ending = outcome.Error(self.closed_error())
        with self.lock:
            on_end = job.on_end
            job.stage = Stage.ENDED
            job.ending = ending
            job.call = job.on_end = None
        assert on_end is not None
        try:
            on_end(job)
        except BaseException as error:
            self.report({"message": "Exception in a job's done callback", "exception": error})
        # Only now, so that a closing group stays open for what the callbacks submit.
        with self.lock:
            self._unfinished.discard(job)
            listeners = () if self._unfinished else tuple(self.on_idle)
        for listener in listeners:
            listener()

    def refuse_errands(self) -> list[Runnable]:
        """Hand over whatever is still queued: errands only, since no job is unfinished."""
        with self.lock:
            self._takes_errands = False
            left = list(self._queue)
            self._queue.clear()
        return left

    # ---- Questions, from any thread ----

    @property
    def unfinished(self) -> int:
        return len(self._unfinished)

    def closed_error(self) -> LoopClosedError:
        error = LoopClosedError(
            self.refusal
            or f"{self.name} is shutting down and takes no new work: submit before leaving "
            "the group's block, or give the group a quiet_period"
        )
        error.__cause__ = self.crash
        return error

    def note_failure(self, future: Future[Any]) -> None:
        with self.lock:
            self.failed_futures.add(future)

    def refuse_deadlock(self, call: str) -> None:
        if self.forked:
            raise self.closed_error()
        if threading.get_ident() == self.thread_id:
            raise DeadlockError(
                f"{call} would block {self.name}, which has to do the work: "
                "use await, or add_done_callback()"
            )

    def disown(self) -> None:
        """In a forked child, where the thread is gone and may have left the lock held."""
        self._doorbell.renew_lock()
        self.lock = self._doorbell.lock
        self._doorbell.asleep = False
        self.forked = True
        self.refusal = (
            f"{self.name} was made before fork(), and its thread lives in the parent: "
            "open a new EventLoopGroup in the child"
        )
