"""The handle on one loop that any thread may use."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from anyio.lowlevel import EventLoopToken

from .._bridge.future import Future
from .._checks import require_function
from .._interrupts import protected
from .._turn.executor import EventExecutor, submit_unbounded
from .._turn.job import travelling_context
from .options import Options
from .registration import Registrar
from .shutdown import Shutdown
from .thread import LoopState, LoopThread


@dataclass(frozen=True)
class LoopStatistics:
    """A loop's counters. They are read without stopping it, so each is a snapshot of its own."""

    name: str
    pending_jobs: int
    """Jobs that are queued and have not started: what `max_pending` bounds."""
    unfinished_jobs: int
    """Jobs that are queued, waiting for room, or running."""
    scheduled_jobs: int
    """Jobs that are waiting for their deadline."""
    channels: int
    """Open channels and asyncio stream transports."""
    turns: int
    wakeups: int
    """Times that another thread had to wake the loop."""
    selector_rebuilds: int
    busy_seconds: float
    """Time spent on anything but waiting, up to the end of the last turn."""


class EventLoop(EventExecutor, Registrar):
    """One thread and its selector. Get one from a group, or from `current_loop()`."""

    def __init__(self, name: str, index: int, options: Options, group: object) -> None:
        self._options = options
        self._thread = thread = LoopThread(name, options, group)
        EventExecutor.__init__(self, thread.turn, index, options.on_rejected)
        thread.turn.handle = self
        Registrar.__init__(self, lambda: thread.turn)
        self._shutdown: Shutdown | None = None  # Any thread, holding the job queue's lock.

    def __repr__(self) -> str:
        return f"<EventLoop {self.name} {self.state.name}>"

    @property
    def state(self) -> LoopState:
        return self._thread.state

    @property
    @protected
    def selector_name(self) -> str:
        """The `selector` option as resolved, or the class name of a selector of your own."""
        with self._thread.turn.jobs.lock:
            return self._thread.turn.poller.selector.name

    @property
    def token(self) -> EventLoopToken:
        """For `anyio.from_thread`. Reading it starts the loop."""
        return self._thread.token()

    @property
    def termination_future(self) -> Future[None]:
        """Done when the loop has released everything. If it crashed, this has the exception."""
        return self._thread.termination

    def rebuild_selector(self) -> Future[None]:
        """Have the loop move every registration to a new selector, and close the old one."""
        return submit_unbounded(self._thread.turn, self._thread.turn.poller.rebuild)

    @protected
    def add_shutdown_hook(self, fn: Callable[[], object]) -> None:
        """Call `fn`, plain or async, on this loop as it ends, after its channels have closed.

        Hooks run once, in order, and may add hooks. A failure is logged.
        """
        require_function(fn)
        jobs, teardown = self._thread.turn.jobs, self._thread.teardown
        with jobs.lock:
            if not self.in_loop():
                jobs.admit()
            if teardown.hooks is None:
                raise jobs.lifecycle.closed_error()
            teardown.hooks.append((fn, travelling_context()))

    @protected
    def shutdown_gracefully(
        self, quiet_period: float | None = None, timeout: float | None = None
    ) -> Future[None]:
        """Begin to end this loop, and return `termination_future`. The first call's times win."""
        quiet_period, timeout = self._options.shutdown_times(quiet_period, timeout)
        jobs = self._thread.turn.jobs
        jobs.refuse_if_forked()
        with jobs.lock:
            if self._shutdown or self.state in (LoopState.CLOSING, LoopState.CLOSED):
                return self.termination_future
            shutdown = self._shutdown = Shutdown(
                [self._thread], quiet_period, timeout, self._options.clock, lambda: None
            )
        shutdown.start()
        return self.termination_future

    def statistics(self) -> LoopStatistics:
        turn = self._thread.turn
        return LoopStatistics(
            name=self.name,
            pending_jobs=turn.jobs.pending,
            unfinished_jobs=turn.jobs.unfinished,
            scheduled_jobs=turn.jobs.timers.count(),
            channels=len(turn.connections),
            turns=turn.turns,
            wakeups=turn.waker.wakeups,
            selector_rebuilds=turn.poller.rebuilds,
            busy_seconds=turn.busy_seconds,
        )


def thread_of(loop: EventLoop) -> LoopThread:
    return loop._thread


def own_shutdown(loop: EventLoop) -> Shutdown | None:
    return loop._shutdown
