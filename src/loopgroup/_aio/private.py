"""The asyncio loop.

The stock selector loop keeps DNS, servers, datagrams, pipes, subprocesses and signals.
These overrides give its turn and its scheduling to a Turn.
"""

from __future__ import annotations

import asyncio
import logging
import math
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, copy_context
from types import NoneType
from typing import Any, ClassVar

from .._bridge.witness import note_unhandled
from .._clock import monotonic
from .._compat.asyncio import bind_hooks, describe_handle, drop_own_frames, run_handle, running_loop
from .._errors import logger
from .._selectors.contract import READ, WRITE
from .._turn.callbacks import Handle, Runnable, new_handle
from .._turn.job import WAS_LOGGED, Job
from .._turn.poller import Poller
from .._turn.sharing_notes import explain_sharing
from .._turn.turn import Turn
from .pool import Pool
from .shortcuts import Shortcuts
from .transports import TransportLoop
from .workers import DefaultExecutor, default_limit, work_for

_SCHEDULING = ("call_soon", "call_soon_threadsafe", "call_later", "call_at")
_SHORTCUTS = ("create_future", "create_task", "is_running")
_WATCHERS = {READ: "reader", WRITE: "writer"}
_stock_logger = logging.getLogger("asyncio")


class _SelectorStandIn:
    """What stock code expects of a loop's selector: the reprs of its transports look here."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller

    def get_key(self, fd: int) -> Any:
        return selectors.SelectorKey(fd, fd, self._poller.watches[fd].interest, None)

    def close(self) -> None:
        pass


class _ReadyStandIn:
    """What stock code expects of a loop's queue. Signals, and in debug mode threads, add here."""

    def __init__(self, loop: AsyncioLoop) -> None:
        self._loop = loop

    def append(self, handle: asyncio.Handle) -> None:
        ours = new_handle(self._loop._run_stock_handle, (handle,), Context())
        self._loop.turn.callbacks.post(ours)

    def clear(self) -> None:
        pass


class _ReadinessHandle(Handle):
    """A reader's or writer's callback. Only the loop's thread cancels one, so it can let go."""

    __slots__ = ()

    def __init__(self, callback: Any, args: tuple[Any, ...], context: Context | None) -> None:
        self.set_call(callback, args)
        self.context = copy_context() if context is None else context
        self.is_cancelled = False

    def cancel(self) -> None:
        # The future of a sock_* call holds its handle, and is among the handle's arguments.
        self.is_cancelled = True
        self.set_call(None, ())


@bind_hooks
class AsyncioLoop(TransportLoop):
    """A complete asyncio loop whose turn is loopgroup's."""

    # Set at import, by the layer above.
    choose_backend: ClassVar[Callable[[AsyncioLoop], None]]
    log_backend: ClassVar[staticmethod[[], None]]

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.placed_sockets = {}
        self.worker_pool = Pool(turn.now, default_limit())
        # Any thread, one list operation at a time.
        self.when_closed: list[Callable[[], None]] = []
        self._is_stop_pending = False
        self._last_stock_handle: asyncio.Handle | None = None  # To name a slow step by.
        self._shortcuts = Shortcuts(self, turn)
        self.time = turn.now
        turn.jobs.report = self.call_exception_handler
        turn.debug_runner = self._run_timed
        try:
            super().__init__(_SelectorStandIn(turn.poller), _ReadyStandIn(self), turn.run_some)
        except BaseException:
            self.mark_closed()
            turn.close()
            raise
        try:
            self.choose_backend()
        except BaseException:
            self.close()
            raise
        # The self-pipe is left to carry signals. Until one is wanted it is not watched, so
        # that a loop with no sockets has nothing to poll for.
        if pipe := self.self_pipe():
            self.unwatch_reads(pipe[0])

    # ---- The turn ----

    def run_forever(self) -> None:
        if self.is_closed() or self.is_running() or running_loop() is not None:
            super().run_forever()  # It says what is wrong.
        self.log_backend()
        self.turn.begin(stopping=self._is_stop_pending)
        self.turn.callbacks.thread_id = threading.get_ident()
        try:
            self.worker_pool.set_loop_running(True)
            super().run_forever()
        finally:
            self.turn.is_running = False
            self.turn.callbacks.thread_id = 0
            self._is_stop_pending = False
            self.worker_pool.set_loop_running(False)

    def stop(self) -> None:
        if self.turn.callbacks.is_foreign():
            return self.turn.callbacks.hand_over("loop.stop()", self.stop)
        super().stop()
        self.turn.stopping = self._is_stop_pending = True

    def close(self) -> None:
        if not self.is_closed():
            super().close()
            self._shortcuts.makes_tasks = False
            self.turn.send_flushed()
            self.turn.close()
            self.worker_pool.keep_workers(False)
            for listener in self.when_closed.copy():
                listener()

    def disown(self) -> None:
        """In a forked child. The epoll set is shared, so closing would cut the parent off."""
        self.mark_closed()
        self._shortcuts.makes_tasks = False

    def _require_open(self) -> None:
        if self.is_closed():
            raise RuntimeError("Event loop is closed")

    def add_signal_handler(self, sig: int, callback: Any, *args: Any) -> None:
        super().add_signal_handler(sig, callback, *args)
        if pipe := self.self_pipe():
            self.watch_reads(*pipe)

    def wake(self) -> None:
        self.turn.waker.wake_by(-math.inf)

    # ---- Scheduling ----

    def set_debug(self, enabled: bool) -> None:
        super().set_debug(enabled)
        self.get_debug = bool(enabled).__bool__  # Every new future asks.
        self.turn.callbacks.is_strict = enabled
        # Bound to the instance, the turn's own methods are reached with no frame between.
        # Debug mode falls back to the class: stock checks, handles and tracebacks.
        for owner, names in (self.turn.callbacks, _SCHEDULING), (self._shortcuts, _SHORTCUTS):
            for name in names:
                if enabled:
                    self.__dict__.pop(name, None)
                else:
                    setattr(self, name, getattr(owner, name))

    def set_task_factory(self, factory: Any) -> None:
        super().set_task_factory(factory)
        self._shortcuts.makes_tasks = factory is None and not self.is_closed()

    def call_soon(
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        callbacks: Any = self.turn.callbacks
        if callbacks.is_foreign():  # Unwrapped, so that a future's callback can be told.
            return callbacks.call_soon(callback, *args, context=context)  # type: ignore[no-any-return]
        stock = self._stock_handle("call_soon", callback, args, context)
        callbacks.call_soon(self._run_stock_handle, stock, context=Context())
        return stock

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        stock = self._stock_handle("call_at", callback, args, context)
        return self.turn.callbacks.call_at(when, self._run_stock_handle, stock, context=Context())

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self.call_at(self.time() + delay, callback, *args, context=context)

    def _stock_handle(
        self, method: str, callback: Any, args: tuple[Any, ...], context: Context | None
    ) -> asyncio.Handle:
        self._require_open()
        if self.get_debug():
            self.check_callback(callback, method)
        handle = asyncio.Handle(callback, args, self, context)
        drop_own_frames(handle, 2)
        return handle

    def _run_stock_handle(self, handle: asyncio.Handle) -> None:
        if not handle.cancelled():
            self.note_current_handle(handle)
            self._last_stock_handle = handle if self.get_debug() else None
            try:
                run_handle(handle)
            finally:
                self.note_current_handle(None)
                del handle  # A traceback may keep this frame, and would form a cycle with its task.

    def _run_timed(self, step: Runnable) -> None:
        self._last_stock_handle = None
        began = monotonic()
        try:
            step.run()
            took = monotonic() - began
            # A job is no callback of asyncio's: `blocked_after` is what watches those.
            if took >= self.slow_callback_duration and not isinstance(step, Job):
                stock = self._last_stock_handle
                culprit = describe_handle(stock) if stock else repr(step)
                _stock_logger.warning("Executing %s took %.3f seconds", culprit, took)
        finally:
            self._last_stock_handle = stock = None
            del step

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:
        if self.get_debug():
            self._require_open()
            self.check_callback(func, "run_in_executor")
        if self.turn.handle is not None and type(executor) in (NoneType, ThreadPoolExecutor):
            func, args = work_for, (self.turn.jobs, func, *args)
        default = self.default_executor() if executor is None else None
        if type(default) is not DefaultExecutor or not default.is_open:
            return super().run_in_executor(executor, func, *args)
        return self.worker_pool.submit_limited(self, func, args)

    def new_default_executor(self) -> DefaultExecutor:
        return DefaultExecutor(self.worker_pool)

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        if isinstance(error := context.get("exception"), BaseException):
            explain_sharing(error)
        super().call_exception_handler(context)

    def default_exception_handler(self, context: dict[str, Any]) -> None:
        if self.turn.handle is None:
            super().default_exception_handler(context)
            return
        note_unhandled(context)
        if context.get(WAS_LOGGED):
            return
        details = "".join(
            f"\n{key}: {value!r}"
            for key, value in context.items()
            if key not in ("message", "exception", WAS_LOGGED)
        )
        message = context.get("message")
        logger.error(
            "%s: %s%s", self.turn.name, message, details, exc_info=context.get("exception")
        )

    # ---- Readers and writers ----

    def watch_reads(
        self, fd: Any, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self._watch(fd, READ, _ReadinessHandle(callback, args, context))

    def watch_writes(
        self, fd: Any, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        return self._watch(fd, WRITE, _ReadinessHandle(callback, args, context))

    def unwatch_reads(self, fd: Any) -> bool:
        return self._unwatch(fd, READ)

    def unwatch_writes(self, fd: Any) -> bool:
        return self._unwatch(fd, WRITE)

    def _watch(self, fd: Any, direction: int, handle: Handle) -> Handle:
        self._require_open()
        if self.turn.callbacks.is_foreign():
            call = f"loop.add_{_WATCHERS[direction]}()"
            self.turn.callbacks.hand_over(call, self._watch, fd, direction, handle)
        else:
            self.turn.poller.add_callback(fd, direction, handle)
        return handle

    def _unwatch(self, fd: Any, direction: int) -> bool:
        if self.turn.callbacks.is_foreign():
            call = f"loop.remove_{_WATCHERS[direction]}()"
            self.turn.callbacks.hand_over(call, self._unwatch, fd, direction)
            return True  # Only the owner could tell.
        return not self.is_closed() and self.turn.poller.remove_callback(fd, direction)
