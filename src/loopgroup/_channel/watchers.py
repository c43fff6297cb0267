"""Whoever waits for something to happen to a channel: tasks, groups, and its close future."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from .._bridge.future import Future, LazyFuture
from .._bridge.parking_lot import ParkingLot
from .._locks import Lock, is_interpreted

_IS_INTERPRETED = is_interpreted(lambda: None)


class Watchers:
    """Any thread, holding _lock."""

    __slots__ = ("_future", "_listeners", "_lock", "_settle", "is_closed", "tasks")

    _lock: Lock

    def __init__(self) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self.tasks = ParkingLot()
        self.is_closed = False
        self._future: weakref.ref[Future[None]] | None = None  # Weak, as it refers to the channel.
        self._settle: Callable[[], object] | None = None  # Once that future has been used.
        self._listeners: set[Callable[[Any], object]] | None = None

    def future(self, refuse_deadlock: Callable[[str], None]) -> Future[None]:
        while True:
            with self._lock:
                known = self._future
            future = None if known is None else known()
            if future is not None:
                return future
            future = LazyFuture(self._settle_at_close, refuse_deadlock)
            weak: weakref.ref[Future[None]] = weakref.ref(future)
            with self._lock:
                if self._future is known:
                    self._future = weak
                    return future

    def _settle_at_close(self, settle: Callable[[], object]) -> bool:
        with self._lock:
            if not self.is_closed:
                self._settle = settle
            return not self.is_closed

    def add_listener(self, listener: Callable[[Any], object]) -> bool:
        """To be called with the channel as it closes. False if it already has."""
        fresh: set[Callable[[Any], object]] = set()
        with self._lock:
            if not self.is_closed:
                if self._listeners is None:
                    self._listeners = fresh
                self._listeners.add(listener)
            return not self.is_closed

    def remove_listener(self, listener: Callable[[Any], object]) -> None:
        with self._lock:
            if self._listeners is not None:
                self._listeners.discard(listener)
                self._listeners = self._listeners or None

    def close(self, channel: Hashable, loop_thread_id: int) -> None:
        with self._lock:
            self.is_closed = True
            listeners, self._listeners = self._listeners, None
            settle, self._settle = self._settle, None
        for listener in listeners or ():  # First, so that the others find it in no group.
            listener(channel)
        self.tasks.unpark_all(loop_thread_id)
        if settle is not None:
            settle()
