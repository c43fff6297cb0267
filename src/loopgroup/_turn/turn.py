"""One turn of a loop."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _clock, _lists
from .._bridge.waiter import Host
from .._errors import logger
from .._selectors.contract import Selector
from .callbacks import Callbacks, Runnable
from .deadlines import Deadlines
from .job import InternalCall
from .jobs import JobQueue
from .poller import SEND_DELAY, Poller, Watch
from .strategy import Select, wait_when_idle
from .tls_gate import TlsGate
from .waker import Waker
from .wrong_thread import WrongThreadPolicy

# Compiled, these names are C functions, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declarations, and still catches undefined names)
monotonic: Callable[[], float]
drop_front: Callable[[list[Any], int], None]
globals().update(monotonic=_clock.monotonic, drop_front=_lists.drop_front)

JOBS_PER_LOOK = 64
TURNS_PER_CALL = 16
TURNS_TO_REPLY = 2  # One to receive, and one for the checkpoint of a send.
RECENT = 50e-6  # Seconds for which a poll will do for a task that only moves items in memory.
# A selector that still fails after this many rebuilds in a row will not get better.
MAX_SELECT_FAILURES = 8
LONGEST_SLEEP = 86400.0
FOREVER = float("inf")


def _real_now() -> float:
    return monotonic()


class Turn:
    """Everything that a loop's thread works on. Other threads read only its counters."""

    def __init__(
        self,
        name: str,
        open_selector: Callable[[], Selector],
        *,
        manual_now: Callable[[], float] | None = None,
        select_strategy: Callable[[bool], Select] = wait_when_idle,
        io_ratio: int = 50,
        max_pending: int | None = None,
        rebuild_threshold: int = 512,
        max_sleep: float | None = 1.0,
        wrong_thread: WrongThreadPolicy | None = None,
    ) -> None:
        self.name = name
        self.now = manual_now or _real_now
        self._manual_time = manual_now is not None
        self._io_ratio = io_ratio
        self._rebuild_threshold = rebuild_threshold
        self._max_sleep = FOREVER if max_sleep is None else min(max_sleep, LONGEST_SLEEP)
        wrong_thread = wrong_thread or WrongThreadPolicy(None)
        selector = open_selector()
        self.waker = Waker(selector.wake)
        self.callbacks = Callbacks(self.waker, self.now, wrong_thread)
        self.poller = Poller(selector, open_selector, self.callbacks)
        self.jobs = JobQueue(name, self.callbacks, max_pending)

        # Set by the layers above, before the first turn.
        self.handle: object = None  # Its EventExecutor, if it has one.
        self.debug_runner: Callable[[Runnable], None] = lambda step: step.run()
        self.survives_exit = False

        # Loop thread only.
        self.select_strategy = None if select_strategy is wait_when_idle else select_strategy
        self.tls_gate = TlsGate()
        self.deadlines = Deadlines(self.callbacks.timers)
        self.host: Host | None = None  # Of any task that is running here, where that is known.
        self.connections: set[Watch] = set()
        self.current_channel: object = None  # The one whose Context has been entered.
        self.is_in_job = False
        self.on_connection_gone: Callable[[], None] | None = None
        self.when_idle: list[Callable[[], None]] = []
        self.stopping = False
        self._empty_selects = 0
        self._select_failures = 0
        self._turns_since_poll = 0
        self._polled_at = 0.0  # The last time that _has_recent_poll() asked for one.
        self._expects_reply = False
        self._counted_until = monotonic()  # In busy_seconds.
        self._waited = 0.0  # Since then.

        # Written by the loop thread, read by any.
        self.turns = 0
        self.steps = 0
        self.is_running = False  # From a run's first turn.
        self.selecting = True
        self.busy_seconds = 0.0

    @property
    def doorbell(self) -> Waker:
        """The name by which the tests of release 0.1, which must still pass, know the waker."""
        return self.waker

    def begin(self, stopping: bool) -> None:
        self.stopping = stopping
        self._counted_until = monotonic()

    def run_some(self) -> None:
        """A turn, and a few more while callbacks are waiting.

        Python runs signal handlers between calls, so only the first turn may sleep.
        """
        self.is_running = True
        try:
            for _ in range(TURNS_PER_CALL):
                self.run_once()
                if self.stopping or not self.callbacks.ready:
                    break
        finally:
            self.tls_gate.end_batch(self.steps)
            self._count_busy_time()

    def run_once(self) -> None:
        callbacks = self.callbacks
        self.turns += 1
        self._waited += self._select()
        if self.host is not None:
            self.host.may_skip_poll = False
        if callbacks.timers.live or not self.deadlines.is_empty():
            now = self.read_clock()
            self.deadlines.pop_due(now, callbacks.ready)
            callbacks.timers.pop_due(now, callbacks.ready)
        self.run_batch()
        if not self.jobs.is_empty():
            self._run_jobs(monotonic() - self._counted_until - self._waited)
            self._count_busy_time()
        if self.stopping:
            self.send_flushed()

    def _count_busy_time(self) -> None:
        now = monotonic()
        self.busy_seconds += now - self._counted_until - self._waited
        self._counted_until, self._waited = now, 0.0

    def _select(self) -> float:
        """Send, wait and read. Return the seconds spent waiting."""
        callbacks = self.callbacks
        busy = bool(callbacks.ready) or callbacks.has_foreign or self.jobs.is_runnable()
        may_sleep = not busy
        select = True
        if self.select_strategy is not None:
            choice = self.select_strategy(busy)
            if not isinstance(choice, Select):
                raise TypeError(f"select_strategy returned {choice!r}: return a loopgroup.Select")
            may_sleep = may_sleep and choice is Select.WAIT
            select = choice is not Select.SKIP
        elif busy and self._can_skip_poll():
            self._turns_since_poll += 1
            self.selecting = False
            if callbacks.has_foreign:
                callbacks.admit_foreign()
            return 0.0

        self.tls_gate.end_batch(self.steps)
        self._turns_since_poll = 0
        self._expects_reply = False
        timeout = 0.0
        if may_sleep and not self.stopping and not self.when_idle:
            timeout = self._prepare_to_sleep()
        elif callbacks.has_foreign:
            callbacks.admit_foreign()
        queued = len(callbacks.ready)
        selector = self.poller.selector
        self.selecting = True
        try:
            found = self.poller.exchange(None if timeout == FOREVER else timeout, select)
            self._select_failures = 0
        except OSError as error:
            found = self._recover_from(error)
        finally:
            self.selecting = False
            woken = timeout != 0 and self.waker.end_sleep()
        waited = selector.waited if timeout != 0 else 0.0

        if callbacks.has_foreign:
            self._admit_ahead_of_io(queued)
        if found or woken or waited >= timeout or callbacks.ready:
            self._empty_selects = 0
        elif not selector.interrupted:  # By a signal, such as a profiler's.
            self._note_empty_select()
        if self.when_idle and not busy and not callbacks.ready:
            self._announce_idle()
        self.tls_gate.enter(self.steps)
        return waited

    def expect_reply(self) -> None:
        """A stream's task has been woken. Its answer need not wait for two more polls."""
        self._expects_reply = True

    def _can_skip_poll(self) -> bool:
        """Otherwise every turn polls, so that I/O is seen as soon as on the stock loop."""
        if self.poller.flushed:
            return False
        if not self.poller.watches:
            return True
        if self._expects_reply and self._turns_since_poll < TURNS_TO_REPLY:
            return True
        return self.host is not None and self.host.may_skip_poll and self._has_recent_poll()

    def _has_recent_poll(self) -> bool:
        """For a lone task only. Another may have yielded in order to see I/O."""
        if len(self.callbacks.ready) != 1:
            return False
        now = monotonic()
        if now - self._polled_at < RECENT:
            return True
        self._polled_at = now
        return False

    def _prepare_to_sleep(self) -> float:
        """Return for how long. Unless that is 0, the waker has been told."""
        timers = self.jobs.timers
        # Both, since a timer that is being added may show in one and not yet in the other.
        armed, live = timers.count_ever_armed(), timers.count()
        deadline = self.next_deadline()
        # Say so before looking, at the clock too: whoever changes what is looked at below,
        # be it a signal handler on this very thread, is then either seen or wakes us.
        self.waker.begin_sleep(deadline)
        timeout = self._max_sleep
        callbacks = self.callbacks
        has_work = bool(callbacks.ready) or callbacks.has_foreign or self.jobs.is_runnable()
        if has_work or timers.count_ever_armed() != armed or timers.count() != live:
            timeout = 0.0
        elif deadline != FOREVER:
            remaining = deadline - self.read_clock()
            if remaining <= 0:
                timeout = 0.0
            elif not self._manual_time:
                timeout = min(timeout, remaining, LONGEST_SLEEP)
        if not timeout:
            self.waker.end_sleep()
        return timeout

    def has_manual_time(self) -> bool:
        return self._manual_time

    def read_clock(self) -> float:
        return self.now() if self._manual_time else monotonic()

    def _admit_ahead_of_io(self, queued: int) -> None:
        ready = self.callbacks.ready
        events = ready[queued:]
        del ready[queued:]
        self.callbacks.admit_foreign()
        ready.extend(events)

    def _note_empty_select(self) -> None:
        self._empty_selects += 1
        if 3 <= self._rebuild_threshold <= self._empty_selects:
            logger.warning(
                "%s: the selector returned early %d times in a row; rebuilding it",
                self.name,
                self._empty_selects,
            )
            self._empty_selects = 0
            self._try_rebuild()

    def _recover_from(self, error: OSError) -> int:
        if isinstance(error, TimeoutError):  # No select fails so: it is from an alarm's handler.
            raise error
        self._select_failures += 1
        if self._select_failures > MAX_SELECT_FAILURES:
            raise error
        logger.warning("%s: the selector failed (%s); rebuilding it", self.name, error)
        self._try_rebuild()
        return 1

    def _try_rebuild(self) -> None:
        try:
            self.poller.rebuild()
        except OSError as error:
            logger.warning("%s: keeping the old selector, for want of a new: %s", self.name, error)

    def _announce_idle(self) -> None:
        if self.next_deadline() > self.now() and not self.jobs.is_runnable():
            listeners, self.when_idle = self.when_idle, []
            for listener in listeners:
                listener()

    def next_deadline(self) -> float:
        deadline = min(self.callbacks.timers.next_deadline(), self.deadlines.earliest())
        if not self.jobs.timers.count():
            return deadline
        self.jobs.lock.acquire_on_read  # noqa: B018 (on 3.14, `with` would cost a Python call)
        try:
            return min(deadline, self.jobs.timers.next_deadline())
        finally:
            self.jobs.lock.release()

    def run_batch(self) -> None:
        ready = self.callbacks.ready
        if not ready:
            return
        if len(ready) == 1:  # It needs no copy.
            return self.run_step(ready.pop(0))
        # What these callbacks queue waits a turn, so it cannot starve the sockets.
        batch = ready[:]
        drop_front(ready, len(batch))
        index = 0
        try:
            for index in range(len(batch)):
                item = batch[index]
                batch[index] = None
                self.run_step(item)
        except BaseException:
            ready[:0] = batch[index + 1 :]
            raise
        item = None  # As in Handle.run().

    def run_step(self, item: Runnable) -> None:
        self.steps += 1
        try:
            if self.callbacks.is_strict:  # In debug mode.
                self.debug_runner(item)
            else:
                item.run()
        except BaseException as error:
            if not self._survives(item, error):
                raise
        item = None  # type: ignore[assignment]  # As in Handle.run().
        poller = self.poller
        if poller.flushed:
            now = monotonic()
            if now - poller.flushed_at >= SEND_DELAY:
                self.tls_gate.leave(self.steps)
                poller.exchange(0.0, False)
                self.tls_gate.enter(self.steps)

    def _survives(self, item: Runnable, error: BaseException) -> bool:
        """Report a step's failure, unless it is one that ends the run."""
        if not self.survives_exit and isinstance(error, SystemExit | KeyboardInterrupt):
            return False
        name = getattr(getattr(item, "callback", None), "__qualname__", None)
        message = "Exception in callback " + (repr(item) if name is None else f"{name}()")
        self.jobs.report({"message": message, "exception": error, "handle": item})
        return True

    def send_flushed(self) -> None:
        """Give the kernel all that it will take, for a loop that is about to stop."""
        for watch in self.poller.flushed:
            watch.send_now()

    def _run_jobs(self, io_seconds: float) -> None:
        jobs = self.jobs
        deadline = FOREVER
        if self._io_ratio < 100:
            deadline = monotonic() + io_seconds * (100 - self._io_ratio) / self._io_ratio
        for count in range(1, jobs.begin_batch() + 1):
            job = jobs.take()
            if job is None:
                break
            self.is_in_job = type(job) is not InternalCall
            try:
                self.run_step(job)
            finally:
                self.is_in_job = False
            if count % JOBS_PER_LOOK == 0 and monotonic() >= deadline:
                break
        for _ in range(jobs.count_tail()):
            job = jobs.take_tail()
            if job is None:
                break
            self.run_step(job)

    def close(self) -> None:
        self.host = None  # A later thread may get this one's id.
        self.callbacks.close()
        self.deadlines.clear()
        self.poller.close()
        self.connections.clear()
