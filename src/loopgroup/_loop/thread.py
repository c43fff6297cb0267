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
from typing import Any

import sniffio
from anyio.lowlevel import EventLoopToken

from .._aio.private import AsyncioLoop
from .._bridge.future import Milestone
from .._errors import logger
from .._locks import Lock
from .._selectors.choice import selector_opener
from .._turn.callbacks import new_handle
from .._turn.turn import Turn
from .current import clear_loop_locals, this_thread
from .libraries import AsyncioTasks, TrioGuest
from .options import Options
from .teardown import Teardown


class LoopState(enum.Enum):
    """Where a loop is in its life. It only moves forward."""

    NEW = "no thread yet"
    RUNNING = "accepting jobs"
    CLOSING = "finishing accepted jobs"
    CLOSED = "descriptors released"


class LoopThread:
    def __init__(self, name: str, options: Options, handle: Any, group: Any) -> None:
        self.name = name
        self._options = options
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
        )
        self.turn.handle = handle
        self.turn.survives_exit = True
        self.jobs = self.turn.jobs
        # In an empty context, or the loop would keep its maker's context variables alive.
        self.aio: AsyncioLoop = Context().run(AsyncioLoop, self.turn)
        self._library = (
            Context().run(TrioGuest, self.aio, options.clock, self._lose_guest)
            if options.library == "trio"
            else AsyncioTasks(self.aio)
        )
        self.teardown = Teardown(self.aio)
        self.termination = Milestone(self.jobs.refuse_deadlock)
        self.jobs.spawn = self._library.spawn
        self.jobs.start_thread = self._start

        # Any thread, holding the job queue's lock.
        self.state = LoopState.NEW
        self.thread: threading.Thread | None = None
        self._when_closing: set[Callable[[], None]] = set()
        self._told_to_finish = False
        self._unanswered: set[Callable[[int, float], None]] = set()

        # Set by the loop's thread before _has_token.
        self._token: EventLoopToken | None = None
        self._has_token = threading.Event()
        # Loop thread only.
        self._probes = 0

        if options.clock is not None:
            options.clock._attach(self)
        with _living_lock:
            _living.add(self)

    # ---- Any thread ----

    def _start(self) -> None:
        def run_in_empty_context() -> None:
            Context().run(self._main)

        thread = Context().run(self._options.thread_factory, run_in_empty_context, self.name)
        if not isinstance(thread, threading.Thread):
            raise TypeError(f"thread_factory must return an unstarted Thread, not {thread!r}")
        try:
            Context().run(thread.start)  # On free-threaded builds it inherits this context.
        except KeyboardInterrupt:  # While start() was waiting for a thread that does exist.
            self._note_started(thread)
            raise
        self._note_started(thread)

    def _note_started(self, thread: threading.Thread) -> None:
        self.thread = thread
        self.jobs.start_thread = None
        if self.state is LoopState.NEW:
            self.state = LoopState.RUNNING

    def token(self) -> EventLoopToken:
        with self.jobs.lock:
            if self.thread is None or self.jobs.refusal is not None:
                self.jobs.open_door()
        self._has_token.wait()
        if self._token is None:
            raise self.jobs.closed_error()
        return self._token

    def when_closing(self, listener: Callable[[], None]) -> None:
        with self.jobs.lock:
            if self.jobs.refusal is not None or self.state is LoopState.CLOSING:
                raise self.jobs.closed_error()
            self._when_closing.add(listener)

    def forget_listener(self, listener: Callable[[], None]) -> None:
        with self.jobs.lock:
            self._when_closing.discard(listener)

    def begin_closing(self, admit: Callable[[], bool]) -> None:
        with self.jobs.lock:
            if self.state in (LoopState.CLOSING, LoopState.CLOSED):
                return
            self.state = LoopState.CLOSING
            self.jobs.admit = admit

    def announce_closing(self) -> None:
        with self.jobs.lock:
            listeners, self._when_closing = self._when_closing, set()
        self.jobs.cancel_timed()
        for listener in listeners:
            listener()

    def finish(self) -> None:
        """Tear the loop down. It must already be refusing work."""
        with self.jobs.lock:
            if self._told_to_finish:
                return
            self._told_to_finish = True
        if self.thread is None:
            self._release()
        else:
            self.jobs.run_errand(self.teardown.begin)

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

    def clock_moved(self) -> None:
        self._library.clock_moved()
        with self.jobs.lock:
            self.turn.doorbell.ring()

    def when_settled(self, report: Callable[[int, float], None]) -> None:
        turn = self.turn

        def probe() -> None:
            self._probes += 1
            turn.when_idle.append(report_if_idle)

        def report_if_idle() -> None:
            now = turn.now()
            guest_delay = self._library.seconds_until_busy()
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
        self.jobs.thread_id = threading.get_ident()
        this_thread.loop, this_thread.group, this_thread.values = self.turn.handle, self._group, {}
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
            clear_loop_locals()
            asyncio.set_event_loop(None)
            sniffio.thread_local.name = this_thread.loop = this_thread.group = None
            self._release()

    async def _live(self) -> None:
        self._library.start(self._publish_token)
        await self.teardown.run(self._library.stop)

    def _publish_token(self, token: EventLoopToken) -> None:
        self._token = token
        self._has_token.set()

    def _crash(self, crash: BaseException) -> None:
        logger.error("%s crashed", self.name, exc_info=crash)
        with self.jobs.lock:
            self.jobs.crash = self.jobs.crash or crash
            self.jobs.refusal = f"{self.name} crashed ({crash!r}): open a new EventLoopGroup"
        self.begin_closing(lambda: False)
        self.jobs.cancel_all()
        self.announce_closing()
        self.teardown.abort_channels = True
        self.finish()

    def _lose_guest(self, crash: BaseException) -> None:
        self._crash(crash)
        self.jobs.fail_all()

    def _salvage(self, root: asyncio.Task[None]) -> None:
        """Let cancelled work clean up, on parts that a user's code cannot have broken."""
        self.turn.select_strategy = None
        with contextlib.suppress(Exception):  # Short of descriptors, the old one may yet do.
            self.turn.poller.switch_to(selector_opener("auto"))
        try:
            self.aio.run_until_complete(root)
        except BaseException as again:
            if again is not self.jobs.crash:
                logger.exception("%s could not clean up after its crash", self.name)
            self.jobs.fail_all()
            self.teardown.without_turns()

    def _release(self) -> None:
        self.teardown.without_turns()
        self.aio.close()
        if self._options.clock is not None:
            self._options.clock._detach(self)
        with self.jobs.lock:
            self.state = LoopState.CLOSED
            self.jobs.thread_id = 0
            unanswered, self._unanswered = self._unanswered, set()
        for report in unanswered:
            report(0, math.inf)
        self._has_token.set()
        self.termination._reach(self.jobs.crash)


_living_lock = Lock()
_living: weakref.WeakSet[LoopThread] = weakref.WeakSet()  # Any thread, holding _living_lock.


def _disown_after_fork() -> None:
    global _living_lock
    _living_lock = Lock()
    this_thread.loop = this_thread.group = None
    for loop in _living:
        loop.jobs.disown()
        loop.aio.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
