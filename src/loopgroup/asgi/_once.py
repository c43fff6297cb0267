"""One entry into a context manager, shared by the lifespans of every loop."""

from __future__ import annotations

import enum
import math
import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar

import anyio

from .._bridge.cancellation import cancellations
from .._bridge.parking_lot import ParkingLot
from .._checks import require_plain_function
from .._locks import global_lock
from .._loop.this_thread import this_thread
from ._copies import same_in_every_copy

T = TypeVar("T")

# Seconds that the first holder waits for the others, where they may be waiting for it instead:
# one thread can close two test clients in any order.
_PATIENCE = 1.0

_lock = global_lock()
_by_factory: weakref.WeakValueDictionary[Hashable, _Once[Any]]  # Any thread, holding _lock.
_by_factory = weakref.WeakValueDictionary()


def once(factory: Callable[[], AbstractAsyncContextManager[T]]) -> AbstractAsyncContextManager[T]:
    """An async context manager for what the lifespans of one process should do only once.

    The first to enter it enters `factory()`, all get the same value, and it is left after the
    last has left, by the task that entered it. If entering fails, the next to come tries again.
    Calls with the same `factory` share it, as do the copies of a call under `--app-per-loop`.
    It works under any ASGI server or test client, on asyncio or trio.
    """
    require_plain_function(factory, "factory")
    identity = factory if isinstance(factory, Hashable) else id(factory)
    key = same_in_every_copy(identity, sys._getframe(1))
    with _lock:
        return _by_factory.setdefault(key, _Once(factory))


class _State(enum.Enum):
    CLOSED = "the next to come enters the factory's context"
    CHANGING = "one task is entering or leaving it, and any newcomer waits"
    OPEN = "newcomers share its value"


class _Once(Generic[T]):
    _context: AbstractAsyncContextManager[T]
    _value: T

    def __init__(self, factory: Callable[[], AbstractAsyncContextManager[T]]) -> None:
        self._factory = factory
        self._changed = ParkingLot()
        # Any thread, holding _lock. While it is CHANGING, the context and the value belong to
        # the task that changes it.
        self._state = _State.CLOSED
        self._holders = 0
        self._owner: int | None = None  # The task that entered the context, and is to leave it.
        self._owners_holds = 0

    async def __aenter__(self) -> T:
        task = anyio.get_current_task().id
        while True:
            with _lock:
                if self._state is _State.OPEN:
                    self._holders += 1
                    self._owners_holds += task == self._owner
                    return self._value
                if self._state is _State.CLOSED:
                    self._state = _State.CHANGING
                    break
                waiter = self._changed.enter()
            await self._changed.wait(waiter)
        try:
            self._context = self._make_context()
            value = self._value = await self._context.__aenter__()
        except BaseException:
            self._become(_State.CLOSED)
            raise
        with _lock:
            self._holders += 1
            self._owner, self._owners_holds = task, 1
        self._become(_State.OPEN)
        return value

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        task = anyio.get_current_task().id
        with _lock:
            self._holders -= 1
            self._owners_holds -= task == self._owner
            is_owner = task == self._owner and not self._owners_holds
        self._changed.unpark_all()
        if not is_owner:
            return await self._leave(error) if self._claim_exit() else None
        is_cancelled = isinstance(error, cancellations())
        try:
            await self._outlast_others(is_cancelled)
        except cancellations() as cancellation:
            if self._claim_exit(as_owner=True, at_once=True) and await self._leave(cancellation):
                return None
            raise
        # A cancellation may come from a task group in the context, whose failure must be heard.
        is_due = self._claim_exit(as_owner=True, at_once=is_cancelled)
        return await self._leave(error) if is_due else None

    def _make_context(self) -> AbstractAsyncContextManager[T]:
        context: object = self._factory()
        if not isinstance(context, AbstractAsyncContextManager):
            raise TypeError(
                f"once() needs an async context manager from its factory, not {context!r}: "
                "write the factory with @contextlib.asynccontextmanager"
            )
        return context

    async def _outlast_others(self, is_cancelled: bool) -> None:
        """A context's sockets belong to the loop, and its task groups to the task, that entered."""
        ends_with_others = this_thread.loop is not None and not is_cancelled
        with anyio.move_on_after(math.inf if ends_with_others else _PATIENCE, shield=is_cancelled):
            while True:
                with _lock:
                    if not self._holders:
                        return
                    waiter = self._changed.enter()
                await self._changed.wait(waiter)

    def _claim_exit(self, *, as_owner: bool = False, at_once: bool = False) -> bool:
        """Whether the caller is to leave the context. An owner that is not passes that on."""
        with _lock:
            if as_owner:
                self._owner = None
            # An owner that still counts a hold when there is none has left from another task.
            is_awaited = self._owner is not None and not self._owners_holds
            if self._state is not _State.OPEN or is_awaited or (self._holders and not at_once):
                return False
            self._state = _State.CHANGING
            return True

    async def _leave(self, error: BaseException | None) -> bool | None:
        context = self._context
        del self._context, self._value
        try:
            if error is None:
                return await context.__aexit__(None, None, None)
            return await context.__aexit__(type(error), error, error.__traceback__)
        finally:
            self._become(_State.CLOSED)

    def _become(self, state: _State) -> None:
        with _lock:
            self._state = state
        self._changed.unpark_all()
