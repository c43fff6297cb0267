"""What reaches the end of a pipeline, kept for whichever thread reads the stream."""

from __future__ import annotations

from typing import Any

from .._bridge.waiter import Waiter
from .._locks import Lock

# Reading pauses when this much is waiting, and resumes at half.
INBOX_LIMIT = 256 * 1024
# What a message counts for at least, which bounds a flood of tiny or unsized ones too.
LEAST_WEIGHT = 64

NOTHING = object()


class Weighed:
    """A decoded object, with the size of the input that it was made from."""

    __slots__ = ("message", "weight")

    def __init__(self, message: Any, weight: int) -> None:
        self.message = message
        self.weight = weight


def weight_of(message: Any) -> int:
    if type(message) is not bytes:
        if isinstance(message, Weighed):
            return message.weight
        if type(message) is tuple and message:
            message = message[0]  # A datagram.
        if not isinstance(message, bytes | bytearray | memoryview | str):
            return LEAST_WEIGHT
    return max(len(message), LEAST_WEIGHT)


class Inbox:
    __slots__ = (
        "_lock",
        "_messages",
        "_taken",
        "_waiters",
        "_weight",
        "has_ended",
        "is_full",
        "was_full",
    )

    _lock: Lock

    def __init__(self) -> None:
        try:
            setattr(self, "_lock", Lock())  # noqa: B010
        except AttributeError:
            pass  # Compiled, it is a C mutex, which needs no making and is much quicker.
        # Any thread, holding _lock.
        # Not a deque, which would be the largest part of an idle connection.
        self._messages: list[Any] = []
        self._taken = 0  # How many places at the front are spent.
        self._waiters: list[Waiter] = []
        self._weight = 0
        self.is_full = False
        self.has_ended = False
        # Set by take() when it ends a spell of being full; its caller resumes reading.
        self.was_full = False

    def put(self, message: Any, loop_thread_id: int) -> bool:
        """On the loop. Return whether reading must pause."""
        waiter = None
        waiters = None
        with self._lock:
            self._messages.append(message)
            self._weight += weight_of(message)
            if self._weight >= INBOX_LIMIT:
                self.is_full = True
            if len(self._waiters) == 1:
                waiter = self._waiters.pop()
            elif self._waiters:
                waiters, self._waiters = self._waiters, []
        if waiter is not None:
            waiter.wake_from(loop_thread_id)
        elif waiters is not None:
            for waiter in waiters:
                waiter.wake_from(loop_thread_id)
        return self.is_full

    def end(self) -> None:
        with self._lock:
            self.has_ended = True
            waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter.wake()

    def waiter(self) -> Waiter | None:
        """A waiter for the calling task, or None if there is no need to wait."""
        with self._lock:
            if self._messages or self.has_ended:
                return None
            waiter = Waiter()
            self._waiters.append(waiter)
            return waiter

    def forget(self, waiter: Waiter) -> None:
        with self._lock:
            if waiter in self._waiters:
                self._waiters.remove(waiter)

    def take(self, max_bytes: int) -> Any:
        """The oldest message, or NOTHING. Unless `max_bytes` is 0, bytes are cut to it."""
        with self._lock:
            if not self._messages:
                return NOTHING
            message = self._messages[self._taken]
            self._messages[self._taken] = None
            self._taken += 1
            if 2 * self._taken >= len(self._messages):
                del self._messages[: self._taken]
                self._taken = 0
            self._weight -= weight_of(message)
            if type(message) is Weighed:
                message = message.message
            if max_bytes and (type(message) is not bytes or len(message) > max_bytes):
                message = self._cut(message, max_bytes)
            if self.is_full and self._weight <= INBOX_LIMIT // 2:
                self.is_full = False
                self.was_full = True
            return message

    def _cut(self, message: Any, max_bytes: int) -> bytes:
        if not isinstance(message, bytes | bytearray | memoryview):
            self._put_back(message)
            raise TypeError(
                f"the pipeline produced {type(message).__name__}, which a byte stream cannot "
                "give: use channel.messages(), or serve with messages=True"
            )
        view = memoryview(message)
        if len(view) > max_bytes:
            self._put_back(view[max_bytes:])
        return bytes(view[:max_bytes])

    def _put_back(self, message: Any) -> None:
        if self._taken:
            self._taken -= 1
            self._messages[self._taken] = message
        else:
            self._messages.insert(0, message)
        self._weight += weight_of(message)

    def is_spent(self) -> bool:
        with self._lock:
            return self.has_ended and not self._messages

    def claim_resume(self) -> bool:
        with self._lock:
            was_full, self.was_full = self.was_full, False
        return was_full
