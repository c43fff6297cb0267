"""A loop's worker threads, which its default executor and `anyio.to_thread` share."""

from __future__ import annotations

import asyncio
import concurrent.futures
import os
import threading
import weakref
from asyncio import Future
from collections import deque
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._compat.threading import call_before_exit
from .._interrupts import protected
from .._locks import Lock, is_interpreted

_IDLE_SECONDS = 10.0
# What asyncio makes of these, when an executor's call raises them.
_ASYNCIO_ERRORS: dict[type, type[BaseException]] = {
    concurrent.futures.CancelledError: asyncio.CancelledError,
    concurrent.futures.InvalidStateError: asyncio.InvalidStateError,
}


class Call:
    """A function for a worker to call, and the future that gets its result.

    It passes from the loop to a worker and back, and belongs to whichever has it.
    """

    __slots__ = ("args", "error", "fn", "future", "is_admitted", "is_limited", "loop", "result")

    is_limited: bool  # Whether it is the executor's, and so counts towards the pool's limit.
    is_admitted: bool  # Set by the thread that submits it, if a worker is to have it at once.

    def prepare(self, loop: Any, fn: Any, args: tuple[Any, ...]) -> Future[Any]:
        future: Future[Any] = Future(loop=loop)
        self.loop, self.fn = loop, fn
        self.future: Any = future
        self.args: Any = args
        self.result: Any = None
        self.error: BaseException | None = None
        return future

    def invoke(self) -> Any:
        raise NotImplementedError

    def execute(self) -> None:
        """On the worker."""
        try:
            self.result = self.invoke()
        except BaseException as error:
            self.error = error
        self.let_go()

    def let_go(self) -> None:
        self.fn = self.args = None

    def report(self) -> None:
        """On the worker, once the pool has counted the call as ended."""
        self.post(self.deliver)

    def post(self, callback: Callable[[], object]) -> None:
        """All that reach the loop during one sleep share a wake-up, and the next turn."""
        try:
            self.loop.call_soon_threadsafe(callback)
        except RuntimeError:
            pass  # The loop has closed.

    def deliver(self) -> None:
        """On the loop."""
        try:
            if self.future.done():
                pass  # Its caller has given up.
            elif self.error is None:
                self.future.set_result(self.result)
            else:
                self.future.set_exception(self.translate(self.error))
        finally:  # The worker may yet hold this, and an error's traceback does.
            self.future = self.result = self.error = None

    def translate(self, error: BaseException) -> BaseException:
        if not isinstance(error, StopIteration):
            return error
        wrapper = RuntimeError("coroutine raised StopIteration")  # A future cannot carry one.
        wrapper.__cause__ = error
        return wrapper


class _ExecutorCall(Call):
    __slots__ = ()

    def invoke(self) -> Any:
        return None if self.future.cancelled() else self.fn(*self.args)

    def translate(self, error: BaseException) -> BaseException:
        counterpart = _ASYNCIO_ERRORS.get(type(error))
        if counterpart is None:
            return Call.translate(self, error)
        return counterpart(*error.args).with_traceback(error.__traceback__)


class _Worker:
    __slots__ = ("idle_since", "is_dismissed", "is_for_executor", "signal", "thread")

    thread: threading.Thread

    def __init__(self) -> None:
        self.signal = threading.Lock()  # Released once by whoever takes it from among the idle.
        self.signal.acquire()
        # Holding the pool's lock.
        self.idle_since = 0.0
        self.is_dismissed = False
        self.is_for_executor = False  # While it makes a limited call. Its own thread sets it.


class _Thread(threading.Thread):
    """A daemon, so that an abandoned call cannot keep the process from ending.

    The process waits for the executor's calls by `_join_all`. A thread that one of those starts
    copies `daemon`, and must find what it would in a `ThreadPoolExecutor`.
    """

    def __init__(self, work: Callable[[_Worker], None], worker: _Worker, name: str) -> None:
        super().__init__(target=work, args=(worker,), name=name, daemon=True)
        self._has_daemon_parent = threading.current_thread().daemon
        self._worker = worker

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return self._has_daemon_parent or not self._worker.is_for_executor


class Pool:
    """Any thread may use it. It does not keep its loop alive.

    There is a thread for every call that has been admitted, but they are not all woken. While
    calls are ready, exactly one worker is on its way to them, and it wakes the next before it
    begins, since its own call may block. So quick calls are all made by one worker, in one go.
    """

    __slots__ = (
        "__weakref__",
        "_admitted",
        "_backlog",
        "_idle",
        "_is_loop_running",
        "_is_waking",
        "_joiners",
        "_kept",
        "_leaving",
        "_limit",
        "_limited",
        "_lock",
        "_now",
        "_ready",
        "_workers",
    )

    def __init__(self, now: Callable[[], float], limit: int) -> None:
        self._now = now
        self._limit = limit
        # The rest: any thread, holding _lock.
        self._is_loop_running = False
        self._kept = 0  # So many workers stay, however long they are idle.
        self.reset()
        _pools.add(weakref.ref(self, _pools.discard))

    def reset(self) -> None:
        """Also for a forked child, which has none of the threads, and must not repeat a call."""
        self._lock = Lock()
        self._workers: set[_Worker] = set()
        self._idle: deque[_Worker] = deque()  # The longest idle first.
        self._is_waking = False
        self._leaving: list[threading.Thread] = []  # Dismissed, and perhaps still alive.
        self._ready: deque[Call] = deque()
        self._backlog: deque[Call] = deque()  # Limited calls that have yet to be admitted.
        self._admitted = 0  # Calls that are ready or running.
        self._limited = 0  # How many of those are limited.
        self._joiners: list[threading.Event] = []

    # ---- Callers ----

    def submit_limited(self, loop: Any, fn: Any, args: tuple[Any, ...]) -> Future[Any]:
        call = _ExecutorCall.__new__(_ExecutorCall)
        future = call.prepare(loop, fn, args)
        call.is_limited = True
        self.submit(call)
        return future

    def submit(self, call: Call) -> None:
        """If it needs a thread that cannot be started, this raises and the call is not made."""
        while not self._offer(call):
            _add_worker(self, call.is_limited)

    def _offer(self, call: Call) -> bool:
        self._lock.acquire_on_read  # noqa: B018 (on 3.14, `with` would cost a Python call)
        try:
            if call.is_limited:
                if _exit.has_begun:  # Or a busy loop could keep the process from ending.
                    raise RuntimeError("cannot schedule new futures after interpreter shutdown")
                if self._limited >= self._limit:
                    self._backlog.append(call)
                    return True
            if self._admitted >= len(self._workers):
                return False
            self._admitted += 1
            self._limited += call.is_limited
            self._ready.append(call)
            call.is_admitted = True
            worker = self._choose_worker()
            if worker is not None and self._idle:
                self._dismiss_spare(self._now() - _IDLE_SECONDS)
        finally:
            self._lock.release()
        if worker is not None:
            worker.signal.release()
        return True

    def add_worker(self, is_for_executor: bool) -> None:
        worker = _Worker()
        # The names that these threads have on any other loop.
        name = f"asyncio_{len(self._workers)}" if is_for_executor else "AnyIO worker thread"
        worker.thread = _Thread(self._work, worker, name)
        try:
            Context().run(worker.thread.start)  # On free-threaded builds it inherits this context.
        except BaseException:  # After a second Ctrl-C, it may have started all the same.
            worker.is_dismissed = True
            worker.signal.release()
            raise
        with self._lock:
            worker.idle_since = self._now()
            self._workers.add(worker)
            self._idle.append(worker)

    def _choose_worker(self) -> _Worker | None:
        """Holding the lock. The caller must wake the one that this returns."""
        if self._is_waking or not self._ready:
            return None
        self._is_waking = True
        return self._idle.pop()

    def _dismiss_spare(self, idle_before: float) -> None:
        """Holding the lock."""
        while self._idle and len(self._workers) > max(self._admitted, self._kept):
            worker = self._idle[0]
            if worker.idle_since > idle_before:
                return
            self._idle.popleft()
            self._workers.remove(worker)
            self._leaving = [thread for thread in self._leaving if thread.is_alive()]
            self._leaving.append(worker.thread)
            worker.is_dismissed = True
            worker.signal.release()

    # ---- Workers ----

    def _work(self, worker: _Worker) -> None:
        while worker.signal.acquire() and not worker.is_dismissed:
            call = self._take(worker, None)
            while call is not None:
                worker.is_for_executor = call.is_limited
                call.execute()
                worker.is_for_executor = False
                # Idle before its result is seen, so that the caller's next call finds this thread.
                following = self._take(worker, call)
                call.report()
                call = following

    def _take(self, worker: _Worker, finished: Call | None) -> Call | None:
        """The next call for a worker that has finished one, or has just woken. Or else it idles."""
        call = helper = None
        self._lock.acquire_on_read  # noqa: B018 (as in _offer)
        try:
            if worker not in self._workers:  # Its call has forked, and this is the child.
                worker.is_dismissed = True
                worker.signal.release()
                return None
            if finished is None:
                self._is_waking = False
            elif finished.is_limited and self._backlog:
                self._ready.append(self._backlog.popleft())
            else:
                self._admitted -= 1
                self._limited -= finished.is_limited
            if self._ready:
                call = self._ready.popleft()
                helper = self._choose_worker()
            else:
                worker.idle_since = self._now()
                self._idle.append(worker)
                if not self._is_loop_running:
                    self._dismiss_spare(inf)
            while self._joiners and not self._limited:
                self._joiners.pop().set()
        finally:
            self._lock.release()
        if helper is not None:
            helper.signal.release()
        return call

    # ---- The loop's life ----

    def set_loop_running(self, is_running: bool) -> None:
        """While it is not, a worker ends as soon as it is spare."""
        with self._lock:
            self._is_loop_running = is_running
            if not is_running:
                self._dismiss_spare(inf)

    def keep_workers(self, keeps: bool) -> None:
        """Whether as many as the limit stay for good, as an executor's threads do."""
        with self._lock:
            self._kept = self._limit if keeps else 0
            if not self._is_loop_running:
                self._dismiss_spare(inf)

    def cancel_backlog(self) -> None:
        with self._lock:
            calls, self._backlog = self._backlog, deque()
        for call in calls:
            call.post(call.future.cancel)

    def join(self) -> None:
        """Wait for the limited calls, and for the end of every thread that no other call has."""
        self.keep_workers(False)
        while True:
            changed = threading.Event()
            with self._lock:
                if not self._limited and not self._is_waking:
                    self._dismiss_spare(inf)
                    leaving = self._leaving.copy()
                    break
                self._joiners.append(changed)
            changed.wait()
        for thread in leaving:
            thread.join()


@protected
def _add_worker(pool: Pool, is_for_executor: bool) -> None:
    pool.add_worker(is_for_executor)


if is_interpreted(lambda: None):  # Compiled, it gives a signal's handler no chance to run.
    setattr(Pool, "submit", protected(getattr(Pool, "submit")))  # noqa: B009, B010


class _Exit:
    has_begun = False  # Only ever set to true, by the main thread.


_exit = _Exit()
_pools: set[weakref.ref[Pool]] = set()  # Any thread, one set operation at a time.


def _all_pools() -> list[Pool]:
    return [pool for reference in _pools.copy() if (pool := reference()) is not None]


def _join_all() -> None:
    _exit.has_begun = True
    for pool in _all_pools():
        pool.join()


def _reset_all() -> None:
    for pool in _all_pools():
        pool.reset()


call_before_exit(_join_all)
os.register_at_fork(after_in_child=_reset_all)
