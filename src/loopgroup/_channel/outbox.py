"""What has been asked of a channel and has to wait: for its loop, or behind a file."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .. import _clock
from .._bridge.parking_lot import ParkingLot
from .._locks import Lock, is_interpreted
from .._pipeline.context import Action, Chain
from .._pipeline.order import (
    CLOSE,
    FLUSH,
    FOLLOWS,
    IS_MESSAGE,
    KEEPS_JOBS_PLACE,
    STANDS_ALONE,
    STOPS_INPUT,
    WAITS_FOR_FILE,
)
from .._socket.connection import Connection
from .._socket.file_region import FileRegion
from .._socket.outbound import snapshot
from .._socket.reader import BY_CLOSE
from .fifo import Fifo
from .weights import size_of

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
monotonic: Callable[[], float]
globals()["monotonic"] = _clock.monotonic

_LEAST_WEIGHT = 256  # What a waiting message counts for at least.
_IDLE = -1  # In place of a kind.
_IS_INTERPRETED = is_interpreted(lambda: None)


class Request:
    """It never changes, so all the members of a broadcast can share one."""

    __slots__ = ("argument", "asked_at", "fn", "kind", "size", "weight")

    def __init__(self, fn: Action, argument: Any, kind: int) -> None:
        self.fn = fn
        self.kind = kind
        self.argument = snapshot(argument) if kind & IS_MESSAGE else argument
        self.size = size_of(argument, 0) if kind & IS_MESSAGE else 0
        self.weight = max(self.size, _LEAST_WEIGHT) if kind & IS_MESSAGE else 0
        self.asked_at = monotonic()


class Outbox:
    """Requests run in the order of asking. Whoever adds one has the loop call run_until().

    So a request also keeps its place among its thread's jobs, and a move cannot reorder any.
    """

    __slots__ = (
        *("_connection", "_floor", "_held", "_lock", "_own_until", "_queue", "_running", "file"),
        *("is_congested", "senders", "size", "weight"),
    )

    _lock: Lock

    def __init__(self, connection: Connection) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self._connection = connection
        self.senders = ParkingLot()
        # Any thread, holding _lock. Numbers and flags may be read without it, as a snapshot.
        self._queue = Fifo()
        self.size = self.weight = 0  # Of the messages in both queues.
        self._floor = 0  # What the connection will hold, once the running request has reached it.
        self.is_congested = False  # Waiting messages took the backlog past the high water mark.
        # The channel's loop only.
        self.file: FileRegion | None = None  # It is passing through the encoders.
        self._held: deque[Request] | None = None  # These have reached the loop, and wait for it.
        self._running = _IDLE
        self._own_until = 0.0  # When the loop itself last added to the queue.

    # ---- Any thread ----

    def add(self, request: Request) -> None:
        with self._lock:
            self._queue.append(request)
            self._count_in(request)

    def last(self) -> Request | None:
        with self._lock:
            last: Request | None = self._queue.last()
            return last

    def abandon(self) -> None:
        """The channel's loop has ended."""
        dropped: list[Request] = []  # Freed after the lock, since that may run a finalizer.
        with self._lock:
            self._connection.lost_output |= self.size > 0
            while self._queue.count:
                dropped.append(self._queue.pop())
            self.size = self.weight = 0

    def pending_bytes(self, is_owner: bool) -> int:
        with self._lock:
            floor = 0 if is_owner else self._floor
            return self.size + max(self._connection.writer.buffered(), floor)

    def backlog(self) -> int:
        """The memory that unsent messages take, here and in the connection."""
        with self._lock:
            return self._backlog()

    def held_weight(self) -> int:
        """What waits for the peer to take a file, and not only for the loop."""
        return 0 if self.file is None else self.weight

    def _backlog(self) -> int:
        return self.weight + max(self._connection.writer.buffered(), self._floor)

    def _count_in(self, request: Request) -> None:
        self.size += request.size
        self.weight += request.weight
        if request.weight and self._backlog() > self._connection.high_water:
            self.is_congested = True

    def _count_out(self, request: Request) -> None:
        self.size -= request.size
        self.weight -= request.weight
        self._floor = self._connection.writer.buffered() + request.size

    # ---- The channel's loop ----

    def is_empty(self) -> bool:
        # Without the lock: what was added before this call is seen all the same.
        return not self._queue.count and self.file is None

    def note_own(self, kind: int) -> None:
        self._own_until = monotonic()
        if kind & STOPS_INPUT:
            self._connection.set_paused(BY_CLOSE, True)
        self._connection.check_backlog()

    def catch_up(self, chain: Chain, kind: int) -> bool:
        """Run what a new request has to follow. False if some of that cannot run from here."""
        if not kind & FOLLOWS or not self._queue.count or self._running == CLOSE:
            return True
        now = monotonic()
        if self._running != _IDLE or chain.is_writing or chain.has_sender:
            # A write from within another is a part of that one.
            is_ahead = kind & (IS_MESSAGE | KEEPS_JOBS_PLACE) != 0
            return not self._has_any_by(self._own_until if is_ahead else now)
        is_ahead = kind & KEEPS_JOBS_PLACE != 0 and self._connection.turn.is_in_job
        until = self._own_until if is_ahead else now
        self.run_until(chain, until, True)
        return not self._has_any_by(until)

    def _has_any_by(self, until: float) -> bool:
        with self._lock:
            first = self._queue.first()
        return first is not None and first.asked_at <= until

    def run_until(self, chain: Chain, until: float, is_nested: bool) -> None:
        """Run the requests that were made by then. If the channel moves, the rest go with it."""
        while chain.is_owner():
            with self._lock:
                request = self._queue.first()
                if request is None or request.asked_at > until:
                    return
                must_wait = self.blocks(request.kind)
                if is_nested and request.kind & STANDS_ALONE and not must_wait:
                    return
                self._queue.pop()
                if not must_wait:
                    self._count_out(request)
            if must_wait:
                self._hold(request)
            else:
                self._run(chain, request)
            if request.weight:
                self._follow_backlog(chain)

    def _run(self, chain: Chain, request: Request) -> None:
        outer, self._running = self._running, request.kind
        try:
            if request.kind & STOPS_INPUT:
                self._connection.set_paused(BY_CLOSE, False)
            chain.perform(request.fn, request.argument, request.kind)
        finally:
            if chain.is_owner():
                self._running, self._floor = outer, 0

    def arrive(self, chain: Chain) -> None:
        """After a move. The reminders went to the old loop, and nothing may overtake them."""
        self._running, self._floor = _IDLE, 0
        self.run_until(chain, monotonic(), False)

    def _follow_backlog(self, chain: Chain) -> None:
        self._connection.check_backlog()
        if self.is_congested:
            chain.on_writability()  # First, or whoever saw it full might never hear of room.
            with self._lock:
                has_room = not self.weight or self._backlog() <= self._connection.low_water
                self.is_congested = not has_room
            if has_room:
                chain.on_writability()

    # ---- Behind a file. The channel's loop. ----

    def blocks(self, kind: int) -> bool:
        return self.file is not None and kind & WAITS_FOR_FILE != 0

    def hold(self, chain: Chain, request: Request) -> None:
        with self._lock:
            self._count_in(request)
        self._hold(request)
        self._follow_backlog(chain)

    def _hold(self, request: Request) -> None:
        if self._held is None:
            self._held = deque()
        if not (request.kind == FLUSH and self._held and self._held[-1].fn == request.fn):
            self._held.append(request)

    def withdraw(self, argument: object) -> None:
        if self._held is not None:
            self._held = deque([each for each in self._held if each.argument is not argument])

    def end_file(self, chain: Chain) -> None:
        self.file = None
        while self._held and self.file is None:
            request = self._held.popleft()
            with self._lock:
                self._count_out(request)
            self._run(chain, request)
        self._follow_backlog(chain)  # Only now, or what a handler writes would overtake the rest.
