"""One async context manager, entered on every loop."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

import anyio

from .._aio.workers import call_on_parent
from .._bridge.waiter import Waiter
from .._interrupts import protected
from .._locks import Lock
from .._loop.current import current_loop
from .._loop.event_loop import EventLoop
from .._loop.this_thread import this_thread
from .._turn.executor import turn_of
from .nursery import Nursery

T = TypeVar("T")

_ranks = itertools.count()  # Each next() is atomic.


class _Holding:
    rank = 0  # Any thread, holding the block's lock. Final once every loop has entered.


class PerLoop(Generic[T]):
    """What `group.open_per_loop()` gives."""

    def __init__(self) -> None:
        self._lock = Lock()
        # Any thread, holding _lock.
        self._values: dict[EventLoop, T] = {}

    def get(self) -> T:
        """This loop's value; in a worker thread, that of the loop whose task started it.

        Raises `RuntimeError` on any other thread.
        """
        loop = call_on_parent(current_loop) if this_thread.loop is None else current_loop()
        with self._lock:
            if loop in self._values:
                return self._values[loop]
        raise RuntimeError(
            f"{loop.name} has no such value: use it on the loops of the group that opened "
            "it, inside the open_per_loop() block and before the group shuts down"
        )


@contextlib.asynccontextmanager
@protected
async def open_per_loop(
    loops: Sequence[EventLoop],
    factory: Callable[[], AbstractAsyncContextManager[T]],
    exit_timeout: float,
) -> AsyncIterator[PerLoop[T]]:
    values: PerLoop[T] = PerLoop()
    all_entered = Waiter()
    releases: list[Waiter] = []  # Any thread, holding values._lock.
    holding = _Holding()

    async def hold() -> None:
        release, jobs = Waiter(), turn_of(current_loop()).jobs
        with anyio.CancelScope() as scope:
            async with factory() as value:
                with values._lock:
                    values._values[current_loop()] = value
                    holding.rank = next(_ranks)
                    releases.append(release)
                    if len(releases) == len(loops):
                        all_entered.wake()
                jobs.add_holder(holding, release)
                # However the block ends, what was entered is left in good order.
                with contextlib.suppress(anyio.get_cancelled_exc_class()):
                    await release.wait()
                jobs.remove_holder(holding)
                scope.shield = True
                scope.deadline = anyio.current_time() + exit_timeout
                with values._lock:
                    del values._values[current_loop()]
        if scope.cancelled_caught:
            raise TimeoutError(f"leaving {value!r} took longer than the group's shutdown_timeout")

    async with Nursery(wraps_lone_error=False) as holders:
        for loop in loops:
            holders.start(loop, hold, (), lambda _: None)
        await all_entered.wait()
        yield values
        for release in releases:
            release.wake()
