"""Connections that are kept for reuse, each on the loop that made it."""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from math import inf
from typing import Generic, TypeVar

import anyio

from .._bridge.cancellation import keeping
from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Waiter, checkpoint
from .._checks import require_count, require_function, require_seconds
from .._errors import logger
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop
from . import pooled
from .nursery import Nursery
from .per_loop import open_per_loop

C = TypeVar("C")


@dataclass(frozen=True)
class PoolOptions(Generic[C]):
    connect: Callable[[], Awaitable[C]]
    size: int
    idle_timeout: float | None
    max_lifetime: float | None
    check: Callable[[C], object] | None

    def __post_init__(self) -> None:
        require_function(self.connect, "connect")
        require_count(self.size, "size")
        for name in ("idle_timeout", "max_lifetime"):
            if getattr(self, name) is not None:
                require_seconds(getattr(self, name), name)
        if self.check is not None:
            require_function(self.check, "check")


class Pool(Generic[C]):
    """What `group.open_pool()` gives. Use it on the group's loops, or where it was opened."""

    def __init__(self, shares: dict[int, _Share[C]]) -> None:
        self._shares = shares  # By thread. It never changes.

    def acquire(self) -> AbstractAsyncContextManager[C]:
        """Lend a connection of the caller's own loop, for the length of the block.

        If `size` are already lent there, callers wait their turn. What `connect` raises is
        raised here. A block that ends in an exception or a cancellation may have left a
        request half made, so its connection is closed.
        """
        share = self._shares.get(threading.get_ident())
        if share is None:
            raise RuntimeError(
                f"this pool has no connections for {threading.current_thread().name}: use it on "
                "its group's loops, or on the thread that opened it"
            )
        return share.lend()


@dataclass(eq=False)
class _Entry(Generic[C]):
    connection: C
    retires: float
    expires: float = inf  # While it is idle.


class _Share(Generic[C]):
    """One thread's part of a pool. That thread only.

    A connection is made, checked or closed only by a task that has a slot, and a new one
    only if none is idle. So there are never more than `size`.
    """

    def __init__(self, options: PoolOptions[C]) -> None:
        self._options = options
        self._idle: list[_Entry[C]] = []  # The newest is lent first, so that spare ones expire.
        self._demand = 0  # Tasks that have a slot or wait for one.
        self._line = ParkingLot()
        self._next_expiry = anyio.CancelScope()
        self._is_closed = False

    @contextlib.asynccontextmanager
    @protected
    async def lend(self) -> AsyncIterator[C]:
        async with self._slot():
            entry = await self._reuse() or await self._connect()
            try:
                yield entry.connection
            except BaseException as error:
                with keeping(error):
                    await pooled.discard(entry.connection)
                raise
            await self._take_back(entry)

    @contextlib.asynccontextmanager
    @protected
    async def _slot(self) -> AsyncIterator[None]:
        self._demand += 1
        if self._demand > self._options.size and not self._is_closed:
            await self._line.wait(self._line.enter(), self._leave_line)
        try:
            await checkpoint()
            yield
        finally:
            self._demand -= 1
            self._line.unpark()

    def _leave_line(self, waiter: Waiter) -> None:
        self._demand -= 1
        self._line.leave(waiter)  # If its turn had come, this passes that on.

    async def _reuse(self) -> _Entry[C] | None:
        while self._idle:
            entry = self._idle.pop()
            try:
                if anyio.current_time() < entry.expires and await self._is_sound(entry.connection):
                    return entry
            except BaseException:
                await pooled.discard(entry.connection)
                raise
            await pooled.close(entry.connection)
        return None

    async def _is_sound(self, connection: C) -> bool:
        if await pooled.is_spent(connection):
            return False
        if self._options.check is None:
            return True
        try:
            result = self._options.check(connection)
            if inspect.isawaitable(result):
                result = await result
        except pooled.FAILURES:
            return False
        except Exception:
            logger.warning("a pool's check failed, so %r is dropped", connection, exc_info=True)
            return False
        return result is None or bool(result)

    async def _connect(self) -> _Entry[C]:
        if self._is_closed:
            raise anyio.ClosedResourceError("this pool is closed: use it inside its block")
        connecting = self._options.connect()
        if not inspect.isawaitable(connecting):
            raise TypeError(f"connect must be an async function, but it returned {connecting!r}")
        connection = await connecting
        pooled.require_closable(connection)
        return _Entry(connection, _after(self._options.max_lifetime))

    async def _take_back(self, entry: _Entry[C]) -> None:
        entry.expires = min(entry.retires, _after(self._options.idle_timeout))
        if self._is_closed or entry.expires <= anyio.current_time():
            return await pooled.close(entry.connection)
        self._idle.append(entry)
        if entry.expires < self._next_expiry.deadline:
            self._next_expiry.deadline = entry.expires

    @protected
    async def close_expired(self) -> None:
        """Until it is cancelled."""
        while True:
            soonest = min((entry.expires for entry in self._idle), default=inf)
            with anyio.CancelScope(deadline=soonest) as self._next_expiry:
                await anyio.sleep_forever()
            async with self._slot():
                entry = min(self._idle, key=lambda entry: entry.expires, default=None)
                if entry is not None and entry.expires <= anyio.current_time():
                    self._idle.remove(entry)
                    await pooled.close(entry.connection)

    async def close(self) -> None:
        """Those that are lent are closed when they come back."""
        self._is_closed = True
        self._line.unpark_all()
        idle, self._idle = self._idle, []
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as closing:
                for entry in idle:
                    closing.start_soon(pooled.close, entry.connection)


def _after(seconds: float | None) -> float:
    return inf if seconds is None else anyio.current_time() + seconds


@contextlib.asynccontextmanager
@protected
async def open_pool(
    loops: Sequence[EventLoop], options: PoolOptions[C], exit_timeout: float
) -> AsyncIterator[Pool[C]]:
    shares: dict[int, _Share[C]] = {}  # Any thread, holding the lock, until the pool has it.
    lock = Lock()

    @contextlib.asynccontextmanager
    @protected
    async def open_share() -> AsyncIterator[None]:
        share = _Share(options)
        with lock:
            shares[threading.get_ident()] = share
        try:
            async with Nursery(wraps_lone_error=False) as nursery:
                nursery.host_tasks.start_soon(share.close_expired)
                yield
                nursery.host_tasks.cancel_scope.cancel()
        except BaseException as error:
            with keeping(error):
                await share.close()
            raise
        await share.close()

    # If the opener is on one of the loops, that loop's share takes the place of its own.
    async with open_share(), open_per_loop(loops, open_share, exit_timeout):
        yield Pool(shares)
