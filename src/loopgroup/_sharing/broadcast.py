"""Items that every subscriber gets, whichever loop it is on."""

from __future__ import annotations

import enum
from collections import deque
from typing import Generic, Literal, Self, TypeVar

from anyio import ClosedResourceError, EndOfStream, WouldBlock
from anyio.abc import ObjectReceiveStream

from .._bridge.lag import Feeder, Lag, current_feeder
from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Host, Waiter, checkpoint_in_memory, wake_all
from .._checks import require_count
from .._clock import monotonic
from .._errors import SlowSubscriberError
from .._interrupts import protected
from .._locks import Lock
from .pace import SAMPLE_EVERY, Pace, Sample

T = TypeVar("T")


class _State(enum.Enum):
    OPEN = "gets what is published"
    ENDED = "reads what it has, and then the end"
    CUT_OFF = "reads what it has, and then that it was too slow"
    CLOSED = "has left"


class Broadcast(Generic[T]):
    """Gives each subscriber each item once, in one order for all. Any thread may use it.

    If a channel's input is what is being published, that channel is paused while a subscriber
    waits only for its own loop.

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
        self._behind: set[Subscription[T]] = set()  # Channels are held back for these.
        self._lag: Lag | None = None  # For as long as there are any.
        self._samples: dict[Host, Sample] = {}  # By host.
        self._sampled_at = 0.0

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
        feeder, is_fed_too_fast = current_feeder(), False
        with self._lock:
            if self._is_closed:
                raise ClosedResourceError("this Broadcast is closed: publish before close()")
            # A finalizer that publishes from in here only queues, so that all see one order.
            self._unpublished.append(item)
            while self._unpublished and not self._is_publishing:
                self._is_publishing = True
                try:
                    while self._unpublished:
                        oldest = self._unpublished.popleft()
                        is_fed_too_fast |= self._hand_out(oldest, feeder, dropped)
                finally:
                    self._is_publishing = False
            waiters, lag = self._waiters.pop_all(), self._lag
        wake_all(waiters, 0)
        if lag is not None:
            if is_fed_too_fast and feeder is not None:
                feeder.hold(lag)
            self._end_lag_if_over()

    def _hand_out(self, item: T, feeder: Feeder | None, dropped: list[T]) -> bool:
        """Return whether `feeder` has to be told to wait."""
        half, must_tell = self._max_size // 2, False
        for subscription in list(self._subscriptions):
            items, pace = subscription._items, subscription._pace
            items.append(item)
            if len(items) <= half:
                continue
            if feeder is not None and pace.host is not None and not pace.is_slow:
                lag = self._lag = self._lag or Lag(self._look)
                must_tell |= lag.add(feeder)
                if subscription._extra < lag.allowance or subscription not in self._behind:
                    pace.expect_gain(len(items), self._max_size)
                self._behind.add(subscription)
                subscription._extra = min(subscription._extra + 1, lag.allowance)
            if len(items) > self._max_size + subscription._extra:
                if subscription in self._behind:
                    pace.note_outrun()
                self._trim(subscription, dropped)
        return must_tell

    def _trim(self, subscription: Subscription[T], dropped: list[T]) -> None:
        """Bring it within max_buffer_size."""
        items = subscription._items
        while len(items) > self._max_size:
            if self._drops_oldest:
                dropped.append(items.popleft())
                subscription._dropped += 1
            else:
                dropped.append(items.pop())
                subscription._state = _State.CUT_OFF
                self._subscriptions.pop(subscription, None)
        self._stop_holding_for(subscription)

    def _stop_holding_for(self, subscription: Subscription[T]) -> None:
        """Call _end_lag_if_over() after releasing the lock."""
        subscription._extra = 0
        self._behind.discard(subscription)

    def _end_lag_if_over(self) -> None:
        with self._lock:
            lag = self._lag
            if lag is None or self._behind:
                return
            self._lag = None
        lag.end()

    def _look(self) -> None:
        """Begin a sample of each host that has none under way."""
        with self._lock:
            if monotonic() < self._sampled_at + SAMPLE_EVERY:
                return
            self._sampled_at = monotonic()
            lost = [sample for sample in self._samples.values() if sample.has_lost_host()]
            paces: dict[Host, list[Pace]] = {}
            for pace in [subscription._pace for subscription in self._behind]:
                if pace.host is not None and pace.host not in self._samples:
                    paces.setdefault(pace.host, []).append(pace)
            fresh = {host: Sample(host, paces[host], self._end_sample) for host in paces}
            self._samples.update(fresh)
        for sample in lost:
            self._end_sample(sample)
        for sample in fresh.values():
            sample.step()

    @protected
    def _end_sample(self, sample: Sample) -> None:
        dropped: list[T] = []
        with self._lock:
            if self._samples.get(sample.host) is not sample:
                return
            del self._samples[sample.host]
            sample.judge()
            for subscription in [each for each in self._behind if each._pace.is_slow]:
                self._trim(subscription, dropped)
        self._end_lag_if_over()

    @protected
    def close(self) -> None:
        """End every subscription, once it has read what it has."""
        with self._lock:
            self._is_closed = True
            for subscription in self._subscriptions:
                subscription._state = _State.ENDED
                self._stop_holding_for(subscription)
            self._subscriptions.clear()
            self._waiters.unpark_all()
        self._end_lag_if_over()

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
        self._pace = Pace()
        self._extra = 0  # Items that held channels have added, which count towards no limit.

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
        self._pace.note_reader()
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
            self._source._stop_holding_for(self)
            unread, self._items = self._items, deque()
            waiters = list(self._waiters)
        self._source._end_lag_if_over()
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
        taken = self._take_or_enter(may_wait)
        if self._source._lag is not None:  # A snapshot: whoever sets it later looks for itself.
            self._source._end_lag_if_over()
        return taken

    def _take_or_enter(self, may_wait: bool) -> tuple[T] | Waiter:
        with self._source._lock:
            if self._items:
                return (self._pop(),)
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

    def _pop(self) -> T:
        item, source, pace = self._items.popleft(), self._source, self._pace
        pace.taken += 1
        if (pace.is_slow or self in source._behind) and len(self._items) <= source._max_size // 4:
            pace.note_caught_up()
            source._stop_holding_for(self)
        elif source._behind and self in source._behind:
            pace.check_gain(len(self._items), source._max_size)
            if pace.is_slow:
                source._stop_holding_for(self)
        return item

    @protected
    def _leave(self, waiter: Waiter) -> None:
        with self._source._lock:
            self._waiters.remove(waiter)
            self._source._waiters.leave(waiter)
