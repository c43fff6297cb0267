"""The messages that have passed a pipeline's last handler. Its mailbox's lock guards it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _lists
from .._bridge.parking_lot import ParkingLot

# Compiled, this name is a C function, which an import could not assign to.
drop_front: Callable[[list[Any], int], None]
globals()["drop_front"] = _lists.drop_front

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
    __slots__ = ("_entries", "_first", "is_full", "receivers", "weight")

    def __init__(self) -> None:
        # Not a deque, which would be the largest part of an idle connection.
        self._entries: list[Any] = [None]  # Appending a first entry would make room for four.
        self._first = 1  # The places before it are spent.
        self.weight = 0
        self.is_full = False
        self.receivers = ParkingLot()

    def is_empty(self) -> bool:
        return self._first == len(self._entries)

    def put(self, entry: Any) -> None:
        if self._first == 1 and len(self._entries) == 1:
            self._entries[0], self._first = entry, 0
        else:
            self._entries.append(entry)
        self.weight += _weight_of(entry)
        if self.weight >= _LIMIT:
            self.is_full = True

    def peek(self) -> Any:
        return NOTHING if self.is_empty() else self._entries[self._first]

    def first_fits(self, max_bytes: int) -> bool:
        """Whether the oldest message can be given as it is. A `max_bytes` of 0 takes any."""
        message = _message_of(self._entries[self._first])
        return not max_bytes or (type(message) is bytes and len(message) <= max_bytes)

    def pop(self, rest: Any) -> None:
        """Drop the oldest entry, which the caller has, or put `rest` in its place."""
        self.weight -= _weight_of(self._entries[self._first])
        self._entries[self._first] = rest
        if rest is not None:
            self.weight += _weight_of(rest)
        else:
            self._first += 1
            # A lone place is kept for the next message, which saves the list two allocations.
            if 2 * self._first >= len(self._entries) > 1:
                drop_front(self._entries, self._first)  # noqa: F821
                self._first = 0
        if self.is_full and self.weight <= _LIMIT // 2:
            self.is_full = False

    def empty_into(self, entries: list[Any], keeps_decoded: bool) -> None:
        while not self.is_empty():
            entries.append(self.peek())
            self.pop(None)
        self.is_full = False
        for entry in entries:
            if keeps_decoded and type(entry) is Decoded:
                self.put(entry)


def _message_of(entry: Any) -> Any:
    return entry.message if type(entry) is Decoded else entry


def split(entry: Any, max_bytes: int) -> tuple[bytes, Any]:
    """Its first bytes, and an entry for the rest, or None."""
    view = _view_of(_message_of(entry))
    rest: Any = view[max_bytes:] or None
    if rest is not None and type(entry) is Decoded:
        rest = Decoded(rest, len(rest))
    return bytes(view[:max_bytes]), rest


def _view_of(message: Any) -> memoryview:
    if not isinstance(message, bytes | bytearray | memoryview):
        raise TypeError(
            f"the pipeline produced {type(message).__name__}, which a byte stream cannot "
            "give: use channel.messages(), or serve with messages=True"
        )
    return memoryview(message).cast("B")
