"""A graceful shutdown of one loop, or of several together."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context

from .._errors import logger
from .._locks import Lock
from .._turn.clock import Clock
from .._turn.jobs import Mercy
from .thread import LoopThread

# What the teardown gets if the timeout has passed before it begins.
_GRACE = 1.0
# A loop that is in the same step for this long after the timeout is reported as blocked.
_STUCK_AFTER = 0.1


class _Countdown:
    """Runs out by the real clock or a manual one, whichever is first. It never changes."""

    def __init__(self, seconds: float, clock: Clock | None) -> None:
        self._clock = clock
        self._real_end = time.monotonic() + seconds
        self._manual_end = clock.now() + seconds if clock else 0.0

    def remaining(self) -> float:
        if self._clock is not None and self._clock.now() >= self._manual_end:
            return 0.0
        return min(max(self._real_end - time.monotonic(), 0.0), threading.TIMEOUT_MAX)


class Shutdown:
    """It has a thread of its own, since any of the loops may be blocked.

    Every step is safe to repeat, so a loop's own shutdown may overlap its group's.
    """

    def __init__(
        self,
        loops: Sequence[LoopThread],
        quiet_period: float,
        timeout: float,
        clock: Clock | None,
        on_end: Callable[[], None],
    ) -> None:
        self._loops = loops
        self._quiet_period = quiet_period
        self.timeout = timeout
        self._clock = clock
        self._on_end = on_end
        self._deadline = _Countdown(timeout, clock)
        self._news = threading.Event()
        # Taken inside a job queue's lock, and so never around one.
        self._lock = Lock()
        # Any thread, holding _lock. The flag is also read without it, as a hint.
        self._is_launched = False
        self._thread: threading.Thread | None = None
        self._quiet: _Countdown | None = _Countdown(quiet_period, clock)

    def start(self, abort: bool = False) -> None:
        """It may be called again, as it must be if a Ctrl-C cut the first call short."""
        if not self._is_launched:
            for loop in self._loops:
                with loop.jobs.lock:
                    loop.jobs.on_idle.append(self._news.set)
                loop.begin_closing(self._admit)
        if abort:
            self.abort()  # First, so that a job whose timer is cancelled is cancelled itself.
        if not self._is_launched:
            for loop in self._loops:
                loop.announce_closing()
            self._launch()

    def _launch(self) -> None:
        must_wait = self._quiet_left() or any(loop.thread for loop in self._loops)
        thread = threading.Thread(target=self._run, name="loopgroup-shutdown", daemon=True)
        with self._lock:
            if self._is_launched:
                return
            self._is_launched = True
            self._thread = thread
        if must_wait:
            try:
                return Context().run(thread.start)
            except RuntimeError:  # No thread to be had, so this one does the waiting.
                if self._is_on_loop():
                    with self._lock:
                        self._is_launched = False
                    raise
        self._run()

    def abort(self) -> None:
        """Cancel the work instead of letting it finish. Only once, to spare its clean-up."""
        with self._lock:
            if self._quiet is None:
                return
            self._quiet = None
        self._cancel_work(Mercy.CLEAN_UP)
        self._news.set()

    def _cancel_work(self, mercy: Mercy) -> None:
        # Choose the jobs on every loop before stopping any: their clean-up may start more.
        with self._all_queues_locked():
            condemned = [loop.jobs.condemn(mercy) for loop in self._loops]
        for loop, jobs in zip(self._loops, condemned, strict=True):
            loop.teardown.abort_channels = True
            loop.jobs.stop(jobs)
            loop.post(loop.teardown.poke)

    def join(self) -> None:
        """Call it once `on_end` has been, when the thread is all but gone."""
        thread = self._thread
        if thread is not None and thread.is_alive() and thread is not threading.current_thread():
            thread.join()

    def clock_moved(self) -> None:
        self._news.set()

    def when_settled(self, report: Callable[[int, float], None]) -> None:
        report(0, float("inf"))

    def _is_on_loop(self) -> bool:
        caller = threading.get_ident()
        return any(loop.jobs.thread_id == caller for loop in self._loops)

    def _admit(self) -> bool:
        with self._lock:
            if self._quiet_left():
                self._quiet = _Countdown(self._quiet_period, self._clock)
                return True
        return self._is_on_loop()

    def _quiet_left(self) -> float:
        with self._lock:
            return min(self._quiet.remaining(), self._deadline.remaining()) if self._quiet else 0.0

    def _run(self) -> None:
        if self._clock is not None:
            self._clock._attach(self)
        try:
            self._finish_work()
            self._end_threads()
        finally:
            if self._clock is not None:
                self._clock._detach(self)
            self._on_end()

    def _finish_work(self) -> None:
        if self._wait(self._seal, self._deadline):
            return
        self._cancel_work(Mercy.NONE)
        self._report_blocked(self._seal)
        self._wait(self._seal, None)

    def _end_threads(self) -> None:
        for loop in self._loops:
            loop.termination.add_done_callback(lambda _: self._news.set())
            loop.finish()
        limit = self._deadline if self._deadline.remaining() else _Countdown(_GRACE, None)
        if not self._wait(self._have_ended, limit):
            for loop in self._loops:
                loop.post(loop.teardown.hurry)
            self._cancel_work(Mercy.NONE)
            self._report_blocked(self._have_ended)
        for loop in self._loops:
            if loop.thread is not None:
                loop.thread.join()
            loop.termination.exception()  # One with no thread may be another shutdown's to end.

    def _wait(self, condition: Callable[[], bool], limit: _Countdown | None) -> bool:
        while True:
            self._news.clear()  # Before looking, or news between the two would be erased.
            quiet_left = self._quiet_left()
            if condition():
                return True
            if limit is not None and not limit.remaining():
                return condition()
            self._news.wait(quiet_left or (limit.remaining() if limit else None))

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
            if self._quiet_left() or any(loop.jobs.unfinished for loop in self._loops):
                return False
            for loop in self._loops:
                loop.jobs.refusal = loop.jobs.refusal or (
                    f"{loop.name} has shut down: submit work inside the group's block, "
                    "or open a new EventLoopGroup"
                )
            return True

    def _have_ended(self) -> bool:
        return all(loop.termination.done() for loop in self._loops)

    def _report_blocked(self, is_over: Callable[[], bool]) -> None:
        steps = [loop.step() for loop in self._loops]
        if self._wait(is_over, _Countdown(_STUCK_AFTER, None)):
            return
        for loop, step in zip(self._loops, steps, strict=True):
            if loop.step() == step and (stack := loop.stack()):
                logger.warning(
                    "%s is still busy at the shutdown timeout of %g s. A function cannot be "
                    "interrupted, so the wait goes on. It is at:\n%s",
                    loop.name,
                    self.timeout,
                    stack,
                )
