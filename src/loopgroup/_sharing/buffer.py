"""What the two ends of a memory object stream share."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from anyio import BrokenResourceError, ClosedResourceError, EndOfStream, WouldBlock
from anyio.streams.memory import MemoryObjectStreamStatistics

from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Waiter
from .._interrupts import on_main_thread, protected
from .._locks import Lock

# ruff: noqa: B018 (what every item passes through avoids `with`, a Python call on 3.14)

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
get_ident: Callable[[], int]
globals()["get_ident"] = threading.get_ident


class End:
    """One clone of either end. Any thread, holding its buffer's lock."""

    __slots__ = ("is_closed", "sends", "waiting")

    def __init__(self, sends: bool) -> None:
        self.sends = sends
        self.is_closed = False
        self.waiting = 0


class Request(Waiter):
    """A send or a receive that has to wait. If it is woken unserved, it tries again."""

    __slots__ = ("end", "is_served", "item")

    # Any thread, holding the buffer's lock.
    end: End
    item: Any
    is_served: bool


class Buffer:
    """Any thread may use it. `task_thread` is the id of a calling task's thread, or else 0.

    A waiting receiver is not handed an item, but has one reserved, which stays here until
    that receiver runs. So one that is cancelled in between loses nothing and reorders nothing.
    """

    __slots__ = (
        "_changes",
        "_items",
        "_lock",
        "_max_size",
        "_open_receivers",
        "_open_senders",
        "_receivers",
        "_reserved",
        "_room",
        "_senders",
    )

    def __init__(self, max_size: float) -> None:
        self._max_size = max_size
        self._room = min(max_size, sys.maxsize)  # The same, as a C number.
        self._lock = Lock()
        # Any thread, holding _lock.
        self._items: deque[Any] = deque()
        self._changes = 0  # Counts the calls that may end a wait.
        self._reserved = 0
        self._senders = ParkingLot()
        self._receivers = ParkingLot()
        self._open_senders = 0
        self._open_receivers = 0

    def open_end(self, sends: bool, original: End | None) -> End:
        with self._lock:
            if original is not None and original.is_closed:
                raise ClosedResourceError
            self._open_senders += sends
            self._open_receivers += not sends
        return End(sends)

    def close_end(self, end: End, task_thread: int) -> None:
        with self._lock:
            if end.is_closed:
                return
            self._changes += 1
            end.is_closed = True
            self._open_senders -= end.sends
            self._open_receivers -= not end.sends
            if end.waiting:
                line = self._line_of(end)
                requests = _pop_all(line)
                for request in requests:
                    if request.end is not end:
                        line.append(request)
                for request in requests:  # Only now that the line is whole: it runs Python code.
                    if request.end is end:
                        request.wake_from(task_thread)
            if not self._open_receivers:
                self._senders.unpark_all(task_thread)
            self._end_if_spent(task_thread)

    # A task's two calls. Only the main thread needs `protected`, which costs as much as they do.

    def send(self, end: End, item: Any) -> Request | None:
        if on_main_thread():
            return _put_whole(self, end, item)
        return self.put(end, item, get_ident())

    def receive(self, end: End) -> Any:
        if on_main_thread():
            return _get_whole(self, end)
        return self.get(end, get_ident())

    def put(self, end: End, item: Any, task_thread: int) -> Request | None:
        """Return a request to wait on if there is no room. Only a task can wait."""
        self._lock.acquire_on_read
        try:
            changes = self._changes = self._changes + 1
            if end.is_closed:
                raise ClosedResourceError
            if not self._open_receivers:
                raise BrokenResourceError
            receiver = _serve_first(self._receivers)
            if receiver is not None:
                self._reserved += 1
            elif len(self._items) - self._reserved >= self._room:
                return self._enter(end, item, task_thread, changes)
            self._items.append(item)
        finally:
            self._lock.release()
        if receiver is not None:
            receiver.wake_from(task_thread)
        return None

    def get(self, end: End, task_thread: int) -> Any:
        """Return an item, or a request to wait on."""
        sender = None
        self._lock.acquire_on_read
        try:
            changes = self._changes = self._changes + 1
            if end.is_closed:
                raise ClosedResourceError
            if len(self._items) - self._reserved <= self._room:
                sender = _serve_first(self._senders)
            if sender is not None:
                self._items.append(sender.item)
            elif len(self._items) == self._reserved:
                if not self._open_senders and not self._items:
                    raise EndOfStream
                return self._enter(end, None, task_thread, changes)
            item = self._items.popleft()
        finally:
            self._lock.release()
        if sender is not None:
            sender.wake_from(task_thread)
        return item

    def leave(self, request: Request) -> bool:
        """End a wait, and say whether it was served. If so, a receiver's item is now in it."""
        return request.end_wait() and self._leave(request)

    def give_up(self, request: Request) -> None:
        if request.end_wait():
            self._pass_on(request)

    def _on_loop_close(self, request: Request) -> None:
        self._pass_on(request)

    def _leave(self, request: Request) -> bool:
        self._lock.acquire_on_read
        try:
            request.end.waiting -= 1
            if not request.is_served:
                self._line_of(request.end).leave(request)
            elif not request.end.sends:
                self._reserved -= 1
                request.item = self._items.popleft()
                self._end_if_spent(0)
            return request.is_served
        finally:
            self._lock.release()

    def _pass_on(self, request: Request) -> None:
        """Like _leave(), but an item that was reserved passes to the next receiver."""
        with self._lock:
            if request.is_served and not request.end.sends:
                request.is_served = False
                successor = _serve_first(self._receivers)
                if successor is None:
                    self._reserved -= 1
                else:
                    successor.wake()
            self._leave(request)

    def statistics(self) -> MemoryObjectStreamStatistics:
        with self._lock:
            return MemoryObjectStreamStatistics(
                current_buffer_used=len(self._items) - self._reserved,
                max_buffer_size=self._max_size,
                open_send_streams=self._open_senders,
                open_receive_streams=self._open_receivers,
                tasks_waiting_send=len(self._senders),
                tasks_waiting_receive=len(self._receivers),
            )

    def _line_of(self, end: End) -> ParkingLot:
        return self._senders if end.sends else self._receivers

    def _enter(self, end: End, item: Any, task_thread: int, changes: int) -> Request:
        if not task_thread:
            raise WouldBlock
        request = Request.__new__(Request)
        request.prepare(None)
        request.end = end
        request.item = item
        request.is_served = False
        request.on_loop_close(self._on_loop_close)
        end.waiting += 1
        self._line_of(end).append(request)
        if changes != self._changes:  # Making it ran a finalizer, which used this stream.
            request.resume()
        return request

    def _end_if_spent(self, task_thread: int) -> None:
        if not self._open_senders and not self._items:
            self._receivers.unpark_all(task_thread)


# Not protected(Buffer.put): for a final class's cpdef method as a value, Cython emits bad C.
@protected
def _put_whole(buffer: Buffer, end: End, item: Any) -> Request | None:
    return buffer.put(end, item, get_ident())


@protected
def _get_whole(buffer: Buffer, end: End) -> Any:
    return buffer.get(end, get_ident())


def _pop_all(line: ParkingLot) -> list[Request]:
    return line.pop_all()  # type: ignore[return-value]


def _serve_first(line: ParkingLot) -> Request | None:
    while True:
        request: Request | None = line.pop()  # type: ignore[assignment]
        if request is None:
            return None
        if not request.is_known_cancelled():
            request.is_served = True
            return request
        request.wake()  # In case this is a signal handler, and its wait has yet to begin.
