"""A line of waiters that any thread may join, leave or wake."""

from __future__ import annotations

from collections.abc import Callable

from .._interrupts import protected
from .._locks import Lock, is_interpreted
from .waiter import Host, ThreadWaiter, Waiter, new_waiter, wake_all

# A waiter's place. Numbers, because an enum would cost a lookup for each message.
_GONE = 0
_IN_LINE = 1
_CHOSEN = 2  # Given one of a limited number of wake-ups, which must not be wasted.
_IS_INTERPRETED = is_interpreted(lambda: None)


class ParkingLot:
    """First come, first woken.

    Enter it while holding the lock that guards the condition, wait after releasing that,
    and then look at the condition again. Making a waiter can run Python code, so under a
    C mutex use append(), with one that was made before.
    """

    __slots__ = ("_count", "_first", "_last", "_lock")

    _lock: Lock

    def __init__(self, lock: Lock | None = None) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", lock or Lock())  # noqa: B010
        # Any thread, holding _lock, but the count may be read as a snapshot. Linked through
        # the waiters, so an empty lot is tiny.
        self._first: Waiter | None = None
        self._last: Waiter | None = None
        self._count = 0

    def __len__(self) -> int:
        with self._lock:
            return self._count

    def is_empty(self) -> bool:
        """A snapshot. True can be trusted under a lock that every caller of append() takes."""
        return not self._count

    def enter(self, host: Host | None = None) -> Waiter:
        """Put the calling task in line. It must then `wait()`, or `leave()`."""
        waiter = new_waiter(host)
        self.append(waiter)
        return waiter

    def enter_thread(self) -> ThreadWaiter:
        """Put the calling thread in line. If its `block()` is not woken, it must `leave()`."""
        waiter = ThreadWaiter()
        self.append(waiter)
        return waiter

    async def wait(self, waiter: Waiter, give_up: Callable[[Waiter], object] | None = None) -> None:
        """If the wait fails, or its loop closes, this calls `leave()`, or `give_up` instead."""
        if give_up is None:
            give_up = self.leave
        waiter.on_loop_close(give_up)
        try:
            await waiter.wait()
        except BaseException:
            _give_up_whole(waiter, give_up)
            raise
        waiter.end_wait()

    def leave(self, waiter: Waiter) -> None:
        """Give up a wait. A wake-up that was already on its way passes to the next in line."""
        with self._lock:
            place = waiter.place
            if place == _IN_LINE:
                self._unlink(waiter)
            waiter.place = _GONE
        if place == _CHOSEN:
            self.unpark(1, 0)

    def unpark(self, count: int = 1, loop_thread_id: int = 0) -> int:
        """Wake the first `count`, and return how many there were.

        A loop's own callback passes its thread's id, which spares its tasks a detour.
        """
        woken = 0
        while woken < count:
            waiter = self._take_first(_CHOSEN)
            if waiter is None:
                break
            # Not every waiter goes through wait(). Asking is slow, and only matters to the next.
            if self._count and waiter.has_lost_loop():
                waiter.place = _GONE
            else:
                waiter.wake_from(loop_thread_id)
                woken += 1
        return woken

    def unpark_all(self, loop_thread_id: int = 0) -> int:
        with self._lock:
            count = self._count
        if count > 1:
            waiters = self.pop_all()
            wake_all(waiters, loop_thread_id)
            return len(waiters)
        waiter = self._take_first(_GONE) if count else None
        if waiter is None:
            return 0
        waiter.wake_from(loop_thread_id)
        return 1

    def pop(self) -> Waiter | None:
        """Take the first out of line. The caller must wake it."""
        return self._take_first(_GONE)

    def pop_all(self) -> list[Waiter]:
        waiters = []
        with self._lock:
            while self._first is not None:
                waiter = self._first
                self._unlink(waiter)
                waiter.place = _GONE
                waiters.append(waiter)
        return waiters

    def _take_first(self, place: int) -> Waiter | None:
        with self._lock:
            waiter = self._first
            if waiter is not None:
                self._unlink(waiter)
                waiter.place = place
        return waiter

    def append(self, waiter: Waiter) -> None:
        """Like enter(), with a waiter of the caller's own making."""
        with self._lock:
            waiter.place = _IN_LINE
            waiter.ahead = self._last
            waiter.behind = None
            if self._last is None:
                self._first = waiter
            else:
                self._last.behind = waiter
            self._last = waiter
            self._count += 1

    def _unlink(self, waiter: Waiter) -> None:
        if waiter.ahead is None:
            self._first = waiter.behind
        else:
            waiter.ahead.behind = waiter.behind
        if waiter.behind is None:
            self._last = waiter.ahead
        else:
            waiter.behind.ahead = waiter.ahead
        waiter.ahead = waiter.behind = None
        self._count -= 1


@protected
def _give_up_whole(waiter: Waiter, give_up: Callable[[Waiter], object]) -> None:
    if waiter.end_wait():
        give_up(waiter)


async def wait_until(
    lot: ParkingLot, condition: Callable[[], bool], before_waiting: Callable[[], object] = int
) -> None:
    """Whoever makes the condition true must wake the lot afterwards."""
    while True:
        waiter = lot.enter()  # Before looking, so that a change cannot slip in between.
        if condition():
            return lot.leave(waiter)
        before_waiting()
        await lot.wait(waiter)
