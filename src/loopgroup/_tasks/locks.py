"""anyio's lock, event, semaphore and limiter, for tasks on any loop or host.

This is not compiled, so that `lock.acquire()` and the like are Python's own coroutines, which any
tool can read as a task's. Each is built in `__new__`, because `anyio.Lock()` calls `__init__` on
what a backend has returned, and `anyio.Lock`'s adapter does not.

Nothing here is `protected`, which would cost more than the call itself: a signal's handler may
run at any line, and trio saves a Ctrl-C for its next checkpoint.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from types import FrameType, TracebackType
from typing import Self

import anyio

from .._trio import enable_ki_protection
from .caller import Caller
from .flag import Flag, count_waiting, new_flag, wait_until_set
from .info import describe
from .permits import CALLER, Permits

_NOT_HOLDING = "The current task is not holding this lock"


class Event(Flag, anyio.Event):  # type: ignore[misc]
    """An `anyio.Event` that tasks on any loop or host can wait for, and any thread can set."""

    __slots__ = ()

    def __new__(cls) -> Self:
        return new_flag(cls)  # type: ignore[no-any-return]

    @enable_ki_protection
    async def wait(self) -> None:
        """Wait until it is set."""
        await wait_until_set(self)

    def statistics(self) -> anyio.EventStatistics:
        return anyio.EventStatistics(count_waiting(self))


new_event: Callable[[], Event] = functools.partial(new_flag, Event)


class Lock(anyio.Lock):
    """An `anyio.Lock` for tasks on any loop or host. They get it in the order that they asked."""

    __slots__ = ("_permits",)

    _permits: Permits

    def __new__(cls, *, fast_acquire: bool = False) -> Self:
        self = object.__new__(cls)
        self._permits = Permits(1, not fast_acquire, "Attempted to acquire an already held Lock")
        return self

    @enable_ki_protection
    async def __aenter__(self) -> None:
        await self._permits.take(CALLER)

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        if not self._permits.give_back(CALLER):
            raise RuntimeError(_NOT_HOLDING)

    @enable_ki_protection
    async def acquire(self) -> None:
        """Wait for the lock. If this is cancelled, the task does not hold it."""
        await self._permits.take(CALLER)

    @enable_ki_protection
    def acquire_nowait(self) -> None:
        """Take the lock, or raise `anyio.WouldBlock`."""
        self._permits.take_nowait(CALLER)

    @enable_ki_protection
    def release(self) -> None:
        """Only the task that holds the lock may release it."""
        if not self._permits.give_back(CALLER):
            raise RuntimeError(_NOT_HOLDING)

    def locked(self) -> bool:
        return self._permits.count_taken() > 0

    def statistics(self) -> anyio.LockStatistics:
        owner = next(iter(self._permits.borrowers()), None)
        info = None if owner is None else describe(owner)
        return anyio.LockStatistics(self.locked(), info, self._permits.count_waiting())


class Semaphore(anyio.Semaphore):
    """An `anyio.Semaphore` for tasks on any loop or host. Any thread can release it."""

    __slots__ = ("_initial_value", "_max_value", "_permits")

    _initial_value: int
    _max_value: int | None
    _permits: Permits

    def __new__(
        cls, initial_value: int, *, max_value: int | None = None, fast_acquire: bool = False
    ) -> Self:
        self = object.__new__(cls)
        anyio.Semaphore.__init__(self, initial_value, max_value=max_value)  # For its checks.
        self._initial_value, self._max_value = initial_value, max_value
        surplus = math.inf if max_value is None else max_value - initial_value
        self._permits = Permits(initial_value, not fast_acquire, None, surplus)
        return self

    @enable_ki_protection
    async def acquire(self) -> None:
        """Wait until the value is above zero, and take one from it."""
        await self._permits.take(None)

    @enable_ki_protection
    def acquire_nowait(self) -> None:
        """Take one from the value, or raise `anyio.WouldBlock`."""
        self._permits.take_nowait(None)

    @enable_ki_protection
    def release(self) -> None:
        """Add one to the value, or let the first waiting task go on."""
        if not self._permits.give_back(None):
            raise ValueError("semaphore released too many times")

    @property
    def value(self) -> int:
        return self._initial_value - self._permits.count_taken()

    @property
    def max_value(self) -> int | None:
        return self._max_value

    def statistics(self) -> anyio.SemaphoreStatistics:
        return anyio.SemaphoreStatistics(self._permits.count_waiting())


class CapacityLimiter(anyio.CapacityLimiter):
    """An `anyio.CapacityLimiter` whose tokens are shared by tasks on any loop or host."""

    __slots__ = ("_permits",)

    _permits: Permits

    def __new__(cls, total_tokens: float) -> Self:
        self = object.__new__(cls)
        self._permits = Permits(
            0, True, "this borrower is already holding one of this CapacityLimiter's tokens"
        )
        self.total_tokens = total_tokens
        return self

    @enable_ki_protection
    async def __aenter__(self) -> None:
        await self._permits.take(CALLER)

    @enable_ki_protection
    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        exc_val: BaseException | None,
        exc_tb: TracebackType | None,
    ) -> None:
        self.release_on_behalf_of(CALLER)

    @property
    def total_tokens(self) -> float:
        """Any thread may change it. Raising it lets waiting tasks go on."""
        return self._permits.limit()

    @total_tokens.setter
    @enable_ki_protection
    def total_tokens(self, value: float) -> None:
        if not isinstance(value, int) and not math.isinf(value):
            raise TypeError("total_tokens must be an int or math.inf")
        if value < 0:
            raise ValueError("total_tokens must be >= 0")
        self._permits.resize(value)

    @property
    def borrowed_tokens(self) -> int:
        return self._permits.count_taken()

    @property
    def available_tokens(self) -> float:
        return self._permits.limit() - self._permits.count_taken()

    @enable_ki_protection
    async def acquire(self) -> None:
        """Wait for a token for the calling task."""
        await self._permits.take(CALLER)

    @enable_ki_protection
    async def acquire_on_behalf_of(self, borrower: object) -> None:
        """Wait for a token for `borrower`, which may be any hashable object."""
        await self._permits.take(borrower)

    @enable_ki_protection
    def acquire_nowait(self) -> None:
        self._permits.take_nowait(CALLER)

    @enable_ki_protection
    def acquire_on_behalf_of_nowait(self, borrower: object) -> None:
        self._permits.take_nowait(borrower)

    @enable_ki_protection
    def release(self) -> None:
        self.release_on_behalf_of(CALLER)

    @enable_ki_protection
    def release_on_behalf_of(self, borrower: object) -> None:
        """Give `borrower`'s token back. From any thread."""
        if not self._permits.give_back(borrower):
            raise RuntimeError("this borrower isn't holding any of this CapacityLimiter's tokens")

    def statistics(self) -> anyio.CapacityLimiterStatistics:
        permits = self._permits
        return anyio.CapacityLimiterStatistics(
            permits.count_taken(),
            permits.limit(),
            tuple(permits.borrowers()),
            permits.count_waiting(),
        )


def permits_of(limiter: object) -> Permits | None:
    """None for another backend's limiter, and for a subclass, whose methods must be called."""
    return limiter._permits if type(limiter) is CapacityLimiter else None


def holders_awaited_in(frames: Iterable[FrameType], task: object) -> list[object]:
    """Who holds the lock or limiter that `task`, whose frames these are, is waiting for."""
    for frame in frames:
        if frame.f_globals is globals():
            awaited = frame.f_locals.get("self")
            if isinstance(awaited, Lock | CapacityLimiter):
                borrowers = awaited._permits.borrowers()
                holders = [each.task if isinstance(each, Caller) else each for each in borrowers]
                return [] if any(holder is task for holder in holders) else holders
    return []
