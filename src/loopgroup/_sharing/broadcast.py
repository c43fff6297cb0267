"""Items that every subscriber gets, whichever loop it is on."""

from __future__ import annotations

import enum
from collections import deque
from typing import Generic, Literal, Self, TypeVar

from anyio import ClosedResourceError, EndOfStream, WouldBlock
from anyio.abc import ObjectReceiveStream

from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Waiter, checkpoint_in_memory, wake_all
from .._checks import require_count
from .._errors import SlowSubscriberError
from .._interrupts import protected
from .._locks import Lock

T = TypeVar("T")


class _State(enum.Enum):
    OPEN = "gets what is published"
    ENDED = "reads what it has, and then the end"
    CUT_OFF = "reads what it has, and then that it was too slow"
    CLOSED = "has left"


class Broadcast(Generic[T]):
    """Gives each subscriber each item once, in one order for all. Any thread may use it.

    Args:
        max_buffer_size: How many unread items each subscriber may have.
        slow: What becomes of a subscriber with no room for another. With "close" it gets
            `SlowSubscriberError` after those that it has. With "drop_oldest" it loses one.
    """

    def __init__(
        self, max_buffer_size: int = 1024, slow: Literal["close", "drop_oldest"] = "close"
    ) -> None:
        require_count(max_buffer_size, "max_buffer_size")
        if slow not in ("close", "drop_oldest"):
            raise ValueError(f"slow must be 'close' or 'drop_oldest', not {slow!r}")
        self._max_size = max_buffer_size
        self._drops_oldest = slow == "drop_oldest"
        self._lock = Lock()
        # Any thread, holding _lock.
        self._subscriptions: dict[Subscription[T], None] = {}
        self._waiters = ParkingLot()
        self._unpublished: deque[T] = deque()
        self._is_publishing = self._is_closed = False

    @protected
    def subscribe(self) -> Subscription[T]:
        """Receive what is published from now on. After `close()`, that is nothing."""
        subscription = Subscription(self)
        with self._lock:
            if self._is_closed:
                subscription._state = _State.ENDED
            else:
                self._subscriptions[subscription] = None
        return subscription

    @protected
    def publish(self, item: T) -> None:
        """It never waits. Raises `anyio.ClosedResourceError` after `close()`."""
        dropped: list[T] = []  # Freed after the lock: a finalizer may publish.
        with self._lock:
            if self._is_closed:
                raise ClosedResourceError("this Broadcast is closed: publish before close()")
            # A finalizer that publishes from in here only queues, so that all see one order.
            self._unpublished.append(item)
            while self._unpublished and not self._is_publishing:
                self._is_publishing = True
                try:
                    while self._unpublished:
                        self._hand_out(self._unpublished.popleft(), dropped)
                finally:
                    self._is_publishing = False
            waiters = self._waiters.pop_all()
        wake_all(waiters, 0)

    def _hand_out(self, item: T, dropped: list[T]) -> None:
        for subscription in list(self._subscriptions):
            items = subscription._items
            if len(items) < self._max_size:
                items.append(item)
            elif self._drops_oldest:
                dropped.append(items.popleft())
                items.append(item)
                subscription._dropped += 1
            else:
                subscription._state = _State.CUT_OFF
                self._subscriptions.pop(subscription, None)

    @protected
    def close(self) -> None:
        """End every subscription, once it has read what it has."""
        with self._lock:
            self._is_closed = True
            for subscription in self._subscriptions:
                subscription._state = _State.ENDED
            self._subscriptions.clear()
            self._waiters.unpark_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class Subscription(ObjectReceiveStream[T]):
    """What `Broadcast.subscribe()` gives. Use it in a `with` block, on any loop or host."""

    def __init__(self, source: Broadcast[T]) -> None:
        self._source = source
        # Any thread, holding the source's lock.
        self._items: deque[T] = deque()
        self._state = _State.OPEN
        self._waiters: set[Waiter] = set()
        self._dropped = 0

    @property
    def dropped(self) -> int:
        """How many items it has lost to `slow="drop_oldest"`."""
        return self._dropped

    def receive_nowait(self) -> T:
        """From any thread. Raises `anyio.WouldBlock` if there is no item."""
        taken = self._take(may_wait=False)
        assert isinstance(taken, tuple)
        return taken[0]

    @protected
    async def receive(self) -> T:
        """Wait for an item. If this is cancelled, the item is left for the next call."""
        await checkpoint_in_memory()
        while isinstance(taken := self._take(may_wait=True), Waiter):
            try:
                await taken.wait()
            finally:
                self._leave(taken)
        return taken[0]

    @protected
    def close(self) -> None:
        """Unsubscribe, and drop what is unread."""
        with self._source._lock:
            self._state = _State.CLOSED
            self._source._subscriptions.pop(self, None)
            unread, self._items = self._items, deque()
            waiters = list(self._waiters)
        unread.clear()
        wake_all(waiters, 0)

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @protected
    def _take(self, *, may_wait: bool) -> tuple[T] | Waiter:
        with self._source._lock:
            if self._items:
                return (self._items.popleft(),)
            if self._state is _State.OPEN and may_wait:
                waiter = self._source._waiters.enter()
                self._waiters.add(waiter)
                if self._items or self._state is not _State.OPEN:  # A finalizer has come between.
                    waiter.resume()
                return waiter
            if self._state is _State.CUT_OFF:
                raise SlowSubscriberError(
                    f"this subscriber fell more than {self._source._max_size} items behind: "
                    'read faster, raise max_buffer_size, or pass slow="drop_oldest"'
                )
            if self._state is _State.CLOSED:
                raise ClosedResourceError("this subscription is closed: read it inside its block")
            raise WouldBlock if self._state is _State.OPEN else EndOfStream

    @protected
    def _leave(self, waiter: Waiter) -> None:
        with self._source._lock:
            self._waiters.remove(waiter)
            self._source._waiters.leave(waiter)
