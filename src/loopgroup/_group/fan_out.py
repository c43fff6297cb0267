"""Fanning calls out over the loops, and collecting their results."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Sequence
from typing import Any, Generic, Self, TypeVar

import anyio

from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Waiter, checkpoint
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop
from .nursery import Nursery

T = TypeVar("T")


@protected
async def run_on_each(
    loops: Sequence[EventLoop], fn: Callable[..., Any], args: tuple[Any, ...]
) -> list[Any]:
    results: list[Any] = [None] * len(loops)  # Each loop writes its own place, once.
    async with Nursery(wraps_lone_error=False, is_users=True) as calls:
        for index, loop in enumerate(loops):
            calls.start(loop, fn, args, functools.partial(results.__setitem__, index))
    return results


class Results(Generic[T]):
    """The async iterator that `group.as_completed()` gives."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = Lock()
        # Any thread, holding _lock.
        self._ready: deque[T] = deque()
        self._outstanding = 0  # Started, and not yet read.
        self._is_fed = False
        self._readers = ParkingLot()
        self._feeder = ParkingLot()

    def __aiter__(self) -> Self:
        return self

    @protected
    async def __anext__(self) -> T:
        await checkpoint()
        while isinstance(taken := self._take(), Waiter):
            await self._readers.wait(taken)
        return taken[0]

    @protected
    def _take(self) -> tuple[T] | Waiter:
        with self._lock:
            if self._ready:
                self._outstanding -= 1
                self._feeder.unpark()
                self._wake_readers_if_spent()
                return (self._ready.popleft(),)
            if self._is_fed and not self._outstanding:
                raise StopAsyncIteration
            return self._readers.enter()

    def _wake_readers_if_spent(self) -> None:
        if self._is_fed and not self._outstanding:
            self._readers.unpark_all()

    def _add(self, result: T) -> None:
        with self._lock:
            self._ready.append(result)
            self._readers.unpark()

    @protected
    def _reserve(self) -> Waiter | None:
        """Count one more item. If that is the last for now, the feeder has to wait."""
        with self._lock:
            self._outstanding += 1
            return self._feeder.enter() if self._outstanding >= self._limit else None

    @protected
    def _note_fed(self) -> None:
        with self._lock:
            self._is_fed = True
            self._wake_readers_if_spent()


class _Lazily:
    """A plain iterable as an async iterator, which needs no closing."""

    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        for item in self._items:
            return item
        raise StopAsyncIteration


def iterate(items: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    return aiter(items) if isinstance(items, AsyncIterable) else _Lazily(items)


@contextlib.asynccontextmanager
@protected
async def as_completed(
    fn: Callable[[Any], Any],
    items: AsyncIterator[Any],
    limit: int,
    place: Callable[[Any], EventLoop],
) -> AsyncIterator[Results[Any]]:
    results: Results[Any] = Results(limit)
    calls = Nursery(wraps_lone_error=False, is_users=True)

    @protected
    async def feed() -> None:
        try:
            with feeding:
                async for item in items:
                    # Taking an item need not be a checkpoint, and the block may have been left.
                    if feeding.cancel_called:
                        return
                    full = results._reserve()
                    calls.start(place(item), fn, (item,), results._add)
                    if full is not None:  # Wait before taking the next item, not after.
                        await results._feeder.wait(full)
                results._note_fed()
        except Exception as error:
            calls.fail(error)
        finally:
            fed.set()

    async with calls:
        feeding, fed = anyio.CancelScope(), anyio.Event()
        calls.host_tasks.start_soon(feed)
        try:
            yield results
        finally:
            feeding.cancel()
        await fed.wait()
        calls.cancel()  # Whatever is still running has lost its reader.
