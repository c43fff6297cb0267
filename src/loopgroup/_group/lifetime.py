"""A group's life: its block, its one shutdown, and what the block raises."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from .._bridge.cancellation import is_ctrl_c, leave_block, mark_abandoned, must_not_wait
from .._bridge.future import Promise
from .._bridge.waiter import Waiter
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop, own_shutdown, thread_of
from .._loop.host import HostQueue
from .._loop.host_guard import guarded_host
from .._loop.options import Options
from .._loop.shutdown import Shutdown
from .._turn.lifecycle import Phase
from .._turn.sharing_notes import explain_sharing
from .watchdog import Watchdog

_STRAGGLERS_NAMED = 10


class Lifetime:
    """Any thread may use it."""

    def __init__(
        self, name: str, loops: Sequence[EventLoop], options: Options, blocked_after: float | None
    ) -> None:
        self._name = name
        self._loops = loops
        self._threads = [thread_of(loop) for loop in loops]
        self._options = options
        self._end = Promise(self.refuse_deadlock)
        self.termination = self._end.future
        self.host: HostQueue | None = None  # Set once, on entering an async block.
        self._guards = contextlib.ExitStack()  # The block's thread only.
        self._lock = Lock()
        self._shutdown: Shutdown | None = None  # Any thread, holding _lock.
        self._watchdog = Watchdog(name, self._threads, blocked_after) if blocked_after else None
        for loop in loops:
            loop.termination_future.add_done_callback(self._end_if_no_loop_is_left)

    def refuse_deadlock(self, call: str) -> None:
        for thread in self._threads:
            thread.jobs.refuse_deadlock(call)

    @protected
    def begin_shutdown(
        self,
        quiet_period: float | None = None,
        timeout: float | None = None,
        *,
        abort: bool = False,
        finishes_submitted: bool = False,
    ) -> Shutdown:
        quiet_period, timeout = self._options.shutdown_times(quiet_period, timeout)
        self._threads[0].jobs.refuse_if_forked()
        with self._lock:
            shutdown = self._shutdown = self._shutdown or Shutdown(
                self._threads,
                quiet_period,
                timeout,
                self._options.clock,
                self._note_end,
                finishes_submitted=finishes_submitted,
            )
        shutdown.start(abort)
        return shutdown

    @protected
    def join(self) -> None:
        self.termination.result()
        for shutdown in self._shutdowns():
            shutdown.join()

    @protected
    def enter_block(self) -> None:
        self._guards.enter_context(guarded_host(self._options.wrong_thread))

    def exit_block(self, error: BaseException | None) -> None:
        with self._guards:
            if not self._is_forked():
                self._prepare_exit(error)
                self._block_until_ended(error)

    def _prepare_exit(self, error: BaseException | None) -> None:
        self.refuse_deadlock("leaving the group's block")
        if error is not None:
            explain_sharing(error)

    def _block_until_ended(self, error: BaseException | None) -> None:
        interrupt: BaseException | None = None
        while True:
            try:
                self.begin_shutdown(abort=(interrupt or error) is not None)
                if must_not_wait(error):
                    return
                self.join()
                break
            except KeyboardInterrupt as raised:
                if is_ctrl_c(interrupt) or is_ctrl_c(error):
                    mark_abandoned(raised)
                    raise
                interrupt = raised
            except BaseException as raised:  # From another signal's handler.
                if interrupt or error or not isinstance(raised, SystemExit):
                    self.begin_shutdown(abort=True)
                    raise
                interrupt = raised
        failure = self._conclude(error)
        if interrupt or failure:
            raise interrupt or failure  # type: ignore[misc]

    @protected
    def enter_async_block(self) -> None:
        if self.host is None:
            self.host = HostQueue(self._name, self._options.once_timeout)
            self.enter_block()

    async def exit_async_block(self, error: BaseException | None) -> None:
        if self._is_forked():
            return
        self._prepare_exit(error)
        try:
            shutdown = self.begin_shutdown(abort=error is not None)
            ended = Waiter()
            self.termination.add_done_callback(ended.wake)
            await leave_block(ended, error, shutdown.abort, lambda: self._conclude(error))
        finally:
            self._leave_host()

    @protected
    def _leave_host(self) -> None:
        with self._guards:
            if self.host is not None:
                self.host.close()

    def _end_if_no_loop_is_left(self, _ended: object) -> None:
        if all(loop.termination_future.done() for loop in self._loops):
            self.begin_shutdown(0)

    def _note_end(self) -> None:
        if self._watchdog is not None:
            self._watchdog.stop()
        self._end.succeed()

    def _shutdowns(self) -> list[Shutdown]:
        return [each for each in (self._shutdown, *map(own_shutdown, self._loops)) if each]

    def _conclude(self, body_error: BaseException | None) -> BaseException | None:
        """What the block has to raise, now that the group has ended."""
        self.join()
        lifecycles = [thread.jobs.lifecycle for thread in self._threads]
        for lifecycle in lifecycles:
            if lifecycle.crash is not None:
                return lifecycle.crash
        if body_error is not None or not any(each.cut_work_short for each in lifecycles):
            return None
        stragglers = [job for shutdown in self._shutdowns() for job in shutdown.stragglers]
        named = [f"\n  {job}" for job in stragglers[:_STRAGGLERS_NAMED]]
        if len(stragglers) > len(named):
            named.append(f"\n  and {len(stragglers) - len(named)} more")
        return TimeoutError(
            f"{self._name} still had work at its shutdown timeout, and cancelled it: end "
            f"long-running work before leaving the block, or raise shutdown_timeout{''.join(named)}"
        )

    def _is_forked(self) -> bool:
        return self._threads[0].jobs.lifecycle.phase is Phase.FORKED
