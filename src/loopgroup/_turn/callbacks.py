"""asyncio's callbacks and timers, and the bell that wakes a sleeping loop."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context, copy_context
from heapq import heapify, heappop, heappush
from math import inf
from typing import Any

from .._locks import Lock


class Doorbell:
    """Wakes the loop only if it is asleep or about to be, and at most once per sleep.

    Its lock guards everything that other threads hand to the loop. The loop sets `asleep`
    and looks for work under that lock, so a producer either is seen or sees the flag.
    """

    __slots__ = ("asleep", "lock", "wake", "wakeups")

    def __init__(self, wake: Callable[[], None]) -> None:
        self.renew_lock()
        # Any thread, holding lock.
        self.wake = wake
        self.asleep = False
        self.wakeups = 0

    def renew_lock(self) -> None:
        self.lock = Lock()

    def ring(self) -> None:
        """Call it holding the lock, which keeps the selector from closing meanwhile."""
        if self.asleep:
            self.wake()  # First: a Ctrl-C in between must not leave it asleep but marked awake.
            self.asleep = False
            self.wakeups += 1


class Runnable:
    """An entry in a turn's batch: a callback, a due timer or a socket with news."""

    __slots__ = ("__weakref__",)

    def run(self) -> None:
        raise NotImplementedError


class Handle(Runnable):
    """The counterpart of asyncio.Handle."""

    __slots__ = ("args", "callback", "context", "is_cancelled")

    callback: Any
    args: tuple[Any, ...]
    context: Context
    is_cancelled: bool

    def run(self) -> None:
        if self.is_cancelled:
            return
        args = self.args
        # The common lengths, spelled out, need no new tuple.
        if not args:
            self.context.run(self.callback)
        elif len(args) == 1:
            self.context.run(self.callback, args[0])
        else:
            self.context.run(self.callback, *args)
        # A traceback keeps the frames below it, and through them would keep its own task.
        self = args = None  # type: ignore[assignment]

    def cancel(self) -> None:
        # Only a flag: this may be another thread, while the loop is reading the fields.
        self.is_cancelled = True

    def cancelled(self) -> bool:
        return self.is_cancelled

    def get_context(self) -> Context:
        return self.context

    def __repr__(self) -> str:
        state = "cancelled" if self.is_cancelled else repr(self.callback)
        return f"<{type(self).__name__} {state}>"


def new_handle(callback: Any, args: tuple[Any, ...], context: Context | None) -> Handle:
    handle = Handle.__new__(Handle)
    handle.callback = callback
    handle.args = args
    handle.context = copy_context() if context is None else context
    handle.is_cancelled = False
    return handle


class TimerHandle(Handle):
    """The counterpart of asyncio.TimerHandle. It belongs to whoever owns its heap."""

    __slots__ = ("deadline", "heap")

    deadline: float
    heap: TimerHeap | None

    def when(self) -> float:
        return self.deadline

    def cancel(self) -> None:
        self.is_cancelled = True
        self.callback = None
        self.args = ()
        heap = self.heap
        if heap is not None:
            self.heap = None
            heap.note_cancelled()


class TimerHeap:
    """Timers by deadline, then by rank. Its owner supplies the thread or the lock."""

    __slots__ = ("_entries", "earliest", "live", "next_rank")

    def __init__(self) -> None:
        self._entries: list[tuple[float, int, TimerHandle]] = []
        self.live = 0
        self.next_rank = 0
        # No timer is due before this. A cancelled one can leave it too early.
        self.earliest = inf

    def add(
        self, deadline: float, rank: int, callback: Any, args: tuple[Any, ...], context: Any
    ) -> TimerHandle:
        timer = TimerHandle.__new__(TimerHandle)
        timer.callback = callback
        timer.args = args
        timer.context = context
        timer.is_cancelled = False
        timer.deadline = deadline
        timer.heap = self
        heappush(self._entries, (deadline, rank, timer))
        self.live += 1
        self.next_rank += 1
        if deadline < self.earliest:
            self.earliest = deadline
        return timer

    def note_cancelled(self) -> None:
        self.live -= 1
        # Sweeping when most entries are dead costs a constant amount per cancellation.
        if len(self._entries) > 2 * self.live + 64:
            self._sweep()

    def _sweep(self) -> None:
        entries = [entry for entry in self._entries if not _timer_of(entry).is_cancelled]
        heapify(entries)
        self._entries = entries

    def pop_due(self, now: float, due: list[Any]) -> None:
        while self.next_deadline() <= now and self._entries:
            timer = _timer_of(heappop(self._entries))
            timer.heap = None
            self.live -= 1
            due.append(timer)

    def next_deadline(self) -> float:
        entries = self._entries
        while entries and _timer_of(entries[0]).is_cancelled:
            heappop(entries)
        self.earliest = _timer_of(entries[0]).deadline if entries else inf
        return self.earliest


def _timer_of(entry: tuple[float, int, TimerHandle]) -> TimerHandle:
    return entry[2]


class Callbacks:
    """What the next turn will run. The call_* methods are the asyncio loop's own."""

    __slots__ = ("_foreign", "closed", "doorbell", "has_foreign", "now", "ready", "timers")

    def __init__(self, doorbell: Doorbell, now: Callable[[], float]) -> None:
        self.doorbell = doorbell
        self.now = now
        # Loop thread only.
        self.ready: list[Any] = []
        self.timers = TimerHeap()
        # Any thread, holding the doorbell's lock. The loop also reads the flags without
        # it, as hints that it checks again before it sleeps.
        self._foreign: list[Handle] = []
        self.has_foreign = False
        self.closed = False

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Handle:
        if self.closed:
            raise RuntimeError("Event loop is closed")
        if self.has_foreign:
            self.admit_foreign()  # They came first.
        handle = new_handle(callback, args, context)
        self.ready.append(handle)
        return handle

    def call_soon_threadsafe(
        self, callback: Any, *args: Any, context: Context | None = None
    ) -> Handle:
        handle = new_handle(callback, args, context)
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
        return self.timers.add(when, self.timers.next_rank, callback, args, context)

    def post(self, handle: Handle) -> bool:
        """From any thread. False if the loop has closed."""
        lock = self.doorbell.lock
        lock.acquire_on_read  # noqa: B018 (`with` makes this path a third slower on 3.14)
        try:
            if self.closed:
                return False
            self._foreign.append(handle)
            self.has_foreign = True
            self.doorbell.ring()
        finally:
            lock.release()
        return True

    def admit_foreign(self) -> None:
        with self.doorbell.lock:
            # Lower the flag first: a signal handler may post between these lines.
            self.has_foreign = False
            arrived, self._foreign = self._foreign, []
        self.ready.extend(arrived)

    def close(self) -> None:
        with self.doorbell.lock:
            self.closed = True
        self.admit_foreign()
        self.ready = []
        self.timers = TimerHeap()
