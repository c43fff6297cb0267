"""asyncio's callbacks and timers."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from contextvars import Context
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from .._errors import WrongThreadError
from .._interrupts import protected
from .._locks import Lock, global_lock, is_interpreted
from .waker import Waker
from .wrong_thread import WrongThreadPolicy, pass_on_if_done

# Compiled, these names are C functions, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declarations, and still catches undefined names)
get_ident: Callable[[], int]
copy_context: Callable[[], Context]
new_context: Callable[[], Context]
call_in: Callable[[Context, Any], object]
call_with_in: Callable[[Context, Any, Any], object]
globals().update(get_ident=threading.get_ident, copy_context=contextvars.copy_context)
globals().update(new_context=Context, call_in=Context.run, call_with_in=Context.run)

_IS_INTERPRETED = is_interpreted(lambda: None)
_NO_ARG: Any = object()
_context_lock = global_lock()  # For giving a context to a handle that has none.
# A timer's stage. Numbers, because an enum would cost a lookup for each.
_WAITING = 0
_DUE = 1
_SPENT = 2  # It has run, or has been cancelled.


class Runnable:
    """An entry in a turn's batch: a callback, a due timer or a socket with an event."""

    __slots__ = ("__weakref__",)

    def run(self) -> None:
        raise NotImplementedError


class Handle(Runnable):
    """The counterpart of asyncio.Handle. Any thread may use it, so its call is set once."""

    __slots__ = ("_first", "_rest", "callback", "context", "is_cancelled")

    callback: Any
    context: Context | None  # None stands for an empty one, which is made when it is needed.
    is_cancelled: bool
    # The first argument is apart, so that a future's callback, which has one, needs no tuple.
    _first: Any
    _rest: tuple[Any, ...]

    def set_call(self, callback: Any, args: tuple[Any, ...]) -> None:
        self.callback = callback
        self._first, self._rest = (args[0], args[1:]) if args else (_NO_ARG, ())

    def arguments(self) -> tuple[Any, ...]:
        return () if self._first is _NO_ARG else (self._first, *self._rest)

    def run(self) -> None:
        if self.is_cancelled:
            return
        context = new_context() if self.context is None else self.context
        if self._first is _NO_ARG:
            call_in(context, self.callback)
        elif not self._rest:
            call_with_in(context, self.callback, self._first)
        else:
            context.run(self.callback, self._first, *self._rest)
        # A traceback keeps the frames below it, and through them would keep its own task.
        self = None  # type: ignore[assignment]

    def cancel(self) -> None:
        # Only a flag: this may be another thread, while the loop is reading the fields.
        self.is_cancelled = True

    def cancelled(self) -> bool:
        return self.is_cancelled

    def get_context(self) -> Context:
        fresh = new_context()
        with _context_lock:
            if self.context is None:
                self.context = fresh
            return self.context

    def __repr__(self) -> str:
        state = "cancelled" if self.is_cancelled else repr(self.callback)
        return f"<{type(self).__name__} {state}>"


def new_handle(callback: Any, args: tuple[Any, ...], context: Context | None) -> Handle:
    handle = _new_handle(callback, _NO_ARG, (), context)
    handle.set_call(callback, args)
    return handle


def _new_handle(
    callback: Any, first: Any, rest: tuple[Any, ...], context: Context | None
) -> Handle:
    handle = Handle.__new__(Handle)
    handle.callback, handle._first, handle._rest = callback, first, rest
    handle.context = copy_context() if context is None else context
    handle.is_cancelled = False
    return handle


class TimerHandle(Handle):
    """The counterpart of asyncio.TimerHandle.

    Cancelling lets go of its call. So the call, like `stage`, belongs to whoever owns the heap.
    """

    __slots__ = ("deadline", "heap", "stage")

    deadline: float
    heap: TimerHeap
    stage: int

    def when(self) -> float:
        return self.deadline

    def run(self) -> None:
        self.stage = _SPENT
        Handle.run(self)
        self = None  # type: ignore[assignment]  # As in Handle.run().

    def cancel(self) -> None:
        owner = self.heap.owner
        if owner is None or owner.thread_id == get_ident():
            self.is_cancelled = True
            self.set_call(None, ())
            stage, self.stage = self.stage, _SPENT
            if stage == _WAITING:
                self.heap.note_cancelled()
        elif self.stage == _SPENT:
            self.is_cancelled = True
        else:
            _cancel_from_outside(owner, self)

    def __repr__(self) -> str:
        owner = self.heap.owner
        if self.is_cancelled or owner is None or owner.thread_id == get_ident():
            return Handle.__repr__(self)
        return f"<{type(self).__name__} when={self.deadline}>"


@protected
def _cancel_from_outside(owner: Callbacks, timer: TimerHandle) -> None:
    if owner.is_foreign():
        owner.complain("a timer's cancel()")
    timer.is_cancelled = True  # At once, or it could fire before its owner hears.
    owner.post(new_handle(timer.cancel, (), None))


def new_timer(
    heap: TimerHeap, deadline: float, callback: Any, args: tuple[Any, ...], context: Any
) -> TimerHandle:
    timer = TimerHandle.__new__(TimerHandle)
    timer.set_call(callback, args)
    timer.context = context
    timer.is_cancelled = False
    timer.deadline = deadline
    timer.heap = heap
    timer.stage = _WAITING
    return timer


class TimerHeap:
    """Timers by deadline, then by rank. It belongs to its owner's thread, or else to a lock."""

    __slots__ = ("_entries", "live", "next_rank", "owner")

    def __init__(self, owner: Callbacks | None) -> None:
        self.owner = owner
        self._entries: list[tuple[float, int, TimerHandle]] = []
        self.live = 0
        self.next_rank = 0

    def push(self, timer: TimerHandle, rank: int) -> None:
        heappush(self._entries, (timer.deadline, rank, timer))
        self.live += 1
        self.next_rank += 1

    def note_cancelled(self) -> None:
        self.live -= 1
        # Sweeping when most entries are dead costs a constant amount per cancellation.
        if len(self._entries) > 2 * self.live + 64:
            self._sweep()

    def _sweep(self) -> None:
        entries = [entry for entry in self._entries if not _timer_of(entry).is_cancelled]
        heapify(entries)
        self._entries[:] = entries

    def clear(self) -> None:
        self._entries.clear()
        self.live = 0

    def pop_due(self, now: float, due: list[Any]) -> None:
        while self.next_deadline() <= now and self._entries:
            self._pop_first(due)

    def pop_before(self, when: float, rank: int, due: list[Any]) -> None:
        """Those that would come ahead of a timer with this deadline and rank."""
        while self.next_deadline() <= when and self._entries[0][:2] < (when, rank):
            self._pop_first(due)

    def _pop_first(self, due: list[Any]) -> None:
        timer = _timer_of(heappop(self._entries))
        timer.stage = _DUE
        self.live -= 1
        due.append(timer)

    def next_deadline(self) -> float:
        entries = self._entries
        while entries and _timer_of(entries[0]).is_cancelled:
            heappop(entries)
        return _timer_of(entries[0]).deadline if entries else inf


def _timer_of(entry: tuple[float, int, TimerHandle]) -> TimerHandle:
    return entry[2]


class Callbacks:
    """What the next turn will run. The call_* methods are the asyncio loop's own."""

    __slots__ = (
        "_foreign",
        "_mutex",
        "_wrong_thread",
        "closed",
        "has_foreign",
        "is_strict",
        "now",
        "ready",
        "thread_id",
        "timers",
        "waker",
    )

    _mutex: Lock

    def __init__(
        self, waker: Waker, now: Callable[[], float], wrong_thread: WrongThreadPolicy
    ) -> None:
        if _IS_INTERPRETED:  # As the waker's own.
            setattr(self, "_mutex", waker.lock)  # noqa: B010
        self.waker = waker
        self.now = now
        self._wrong_thread = wrong_thread
        # Written by the loop thread, read by any.
        self.thread_id = 0  # While the loop runs.
        self.is_strict = False  # In debug mode.
        # Loop thread only. Neither is ever replaced, since a thread that saw the loop as not yet
        # running may still be adding to it.
        self.ready: list[Any] = []
        self.timers = TimerHeap(self)
        # Any thread, holding _mutex. The loop also reads the flags without
        # it, as hints that it checks again before it sleeps.
        self._foreign: list[Handle] = []
        self.has_foreign = False
        self.closed = False

    def call_soon(
        self, callback: Any, first: Any = _NO_ARG, *rest: Any, context: Context | None = None
    ) -> Handle:
        if self.closed:
            raise RuntimeError("Event loop is closed")
        handle = _new_handle(callback, first, rest, context)
        if self.is_foreign():
            _hand_over_callback(self, handle)
            return handle
        if self.has_foreign:
            self.admit_foreign()  # They came first.
        self.ready.append(handle)
        return handle

    def call_soon_threadsafe(
        self, callback: Any, first: Any = _NO_ARG, *rest: Any, context: Context | None = None
    ) -> Handle:
        handle = _new_handle(callback, first, rest, context)
        if context is None and not handle.context:
            # These pile up while the poster has the GIL, and a plain thread's context is empty.
            handle.context = None
        if not self.post(handle):
            raise RuntimeError("Event loop is closed")
        return handle

    def call_later(
        self, delay: float, callback: Any, *args: Any, context: Context | None = None
    ) -> TimerHandle:
        return self._add_timer(self.now() + delay, callback, args, context)

    def call_at(
        self, when: float, callback: Any, *args: Any, context: Context | None = None
    ) -> TimerHandle:
        return self._add_timer(when, callback, args, context)

    def _add_timer(
        self, when: float, callback: Any, args: tuple[Any, ...], context: Context | None
    ) -> TimerHandle:
        if self.closed:
            raise RuntimeError("Event loop is closed")
        if not when >= -inf:
            raise ValueError("the time is NaN: pass a number of seconds, or math.inf for never")
        if context is None:
            context = copy_context()
        timer = new_timer(self.timers, when, callback, args, context)
        if self.is_foreign():
            self.hand_over("loop.call_at()", self._push_timer, timer)
        else:
            self.timers.push(timer, self.timers.next_rank)
        return timer

    def _push_timer(self, timer: TimerHandle) -> None:
        self.timers.push(timer, self.timers.next_rank)

    def is_foreign(self) -> bool:
        """Whether the loop is running, on a thread other than the caller's."""
        owner = self.thread_id
        return owner != 0 and owner != get_ident()

    def complain(self, call: str) -> None:
        """Warn of a call from a foreign thread, or raise."""
        self._wrong_thread.complain(call, self.thread_id, must_raise=self.is_strict)

    @protected
    def hand_over(self, call: str, fn: Callable[..., object], *args: Any) -> None:
        """Complain, and unless that raises, have the loop's thread call `fn(*args)`."""
        self.complain(call)
        self.post(new_handle(fn, args, None))

    def post(self, handle: Handle) -> bool:
        """From any thread. False if the loop has closed, or is a forked parent's."""
        if self.waker.is_disowned:
            return False
        with self._mutex:
            if self.closed:
                return False
            self._foreign.append(handle)
            self.has_foreign = True
        self.waker.wake_by(-inf)
        return True

    def admit_foreign(self) -> None:
        fresh: list[Handle] = []  # Not under the mutex, since making it may run a finalizer.
        with self._mutex:
            # Lower the flag first: a signal handler may post between these lines.
            self.has_foreign = False
            arrived, self._foreign = self._foreign, fresh
        self.ready.extend(arrived)

    def close(self) -> None:
        with self._mutex:
            self.closed = True
        self.admit_foreign()
        self.ready.clear()
        self.timers.clear()


@protected
def _hand_over_callback(callbacks: Callbacks, handle: Handle) -> None:
    try:
        callbacks.complain("loop.call_soon()")
    except WrongThreadError:
        pass_on_if_done(handle.callback, handle.arguments(), handle.context)
        raise
    callbacks.post(handle)
