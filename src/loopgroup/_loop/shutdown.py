"""A graceful shutdown of one loop, or of several together."""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from operator import attrgetter
from typing import Any

from .._bridge.future import Future
from .._bridge.waiter import wake_all
from .._clock import monotonic
from .._errors import logger
from .._interrupts import protected
from .._locks import Lock
from .._turn.clock import ManualTime
from .._turn.lifecycle import Phase
from .dump import TaskRecord
from .inspection import dump_tasks, running_jobs
from .thread import LoopThread

# What the teardown gets if the timeout has passed before it begins.
_GRACE = 1.0
# A loop that is in the same step for this long after the timeout is reported as blocked.
_STUCK_AFTER = 0.1
# Cancelled work that is still cleaning up after this much longer is reported too.
_SLOW_CLEAN_UP = 0.5
_RANK = attrgetter("rank")


class _Countdown:
    """Runs out by the real clock or a manual one, whichever is first. It never changes."""

    def __init__(self, seconds: float, clock: ManualTime | None) -> None:
        self._clock = clock
        self._real_end = monotonic() + seconds
        self._manual_end = clock.now() + seconds if clock else 0.0

    def remaining(self) -> float:
        if self._clock is not None and self._clock.now() >= self._manual_end:
            return 0.0
        return min(max(self._real_end - monotonic(), 0.0), threading.TIMEOUT_MAX)


class Shutdown:
    """It has a thread of its own, since any of the loops may be blocked.

    Every step is safe to repeat, so a loop's own shutdown may overlap its group's. With
    `finishes_submitted`, the timeout starts only when the work submitted so far has ended.
    """

    def __init__(
        self,
        loops: Sequence[LoopThread],
        quiet_period: float,
        timeout: float,
        clock: ManualTime | None,
        on_end: Callable[[], None],
        *,
        finishes_submitted: bool = False,
    ) -> None:
        self._loops = loops
        self._quiet_period = quiet_period
        self._timeout = timeout
        self._clock = clock
        self._on_end = on_end
        self._finishes_submitted = finishes_submitted
        self._changed = threading.Event()
        # Taken inside a job queue's lock, and so never around one.
        self._lock = Lock()
        # Any thread, holding _lock. Each may be read without it, as a snapshot.
        self._deadline = _Countdown(math.inf if finishes_submitted else timeout, clock)
        self._quiet: _Countdown | None = _Countdown(quiet_period, clock)  # None once aborted.
        self._thread: threading.Thread | None = None
        # The jobs that the timeout found running. Written before `on_end`, and read after.
        self.stragglers: list[TaskRecord] = []

    @protected
    def start(self, abort: bool = False) -> None:
        """Any number of threads may call it, and for each the loops are closing on return."""
        for loop in self._loops:
            loop.begin_closing(self._admits_caller)
        if abort:
            self.abort()  # First, so that a job whose timer is cancelled is cancelled itself.
        for loop in self._loops:
            loop.announce_closing()
        self._launch()

    def _launch(self) -> None:
        must_wait = self._quiet_left() or any(loop.thread for loop in self._loops)
        with self._lock:
            if self._thread is not None:
                return
            thread = threading.Thread(target=self._run, name="loopgroup-shutdown", daemon=True)
            self._thread = thread
        if must_wait:
            try:
                return Context().run(thread.start)
            except RuntimeError:  # No thread to be had, so this one does the waiting.
                if self._is_on_loop():
                    with self._lock:
                        self._thread = None
                    raise
        self._run()

    @protected
    def abort(self) -> None:
        """Cancel the work instead of letting it finish. Only once, to spare its clean-up."""
        with self._lock:
            if self._quiet is None:
                return
            self._quiet = None
        self._cancel_work(Phase.ABORTING)
        self._changed.set()

    def _cancel_work(self, phase: Phase) -> None:
        # Choose the jobs on every loop before stopping any: their clean-up may start more.
        with self._all_queues_locked():
            cancelled = [loop.jobs.mark_cancelled(phase) for loop in self._loops]
        for loop, jobs in zip(self._loops, cancelled, strict=True):
            loop.teardown.abort_channels = True
            loop.jobs.stop(jobs)
            loop.post(loop.teardown.notify)

    def join(self) -> None:
        """Call it once `on_end` has been, when the thread is all but gone."""
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def clock_moved(self) -> None:
        self._changed.set()

    def when_settled(self, report: Callable[[int, float], None]) -> None:
        report(0, math.inf)

    def _is_on_loop(self) -> bool:
        caller = threading.get_ident()
        return any(loop.jobs.thread_id == caller for loop in self._loops)

    def _admits_caller(self) -> bool:
        with self._lock:
            if self._quiet_left():
                self._quiet = _Countdown(self._quiet_period, self._clock)
                return True
        return self._is_on_loop()

    def _quiet_left(self) -> float:
        with self._lock:
            return min(self._quiet.remaining(), self._deadline.remaining()) if self._quiet else 0.0

    def _run(self) -> None:
        for loop in self._loops:
            with loop.jobs.lock:
                loop.jobs.on_idle.append(self._changed.set)
        if self._clock is not None:
            self._clock.attach(self)
        try:
            if self._finishes_submitted:
                self._finish_submitted()
            self._finish_work()
            self._end_threads()
        finally:
            if self._clock is not None:
                self._clock.detach(self)
            self._on_end()

    def _finish_submitted(self) -> None:
        submitted: list[Future[Any]] = [each for loop in self._loops for each in loop.submitted()]
        while submitted and self._quiet is not None:
            latest = submitted.pop()
            latest.add_done_callback(lambda _: self._changed.set())
            self._wait(lambda: latest.done() or self._quiet is None, None)  # noqa: B023
        with self._lock:
            self._deadline = _Countdown(self._timeout, self._clock)

    def _finish_work(self) -> None:
        if self._wait(self._seal, self._deadline):
            return
        self._note_stragglers()
        self._cancel_work(Phase.OVERDUE)
        self._report_stuck(self._seal)
        self._wait(self._seal, None)

    def _note_stragglers(self) -> None:
        if not self.stragglers:
            self.stragglers = [job for loop in self._loops for job in running_jobs(loop)]
            for job in self.stragglers:  # The group may have no block to raise in.
                logger.info("still running at the shutdown timeout: %s", job)

    def _end_threads(self) -> None:
        for loop in self._loops:
            loop.termination.add_done_callback(lambda _: self._changed.set())
            loop.finish()
        limit = self._deadline if self._deadline.remaining() else _Countdown(_GRACE, None)
        if not self._wait(self._have_ended, limit):
            self._note_stragglers()
            for loop in self._loops:
                loop.post(loop.teardown.hurry)
            self._cancel_work(Phase.OVERDUE)
            self._report_stuck(self._have_ended)
        for loop in self._loops:
            if loop.thread is not None:
                loop.thread.join()
            loop.termination.exception()  # One with no thread may be another shutdown's to end.

    def _wait(self, condition: Callable[[], bool], limit: _Countdown | None) -> bool:
        while True:
            self._changed.clear()  # Before looking, or a change between the two would be erased.
            quiet_left = self._quiet_left()
            if condition():
                return True
            if limit is not None and not limit.remaining():
                return condition()
            self._changed.wait(quiet_left or (limit.remaining() if limit else None))

    @contextlib.contextmanager
    def _all_queues_locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as locks:
            for loop in self._loops:
                locks.enter_context(loop.jobs.lock)
            yield

    def _seal(self) -> bool:
        """Refuse all further work, if none is left anywhere."""
        # All the locks at once: work on its way from one loop to another is always
        # unfinished on at least one of them.
        with self._all_queues_locked():
            queues = [loop.jobs for loop in self._loops]
            if self._quiet_left() or any(jobs.unfinished > len(jobs.holders) for jobs in queues):
                return False
            if not any(jobs.unfinished for jobs in queues):
                for jobs in queues:
                    jobs.lifecycle.advance(Phase.SEALED)
                return True
            # Only open_per_loop() blocks are left, and they may well be waiting for us.
            innermost = max((each for jobs in queues for each in jobs.holders), key=_RANK)
            releases = [jobs.holders.pop(innermost) for jobs in queues if innermost in jobs.holders]
        wake_all(releases, 0)
        return False

    def _have_ended(self) -> bool:
        return all(loop.termination.done() for loop in self._loops)

    def _report_stuck(self, is_over: Callable[[], bool]) -> None:
        steps = [loop.step() for loop in self._loops]
        if self._wait(is_over, _Countdown(_STUCK_AFTER, None)):
            return
        turning = []
        for loop, step in zip(self._loops, steps, strict=True):
            if loop.step() == step and (stack := loop.stack()):
                logger.warning(
                    "%s is still busy at the shutdown timeout of %g s. A function cannot be "
                    "interrupted, so the wait goes on. It is at:\n%s",
                    loop.name,
                    self._timeout,
                    stack,
                )
            else:
                turning.append(loop)
        if self._wait(is_over, _Countdown(_SLOW_CLEAN_UP, None)):
            return
        if unfinished := [loop for loop in turning if loop.jobs.unfinished]:
            logger.warning(
                "work that was cancelled at the shutdown timeout of %g s has not ended, "
                "so the wait goes on:\n%s",
                self._timeout,
                dump_tasks(unfinished),
            )
