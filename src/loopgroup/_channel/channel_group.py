"""A set of channels on any loops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from .._bridge.future import Future, Promise, refuse_deadlock
from .._checks import require_count, require_seconds
from .._errors import PeerError
from .._locks import Lock
from .channel import Channel


class SlowPeerError(PeerError):
    """A member of a `ChannelGroup` fell too far behind, and was closed."""


class ChannelGroup:
    """Channels to write to, or close, together. Any thread may use it; closed members leave.

    A broadcast never waits. A member is slow if the kernel is refusing its bytes and more
    than `max_backlog` are waiting. With `slow="close"` it is aborted, so that nobody sees a
    stream with gaps. With `slow="skip"` it misses messages until it catches up.
    """

    def __init__(
        self, *, slow: Literal["close", "skip"] = "close", max_backlog: int = 1024 * 1024
    ) -> None:
        if slow not in ("close", "skip"):
            raise ValueError(f"slow must be 'close' or 'skip', not {slow!r}")
        require_count(max_backlog, "max_backlog")
        self._closes_slow = slow == "close"
        self._max_backlog = max_backlog
        self._lock = Lock()
        # Any thread, holding _lock.
        self._members: dict[Channel, None] = {}
        self._is_closed = False

    def __len__(self) -> int:
        with self._lock:
            return len(self._members)

    def __contains__(self, channel: object) -> bool:
        with self._lock:
            return channel in self._members

    def __iter__(self) -> Iterator[Channel]:
        with self._lock:
            return iter(list(self._members))

    def add(self, channel: Channel) -> None:
        """Add a channel. Once the group has been closed, this closes it too."""
        if not isinstance(channel, Channel):
            raise TypeError(f"add() takes a Channel, such as stream.channel, not {channel!r}")
        with self._lock:
            if channel in self._members:
                return
            self._members[channel] = None
            is_late = self._is_closed
        channel.close_future.add_done_callback(lambda _: self.discard(channel))
        if is_late:
            channel.close()

    def discard(self, channel: Channel) -> None:
        with self._lock:
            self._members.pop(channel, None)

    def broadcast(self, message: Any, *, exclude: Channel | None = None) -> int:
        """Write and flush a message to each member. Return how many it was given to."""
        count = 0
        for channel in self:
            if channel is exclude or not channel.is_open:
                continue
            # Bytes that only wait for the member's loop are not its peer's fault.
            connection = channel._connection
            if connection.outbound.size <= self._max_backlog or not connection.is_stalled():
                channel.write_and_flush(message)
                count += 1
            elif self._closes_slow:
                self.discard(channel)
                error = SlowPeerError(f"more than {self._max_backlog} bytes were waiting for it")
                channel._on_loop(connection.fail, error)
        return count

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
