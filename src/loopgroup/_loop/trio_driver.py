"""Running a trio guest from a loop's own turn, with no thread to wait in. Loop thread only."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from typing import Any

import outcome
import trio

from .._bridge.waiter import Host, current_host
from .._compat.trio import take_over
from .._selectors.contract import READ
from .._turn.callbacks import TimerHandle, new_handle
from .._turn.turn import Turn

_TRIOS_LONGEST_WAIT = 86400.0


class TrioDriver:
    """The loop's selector watches trio's, and one of the loop's timers stands for its deadlines.

    With a trio that cannot be driven so, the guest runs in trio's public mode.
    """

    def __init__(
        self,
        turn: Turn,
        main: Callable[[], Awaitable[None]],
        clock: trio.abc.Clock,
        on_end: Callable[[outcome.Outcome[Any]], None],
        *,
        is_manual: bool,
    ) -> None:
        """Raises `OSError`, having started nothing, if there are too few descriptors."""
        self._turn = turn
        self._callbacks = turn.callbacks
        self._on_end = on_end
        self._is_manual = is_manual
        self._context = Context()
        self._ticker = new_handle(self._tick, (), self._context)
        self._host: Host | None = None
        self._is_queued = self._has_io = False
        self._wait_ends = inf
        self._timer: TimerHandle | None = None

        async def main_unless_refused() -> None:
            if not is_refused:
                self._host = current_host()
                await main()

        def post(tick: Callable[[], object]) -> None:
            if first_tick:  # Trio is driving the run after all.
                self._callbacks.call_soon_threadsafe(tick, context=self._context)
            else:
                first_tick.append(tick)

        first_tick: list[Callable[[], object]] = []
        is_refused = False
        Context().run(
            trio.lowlevel.start_guest_run,
            main_unless_refused,
            run_sync_soon_threadsafe=post,
            done_callback=on_end,
            host_uses_signal_set_wakeup_fd=True,
            clock=clock,
        )
        run = take_over(first_tick[0], self._tick_soon)
        if run is None:
            post(first_tick[0])
            return
        self._run = run
        try:
            turn.poller.add_callback(self._run.fd, READ, new_handle(self._note_io, (), Context()))
        except OSError:
            is_refused = True
            while self._run.ending is None:
                self._run.tick(has_io=True, timed_out=False)
            raise
        self._tick_soon()

    def _tick_soon(self) -> None:
        if self._is_queued:
            return
        self._is_queued = True
        if self._callbacks.is_foreign():  # By mistake, which call_soon() deals with.
            self._callbacks.call_soon(self._tick, context=self._context)
        else:
            self._callbacks.ready.append(self._ticker)

    def _note_io(self) -> None:
        self._has_io = True
        if not self._is_queued:
            self._tick()

    def _note_timer(self) -> None:
        self._timer = None
        if not self._is_queued:
            self._tick()

    def _tick(self) -> None:
        run = self._run
        has_io, self._has_io = self._has_io, False
        self._is_queued = False
        timed_out = not run.has_runnable_task() and self._wait_ends <= self._turn.read_clock()
        self._turn.host = self._host  # Outside a tick, a task here would be asyncio's.
        try:
            timeout = run.tick(has_io, timed_out)
        finally:
            self._turn.host = None
        if run.ending is not None:
            self._end(run.ending)
        elif timeout <= 0 or (self._is_manual and timeout < _TRIOS_LONGEST_WAIT):
            # A manual clock's deadlines are due or never, so that is a cushion of trio.testing's.
            self._wait_ends = -inf
            self._tick_soon()
        elif self._is_manual:
            self._wait_ends = inf
        else:
            self._wait_ends = ends = self._turn.read_clock() + timeout
            # A timer that comes early costs one tick, and a new one for each message costs more.
            if self._timer is None or ends < self._timer.deadline:
                self._drop_timer()
                self._timer = self._callbacks.call_at(ends, self._note_timer, context=self._context)

    def _drop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _end(self, ending: outcome.Outcome[Any]) -> None:
        self._drop_timer()
        self._turn.poller.remove_callback(self._run.fd, READ)
        self._on_end(ending)
