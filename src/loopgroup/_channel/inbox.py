"""The messages that have passed a pipeline's last handler. Its mailbox's lock guards it."""

from __future__ import annotations

from typing import Any

from .._bridge.parking_lot import ParkingLot

# Reading pauses when this much is waiting, and resumes at half.
_LIMIT = 256 * 1024
_OVERHEAD = 64  # Of each message, which bounds a flood of tiny ones too.

NOTHING = object()


class Decoded:
    """What a handler made. Anything that is not wrapped in this is the peer's own bytes."""

    __slots__ = ("message", "size")

    def __init__(self, message: Any, size: int) -> None:
        self.message = message
        self.size = size


def _weight_of(entry: Any) -> int:
    return entry.size + 2 * _OVERHEAD if type(entry) is Decoded else len(entry) + _OVERHEAD


class Inbox:
    __slots__ = ("_entries", "_first", "_weight", "is_full", "receivers")

    def __init__(self) -> None:
        # Not a deque, which would be the largest part of an idle connection.
        self._entries: list[Any] = [None]  # Appending a first entry would make room for four.
        self._first = 1  # The places before it are spent.
        self._weight = 0
        self.is_full = False
        self.receivers = ParkingLot()

    def is_empty(self) -> bool:
        return self._first == len(self._entries)

    def put(self, entry: Any) -> None:
        if self._first == 1 and len(self._entries) == 1:
            self._entries[0], self._first = entry, 0
        else:
            self._entries.append(entry)
        self._weight += _weight_of(entry)
        if self._weight >= _LIMIT:
            self.is_full = True

    def take(self, max_bytes: int) -> Any:
        """The oldest message. Unless `max_bytes` is 0, it must be bytes, and is cut to that."""
        entry = self._entries[self._first]
        message = entry.message if type(entry) is Decoded else entry
        rest = None
        if max_bytes and (type(message) is not bytes or len(message) > max_bytes):
            view = _view_of(message)
            message = bytes(view[:max_bytes])
            if len(view) > max_bytes:
                rest = view[max_bytes:]
                if type(entry) is Decoded:
                    rest = Decoded(rest, len(rest))  # type: ignore[assignment]
        self._weight -= _weight_of(entry)
        self._entries[self._first] = rest
        if rest is not None:
            self._weight += _weight_of(rest)
        else:
            self._first += 1
            # A lone place is kept for the next message, which saves the list two allocations.
            if 2 * self._first >= len(self._entries) > 1:
                del self._entries[: self._first]
                self._first = 0
        if self.is_full and self._weight <= _LIMIT // 2:
            self.is_full = False
        return message

    def take_raw(self) -> bytes:
        """Remove the peer's own bytes, and leave what was decoded."""
        entries = self._entries[self._first :]
        self.clear()
        for entry in entries:
            if type(entry) is Decoded:
                self.put(entry)
        return b"".join([entry for entry in entries if type(entry) is not Decoded])

    def clear(self) -> None:
        self._entries = []
        self._first = self._weight = 0
        self.is_full = False


def _view_of(message: Any) -> memoryview:
    if not isinstance(message, bytes | bytearray | memoryview):
        raise TypeError(
            f"the pipeline produced {type(message).__name__}, which a byte stream cannot "
            "give: use channel.messages(), or serve with messages=True"
        )
    return memoryview(message).cast("B")
