"""Suspend a trio task, an asyncio task or a thread, until any thread wakes it."""

from __future__ import annotations

import math
import threading
import weakref
from asyncio import Future, InvalidStateError, get_running_loop
from asyncio import current_task as current_asyncio_task
from collections.abc import Awaitable, Callable
from contextvars import Context
from sys import modules
from typing import Any

from sniffio import thread_local as running_library

from .. import _trio as trio
from .._clock import monotonic
from .._compat.asyncio import running_loop
from .._interrupts import interruptibly, longest_wait
from .._locks import Lock, is_interpreted
from .closed_loops import Waits, waits_on

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
get_ident: Callable[[], int]
globals()["get_ident"] = threading.get_ident

_IS_INTERPRETED = is_interpreted(lambda: None)


class Host:
    """One trio run or asyncio loop, as other threads reach it."""

    __slots__ = (
        *("_due", "_is_told", "_mutex", "is_trio", "may_skip_poll", "thread_id", "token"),
        *("is_pinned", "waits"),
    )

    _mutex: Lock

    def __init__(self, token: Any, is_trio: bool) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_mutex", Lock())  # noqa: B010
        # Weak, or the per-thread cache would keep a finished run alive.
        self.token = weakref.ref(token)
        self.is_trio = is_trio
        self.thread_id = get_ident()
        self.is_pinned = is_trio  # Whether it stays on that thread. Set before it has a waiter.
        self.waits: Waits | None = None  # Set once, by the host's thread.
        self.may_skip_poll = False  # The host's thread only. See checkpoint_in_memory().
        # Any thread, holding _mutex.
        self._due: list[Waiter] = []
        # Each post writes to the socket that also carries the host's signals, so everything
        # that arrives before the host looks shares the first one.
        self._is_told = False

    def runs_on(self, thread_id: int) -> bool:
        """`thread_id` is the caller's, or 0. A stopped loop may go on in another thread."""
        return thread_id == self.thread_id and (self.is_pinned or running_loop() is self.token())

    def post(self, waiter: Waiter) -> None:
        with self._mutex:
            due, is_told = self._due, self._is_told
            due.append(waiter)
        if not is_told:
            self._tell(due)

    def post_all(self, waiters: list[Waiter]) -> None:
        with self._mutex:
            due, is_told = self._due, self._is_told
            due.extend(waiters)
        if not is_told:
            self._tell(due)

    def _tell(self, due: list[Waiter]) -> None:
        try:
            self._call_soon()
        except BaseException as error:  # If from a signal's handler, the post may not be made.
            try:
                self._call_soon()
            except RuntimeError:  # The host has ended, and its waiters with it.
                if isinstance(error, RuntimeError):
                    return
            raise
        # Only now, so that a post which is cut short for good is repeated by the next.
        with self._mutex:
            if self._due is due:
                self._is_told = True

    def _call_soon(self) -> None:
        token = self.token()
        if token is None:
            return
        if self.is_trio:
            token.run_sync_soon(self._deliver)
        else:
            token.call_soon_threadsafe(self._deliver, context=Context())

    def _deliver(self) -> None:
        due: list[Waiter] = []
        try:
            with self._mutex:
                due, self._due, self._is_told = self._due, due, False
            for waiter in due:
                waiter.resume()
        except BaseException:  # From a signal's handler. To resume one twice does no harm.
            self.post_all(due)
            raise


class _Hosts(threading.local):
    # Two, because a thread with a trio guest runs both libraries.
    trio: Host | None = None
    asyncio: Host | None = None


_hosts = _Hosts()


def in_trio() -> bool:
    # The first look spares a program without trio the second, which costs ten times as much.
    return "trio" in modules and running_library.name == "trio"


def running_task() -> object:
    """The trio or asyncio task that the caller is in, or None."""
    if in_trio():
        try:
            return trio.lowlevel.current_task()
        except RuntimeError:  # A signal handler, between two tasks.
            return None
    loop = running_loop()
    return None if loop is None else current_asyncio_task(loop)


def declare_no_guest() -> Host:
    """Promise that the running loop hosts no trio and stays on this thread, to save lookups."""
    loop: Any = get_running_loop()
    host = loop.loopgroup_host = current_host()
    host.is_pinned = True
    return host


def current_host() -> Host:
    token: object
    host: Host | None = getattr(running_loop(), "loopgroup_host", None)
    if host is not None:
        return host
    if in_trio():
        token = trio.lowlevel.current_trio_token()
        host = _hosts.trio
        if host is None or host.token() is not token:
            host = _hosts.trio = Host(token, True)
    else:
        token = get_running_loop()
        host = _hosts.asyncio
        if host is None or host.token() is not token:
            host = _hosts.asyncio = Host(token, False)
    return host


class _YieldToAsyncio:
    """asyncio.sleep(0), with no frame of its own."""

    def __await__(self) -> Any:
        return iter((None,))


_YIELD_TO_ASYNCIO = _YieldToAsyncio()


def is_trio_task() -> bool:
    """in_trio(), which a loop that has no guest can answer sooner."""
    return getattr(running_loop(), "loopgroup_host", None) is None and in_trio()


def checkpoint() -> Awaitable[None]:
    """What anyio.lowlevel.checkpoint() does, without its backend lookup."""
    return checkpoint_under(is_trio_task())


def checkpoint_in_memory() -> Awaitable[None]:
    """For a call that uses no socket. If no other task is ready, a recent poll will do."""
    host: Host | None = getattr(running_loop(), "loopgroup_host", None)
    if host is None:
        return checkpoint_under(in_trio())
    host.may_skip_poll = True
    return _YIELD_TO_ASYNCIO


def checkpoint_under(is_trio: bool) -> Awaitable[None]:
    return trio.lowlevel.checkpoint() if is_trio else _YIELD_TO_ASYNCIO


class Waiter:
    """A one-shot signal to the task that made it. A cancelled wait may be repeated."""

    __slots__ = ("_host", "_parked", "ahead", "behind", "place", "woken")

    # Those of the ParkingLot that it has entered, under that lot's lock.
    ahead: Waiter | None
    behind: Waiter | None
    place: int

    def __init__(self) -> None:
        self.prepare(None)

    def prepare(self, host: Host | None) -> None:
        self._host = current_host() if host is None else host
        # The waiting task's thread only.
        self._parked: Any = None
        self.woken = False
        self.place = 0  # In no line yet, which a compiled field says by itself.

    def wait(self) -> Awaitable[Any]:
        if self.woken:
            return checkpoint_under(self._host.is_trio)
        if self._host.is_trio:
            self._parked = trio.lowlevel.current_task()
            return trio.lowlevel.wait_task_rescheduled(self._abort)
        future: Future[None] = Future()
        self._parked = future
        return future

    def is_parked_on(self, thread_id: int) -> bool:
        return self._host.runs_on(thread_id) and self._parked is not None

    def on_loop_close(self, give_up: Callable[[Any], object]) -> None:
        """Until end_wait(), closing the task's loop calls `give_up(self)` in its place."""
        host = self._host
        if not host.is_trio:  # A trio run does not end before its tasks have.
            if host.waits is None:
                host.waits = waits_on(host.token())
            host.waits[self] = give_up

    def end_wait(self) -> bool:
        """False if the loop has closed, and this is only the collector closing the task."""
        waits = self._host.waits
        return waits is None or waits.pop(self, None) is not None

    def has_lost_loop(self) -> bool:
        """From any thread."""
        token = self._host.token()
        return token is None or (not self._host.is_trio and token.is_closed())

    def is_known_cancelled(self) -> bool:
        """Whether its wait is over, though its task has yet to run. Only its thread can tell."""
        if not self._host.runs_on(get_ident()):
            return False
        return self._parked is None or (not self._host.is_trio and self._parked.done())

    def wake(self, _cause: object = None) -> None:
        """From any thread. It ignores its argument, so that it can be a done callback."""
        self._host.post(self)

    def wake_from(self, loop_thread_id: int) -> None:
        """Like wake(), from a loop's own callback: no detour if the task is on that loop."""
        if self._host.runs_on(loop_thread_id):
            self.resume()
        else:
            self._host.post(self)

    def resume(self) -> None:
        """The waiting task's thread only."""
        self.woken = True
        parked = self._parked
        if parked is None:
            return
        self._parked = None
        if self._host.is_trio:
            trio.lowlevel.reschedule(parked)
            return
        try:
            parked.set_result(None)
        except InvalidStateError:
            pass  # The wait was cancelled.
        except RuntimeError:
            if not self.has_lost_loop():
                raise

    def _abort(self, _raise_cancel: object) -> trio.lowlevel.Abort:
        self._parked = None
        return trio.lowlevel.Abort.SUCCEEDED


def new_waiter(host: Host | None) -> Waiter:
    """Waiter(), with no Python call. `host` is the calling task's, if that is known already."""
    waiter = Waiter.__new__(Waiter)
    waiter.prepare(host)
    return waiter


def wake_all(waiters: list[Waiter], loop_thread_id: int) -> None:
    """Like wake_from() for each, with one post for each host."""
    by_host: dict[Host, list[Waiter]] = {}
    for waiter in waiters:
        if isinstance(waiter, ThreadWaiter) or waiter._host.runs_on(loop_thread_id):
            waiter.wake_from(loop_thread_id)
        else:
            by_host.setdefault(waiter._host, []).append(waiter)
    for host, due in by_host.items():
        host.post_all(due)


class ThreadWaiter(Waiter):
    """A waiter that blocks its thread. Only one thread may wake it, once."""

    __slots__ = ("_signal",)

    def __init__(self) -> None:
        self._signal = threading.Lock()
        self._signal.acquire()

    def block(self, timeout: float | None = None) -> bool:
        """False if the time ran out. Signal handlers run meanwhile, and may raise."""
        deadline = math.inf if timeout is None else monotonic() + timeout
        while (left := deadline - monotonic()) > 0:
            if interruptibly(self._signal.acquire, True, min(left, longest_wait())):
                return True
        return False

    def has_lost_loop(self) -> bool:
        return False

    def wake(self, _cause: object = None) -> None:
        self._signal.release()

    def wake_from(self, loop_thread_id: int) -> None:
        self._signal.release()
