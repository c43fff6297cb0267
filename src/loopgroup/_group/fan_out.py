"""A bounded fan-out whose results come back as they finish."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Any, Generic, Self, TypeVar

import anyio

from .._bridge.waiter import Waiter, checkpoint
from .._locks import Lock
from .._loop.event_loop import EventLoop
from .task_group import TaskGroup

T = TypeVar("T")


class Results(Generic[T]):
    """The async iterator that `group.as_completed()` gives."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = Lock()
        # Any thread, holding _lock.
        self._ready: deque[T] = deque()
        self._outstanding = 0  # Started, and not yet read.
        self._is_fed = False
        self._readers: list[Waiter] = []
        self._feeder: Waiter | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await checkpoint()
        while True:
            with self._lock:
                if self._ready:
                    self._outstanding -= 1
                    if self._feeder is not None:
                        self._feeder.wake()
                        self._feeder = None
                    if self._is_fed and not self._outstanding:
                        self._wake_readers()
                    return self._ready.popleft()
                if self._is_fed and not self._outstanding:
                    raise StopAsyncIteration
                waiter = Waiter()
                self._readers.append(waiter)
            await waiter.wait()

    def _wake_readers(self) -> None:
        for reader in self._readers:
            reader.wake()
        self._readers.clear()

    def _add(self, result: T) -> None:
        with self._lock:
            self._ready.append(result)
            self._wake_readers()

    async def _feed(self, items: AsyncIterator[Any], start: Callable[[Any], None]) -> None:
        async for item in items:
            waiter = None
            with self._lock:
                self._outstanding += 1
                if self._outstanding >= self._limit:
                    waiter = self._feeder = Waiter()
            start(item)
            if waiter is not None:
                await waiter.wait()  # Before taking the next item, not after.
        with self._lock:
            self._is_fed = True
            self._wake_readers()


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
async def as_completed(
    fn: Callable[[Any], Any],
    items: AsyncIterator[Any],
    limit: int,
    place: Callable[[Any], EventLoop],
) -> AsyncIterator[Results[Any]]:
    results: Results[Any] = Results(limit)
    tasks = TaskGroup(lambda: place(None), wraps_lone_error=False)

    def start(item: Any) -> None:
        tasks._start_needed(fn, (item,), place(item), results._add)

    async def feed() -> None:
        try:
            with feeding:
                await results._feed(items, start)
        except Exception as error:
            tasks._fail(error)
        finally:
            fed.set()

    async with tasks:
        feeding, fed = anyio.CancelScope(), anyio.Event()
        tasks._host_tasks.start_soon(feed)
        try:
            yield results
        finally:
            feeding.cancel()
        await fed.wait()
        tasks._cancel()  # Whatever is still running has lost its reader.
