"""A set of channels on any loops."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any, Literal

from .._bridge.future import Future, Promise, refuse_deadlock
from .._bridge.lag import Feeder, Lag, current_feeder
from .._checks import require_count, require_seconds
from .._errors import PeerError
from .._interrupts import protected
from .._locks import Lock
from .._pipeline.order import CALL
from .._turn.turn import Turn
from .broadcast import broadcast
from .channel import Channel, core_of
from .core import Core

_LAG_MARK = 128 * 1024
_ITEM_WEIGHT = 256  # What a short message counts for while it waits for a loop.


class SlowPeerError(PeerError):
    """A member of a `ChannelGroup` fell too far behind, and was closed."""


class ChannelGroup:
    """Channels to write to, or close, together. Any thread may use it; closed members leave.

    A broadcast never waits. A member is slow if the kernel is refusing its bytes and more
    than `max_backlog` are waiting, or if its loop is 8 MiB further behind than that. With
    `slow="close"` it is aborted, so that nobody sees a stream with gaps. With `slow="skip"`
    it misses messages until it catches up. If a channel's input is what is being broadcast,
    that channel is paused while a member's loop lags.
    """

    def __init__(
        self, *, slow: Literal["close", "skip"] = "close", max_backlog: int = 1024 * 1024
    ) -> None:
        if slow not in ("close", "skip"):
            raise ValueError(f"slow must be 'close' or 'skip', not {slow!r}")
        require_count(max_backlog, "max_backlog")
        self._closes_slow = slow == "close"
        self._max_backlog = max_backlog
        # Well short of max_backlog, which a loop that catches up would otherwise pass at once.
        self._lag_mark = min(_LAG_MARK, max_backlog // 2)
        self._lock = Lock()
        # Any thread, holding _lock.
        self._members: dict[Core, Channel] = {}
        self._cores: tuple[Core, ...] | None = None  # Of the members, until those change.
        self._is_closed = False
        self._lags: dict[Turn, Lag] = {}
        self._allowance = 0  # That of the lags, kept until no loop is behind.

    def __len__(self) -> int:
        with self._lock:
            return len(self._members)

    def __contains__(self, channel: object) -> bool:
        with self._lock:
            return isinstance(channel, Channel) and core_of(channel) in self._members

    def __iter__(self) -> Iterator[Channel]:
        with self._lock:
            return iter(list(self._members.values()))

    @protected
    def add(self, channel: Channel) -> None:
        """Add a channel. Once the group has been closed, this closes it too."""
        if not isinstance(channel, Channel):
            raise TypeError(f"add() takes a Channel, such as stream.channel, not {channel!r}")
        with self._lock:
            if core_of(channel).watchers().add_listener(self._remove):
                self._members[core_of(channel)], self._cores = channel, None
            is_late = self._is_closed
        if is_late:
            channel.close()

    @protected
    def discard(self, channel: Channel) -> None:
        if isinstance(channel, Channel):
            self._remove(core_of(channel))

    def _remove(self, core: Core) -> None:
        with self._lock:
            if self._members.pop(core, None) is not None:
                self._cores = None
                core.watchers().remove_listener(self._remove)

    @protected
    def broadcast(self, message: Any, *, exclude: Channel | None = None) -> int:
        """Write and flush a message to each member. Return how many it was given to."""
        with self._lock:
            if self._cores is None:
                self._cores = tuple(self._members)
            cores, extra = self._cores, self._allowance * _ITEM_WEIGHT
        excluded = core_of(exclude) if isinstance(exclude, Channel) else None
        feeder = current_feeder()
        mark = sys.maxsize if feeder is None and not extra else self._lag_mark
        count, slow, lagging = broadcast(cores, message, excluded, self._max_backlog, mark, extra)
        if lagging or extra:
            self._hold(feeder, lagging)
        for core in slow if self._closes_slow else ():
            self._remove(core)
            error = SlowPeerError(f"more than {self._max_backlog} bytes were waiting for it")
            core.ask(core.drop, error, CALL)
        return count

    def _hold(self, feeder: Feeder | None, lagging: set[Turn]) -> None:
        with self._lock:
            if not lagging:
                self._allowance = 0
        if feeder is None:
            return
        for turn in lagging:
            with self._lock:
                is_new = turn not in self._lags
                lag = self._lags[turn] = Lag() if is_new else self._lags[turn]
                must_tell = lag.add(feeder)
                self._allowance = max(self._allowance, lag.allowance)
            if must_tell:
                feeder.hold(lag)
            # Behind the broadcasts. A loop that ends still runs what it has accepted.
            if is_new and not turn.jobs.post(self._end_lag, turn):
                self._end_lag(turn)

    def _end_lag(self, turn: Turn) -> None:
        with self._lock:
            lag = self._lags.pop(turn)
        lag.end()

    @protected
    def close(self, timeout: float | None = None) -> Future[None]:
        """Close every member, and any added later. The future is done when these have closed."""
        if timeout is not None:
            require_seconds(timeout, "timeout")
        with self._lock:
            self._is_closed = True
        closing = [channel.close(timeout) for channel in self]
        remaining = len(closing) + 1  # Any thread, holding _lock.

        def refuse_any_deadlock(call: str) -> None:
            for future in closing:
                refuse_deadlock(future, call)

        def count_down(_closed: object) -> None:
            nonlocal remaining
            with self._lock:
                remaining -= 1
                if remaining:
                    return
            all_closed.succeed()

        all_closed = Promise(refuse_any_deadlock)
        for future in closing:
            future.add_done_callback(count_down)
        count_down(None)
        return all_closed.future
