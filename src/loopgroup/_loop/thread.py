"""A loop's thread, from its first job to its last descriptor."""

from __future__ import annotations

import asyncio
import contextlib
import enum
import math
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any

import sniffio
from anyio.lowlevel import EventLoopToken, current_token

from .._aio.private import AsyncioLoop
from .._bridge.future import Future, Promise
from .._errors import logger
from .._interrupts import call_back, protected
from .._locks import global_lock
from .._selectors.choice import selector_opener
from .._turn.callbacks import new_handle
from .._turn.executor import submit_unbounded
from .._turn.lifecycle import Phase
from .._turn.turn import Turn
from .libraries import AsyncioTasks
from .options import Options
from .teardown import Teardown
from .this_thread import LocalValues, this_thread

if TYPE_CHECKING:
    from .trio_guest import TrioGuest


class LoopState(enum.Enum):
    """Where a loop is in its life. It only moves forward."""

    NEW = "no thread yet"
    RUNNING = "accepting jobs"
    CLOSING = "finishing accepted jobs"
    CLOSED = "descriptors released"


class LoopThread:
    def __init__(self, name: str, options: Options, group: object) -> None:
        self.name = name
        self.options = options
        self._group = group
        self.turn = Turn(
            name,
            options.open_selector,
            manual_now=options.clock.now if options.clock else None,
            select_strategy=options.select_strategy,
            io_ratio=options.io_ratio,
            max_pending=options.max_pending,
            rebuild_threshold=options.rebuild_threshold,
            max_sleep=options.max_sleep,
            wrong_thread=options.wrong_thread,
        )
        self.turn.survives_exit = True
        self.jobs = self.turn.jobs
        # In an empty context, or the loop would keep its maker's context variables alive.
        self.aio: AsyncioLoop = Context().run(AsyncioLoop, self.turn)
        self.library = Context().run(self._open_library)
        self.teardown = Teardown(self.aio)
        self._end = Promise(self.jobs.refuse_deadlock)
        self.termination = self._end.future
        self.jobs.library = self.library
        if options.library == "asyncio":
            self.jobs.once_timeout = options.once_timeout
        self.jobs.lifecycle.start_thread = self._start

        # Any thread, holding the job queue's lock. `thread` may be read without it.
        self.thread: threading.Thread | None = None
        self._when_closing: set[Callable[[], None]] = set()
        self._told_to_finish = False
        self._unanswered: set[Callable[[int, float], None]] = set()

        # Set by the loop's thread before _started is done.
        self._token: EventLoopToken | None = None
        self._started = Promise(self.jobs.refuse_deadlock)
        # Loop thread only.
        self._probes = 0

        if options.clock is not None:
            options.clock.attach(self)
        with _living_lock:
            _living.add(self)

    def _open_library(self) -> AsyncioTasks | TrioGuest:
        if self.options.library == "asyncio":
            return AsyncioTasks(self.aio, self._publish_token)
        from .trio_guest import TrioGuest  # Only now, because it imports trio.

        return TrioGuest(self.aio, self._publish_token, self.options.clock, self._crash)

    # ---- Any thread ----

    @property
    def state(self) -> LoopState:
        phase = self.jobs.lifecycle.phase
        if phase is Phase.OPEN:
            return LoopState.NEW if self.thread is None else LoopState.RUNNING
        is_closed = self.termination.done() or phase is Phase.FORKED
        return LoopState.CLOSED if is_closed else LoopState.CLOSING

    def _start(self) -> None:
        def run_in_empty_context() -> None:
            Context().run(self._main)

        thread = Context().run(self.options.thread_factory, run_in_empty_context, self.name)
        if not isinstance(thread, threading.Thread):
            raise TypeError(f"thread_factory must return an unstarted Thread, not {thread!r}")
        Context().run(thread.start)  # On free-threaded builds it inherits this context.
        self.thread = thread

    @protected
    def token(self) -> EventLoopToken:
        if self.thread is None or self.jobs.lifecycle.phase >= Phase.SEALED:
            self.jobs.admit()
        self._started.future.result()
        # The library could not start, and a job has it try again.
        return self._token or submit_unbounded(self.turn, _fetch_token).result()

    @protected
    def when_closing(self, listener: Callable[[], None]) -> None:
        with self.jobs.lock:
            if self.jobs.lifecycle.phase is not Phase.OPEN:
                raise self.jobs.lifecycle.closed_error()
            self._when_closing.add(listener)

    @protected
    def forget_listener(self, listener: Callable[[], None]) -> None:
        with self.jobs.lock:
            self._when_closing.discard(listener)

    def begin_closing(self, admits_caller: Callable[[], bool]) -> None:
        with self.jobs.lock:
            self.jobs.lifecycle.begin_closing(admits_caller)

    def announce_closing(self) -> None:
        with self.jobs.lock:
            listeners, self._when_closing = self._when_closing, set()
        self.jobs.cancel_timed()
        for listener in listeners:
            call_back(listener)

    def submitted(self) -> list[Future[Any]]:
        """The futures of its unfinished jobs, and one for the turn of all that are queued."""
        futures = [future for job in self.jobs.unfinished_jobs() if (future := job.future)]
        reached = Promise()
        if self.thread is not None and self.jobs.post(reached.succeed):
            futures.append(reached.future)
        return futures

    def finish(self) -> None:
        """Tear the loop down. It must already be refusing work."""
        with self.jobs.lock:
            if self._told_to_finish:
                return
            self._told_to_finish = True
        if self.thread is None:
            self._release()
        else:
            self.jobs.post(self.teardown.begin)

    def post(self, fn: Callable[..., object], *args: Any) -> bool:
        return self.turn.callbacks.post(new_handle(fn, args, Context()))

    def step(self) -> tuple[int, int]:
        """Stays the same for as long as the thread is in one callback, job or select."""
        return self.turn.turns, self.turn.steps

    def stack(self) -> str | None:
        """Where the thread is, if it is inside a callback or a job."""
        frame = sys._current_frames().get(self.jobs.thread_id)
        if frame is None or self.turn.selecting:
            return None
        return "".join(traceback.format_stack(frame)).rstrip()

    # ---- The manual clock, from any thread ----

    @protected
    def clock_moved(self) -> None:
        self.library.clock_moved()
        self.turn.waker.wake_by(-math.inf)

    @protected
    def when_settled(self, report: Callable[[int, float], None]) -> None:
        turn = self.turn

        def probe() -> None:
            self._probes += 1
            turn.when_idle.append(report_if_idle)

        def report_if_idle() -> None:
            now = turn.now()
            guest_delay = self.library.seconds_until_busy()
            if guest_delay <= 0:
                turn.when_idle.append(report_if_idle)
            else:
                guest_deadline = max(now + guest_delay, math.nextafter(now, math.inf))
                with self.jobs.lock:
                    self._unanswered.discard(report)
                report(turn.steps - self._probes, min(turn.next_deadline(), guest_deadline))

        with self.jobs.lock:
            if self.thread is not None and self.post(probe):
                self._unanswered.add(report)
                return
        report(0, math.inf)

    # ---- The loop's own thread ----

    def _main(self) -> None:
        with self.jobs.lock:  # Its starter holds it until the first job is queued.
            self.jobs.thread_id = threading.get_ident()
        this_thread.loop, this_thread.group = self.turn.handle, self._group
        this_thread.local_values = LocalValues()
        # This outranks the context variable that comes with a job from a trio host.
        sniffio.thread_local.name = "asyncio"
        asyncio.set_event_loop(self.aio)
        # anyio ties its worker threads to the task under run_until_complete().
        root = self.aio.create_task(self._live(), name=self.name)
        try:
            self.aio.run_until_complete(root)
        except BaseException as crash:
            self._crash(crash)
            self._salvage(root)
        finally:
            this_thread.local_values.clear()
            asyncio.set_event_loop(None)
            sniffio.thread_local.name = this_thread.loop = this_thread.group = None
            self._release()

    async def _live(self) -> None:
        self.library.start()
        await self.teardown.run(self.library.stop)

    def _publish_token(self, token: EventLoopToken | None) -> None:
        self._token = token
        if not self._started.future.done():
            self._started.succeed()

    def _crash(self, crash: BaseException) -> None:
        if self.jobs.lifecycle.crash is None:
            logger.error("%s crashed", self.name, exc_info=crash)
            with self.jobs.lock:
                self.jobs.lifecycle.note_crash(crash)
            self.jobs.cancel_all()
            self.announce_closing()
            self.teardown.abort_channels = True
            self.finish()

    def _salvage(self, root: asyncio.Task[None]) -> None:
        """Let cancelled work clean up, on parts that a user's code cannot have broken."""
        self.turn.select_strategy = None
        with contextlib.suppress(Exception):  # Short of descriptors, the old one may yet do.
            self.turn.poller.switch_to(selector_opener("auto"))
        try:
            self.aio.run_until_complete(root)
        except BaseException as again:
            if again is not self.jobs.lifecycle.crash:
                logger.exception("%s could not clean up after its crash", self.name)
            self.jobs.fail_all()
            self.teardown.without_turns()

    def _release(self) -> None:
        self.teardown.without_turns()
        self.aio.close()
        if self.options.clock is not None:
            self.options.clock.detach(self)
        with self.jobs.lock:
            self.jobs.thread_id = 0
            unanswered, self._unanswered = self._unanswered, set()
        for report in unanswered:
            report(0, math.inf)
        self._publish_token(self._token)
        if (crash := self.jobs.lifecycle.crash) is None:
            self._end.succeed()
        else:
            self._end.fail(crash)


async def _fetch_token() -> EventLoopToken:
    return current_token()


_living_lock = global_lock()
_living: weakref.WeakSet[LoopThread] = weakref.WeakSet()  # Any thread, holding _living_lock.


def _disown_after_fork() -> None:
    if this_thread.loop is not None:
        sniffio.thread_local.name = None
    this_thread.loop = this_thread.group = None
    for loop in _living:
        loop.turn.waker.disown()
        loop.jobs.lifecycle.advance(Phase.FORKED)
        loop.aio.disown()


os.register_at_fork(after_in_child=_disown_after_fork)
