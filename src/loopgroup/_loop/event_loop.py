"""The handle on one loop that any thread may use."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeVarTuple

from anyio.lowlevel import EventLoopToken

from .._bridge.future import Future
from .._checks import require_function
from .._turn.job import Job
from .._turn.turn import Turn
from .options import Options
from .shutdown import Shutdown
from .submission import Submitter
from .thread import LoopState, LoopThread

Ts = TypeVarTuple("Ts")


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


class EventLoop(Submitter):
    """One thread and its selector. Get one from a group, or from `current_loop()`."""

    def __init__(self, name: str, index: int, options: Options, group: Any) -> None:
        self._index = index
        self._options = options
        self._thread = LoopThread(name, options, self, group)
        self._turn = self._thread.turn
        self._shutdown: Shutdown | None = None  # Any thread, holding the job queue's lock.

    def __repr__(self) -> str:
        return f"<EventLoop {self.name} {self.state.name}>"

    @property
    def name(self) -> str:
        """The group's name and the loop's index. Its thread has this name too."""
        return self._thread.name

    @property
    def index(self) -> int:
        """This loop's place in `group.loops`."""
        return self._index

    @property
    def state(self) -> LoopState:
        return self._thread.state

    @property
    def selector_name(self) -> str:
        """The `selector` option as resolved, or the class name of a selector of your own."""
        with self._turn.jobs.lock:
            return self._turn.poller.selector.name

    @property
    def token(self) -> EventLoopToken:
        """For `anyio.from_thread`. Reading it starts the loop."""
        return self._thread.token()

    @property
    def termination_future(self) -> Future[None]:
        """Done when the loop has released everything. If it crashed, this has the exception."""
        return self._thread.termination

    def in_loop(self) -> bool:
        """Whether the caller is on this loop's thread."""
        return threading.get_ident() == self._turn.jobs.thread_id

    def execute_after_turn(self, fn: Callable[[*Ts], object], *args: *Ts) -> None:
        """Like `execute`, at the end of a turn: after its jobs, and outside their budget."""
        require_function(fn)
        self._turn.jobs.offer_tail(Job(self._turn.jobs, fn, args))

    def rebuild_selector(self) -> Future[None]:
        """Have the loop move every registration to a new selector, and close the old one."""
        return self._submit_unbounded(self._turn.poller.rebuild)

    def add_shutdown_hook(self, fn: Callable[[], object]) -> None:
        """Call `fn`, plain or async, on this loop as it ends, after its channels have closed.

        Hooks run once, in order, and may add hooks. A failure is logged.
        """
        require_function(fn)
        jobs, teardown = self._turn.jobs, self._thread.teardown
        with jobs.lock:
            if not self.in_loop():
                jobs.open_door()
            if teardown.hooks is None:
                raise jobs.closed_error()
            teardown.hooks.append((fn, copy_context()))

    def shutdown_gracefully(
        self, quiet_period: float | None = None, timeout: float | None = None
    ) -> Future[None]:
        """Begin to end this loop, and return `termination_future`. The first call's times win."""
        quiet_period, timeout = self._options.shutdown_times(quiet_period, timeout)
        jobs = self._turn.jobs
        with jobs.lock:
            if jobs.forked:
                raise jobs.closed_error()
            if self._shutdown or self.state in (LoopState.CLOSING, LoopState.CLOSED):
                return self.termination_future
            shutdown = self._shutdown = Shutdown(
                [self._thread], quiet_period, timeout, self._options.clock, lambda: None
            )
        shutdown.start()
        return self.termination_future

    def statistics(self) -> LoopStatistics:
        turn = self._turn
        return LoopStatistics(
            name=self.name,
            pending_jobs=turn.jobs.pending,
            unfinished_jobs=turn.jobs.unfinished,
            scheduled_jobs=turn.jobs.timers.live,
            channels=len(turn.connections),
            turns=turn.turns,
            wakeups=turn.doorbell.wakeups,
            selector_rebuilds=turn.poller.rebuilds,
            busy_seconds=turn.busy_seconds,
        )

    def _next_turn(self) -> Turn:
        return self._turn
