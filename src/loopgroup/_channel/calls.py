"""The calls on their way to a channel's loop. Its mailbox's lock guards it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

# A function, its arguments, and the size of the message among them, or -1. With no function,
# it is a broadcast, which all its members share, and the arguments are the message.
Call: TypeAlias = tuple[Callable[..., object] | None, Any, int]
STEP = -2  # In place of a size: an operation's step, which may not run inside another call.


class Calls:
    """First in, first out. Not a deque, which costs more to make than a call does to run."""

    __slots__ = ("_first", "_items")

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._first = 0  # The places before it are spent.

    def is_empty(self) -> bool:
        return not self._items

    def append(self, call: Call) -> None:
        self._items.append(call)

    def take(self, most: int) -> list[Call]:
        """The oldest; and if that is a broadcast, those right behind it, up to `most` in all."""
        items, first = self._items, self._first
        end, limit = first + 1, min(first + most, len(items))
        if items[first][0] is None:
            while end < limit and items[end][0] is None:
                end += 1
        calls = items[first:end]
        if 2 * end >= len(items):
            del items[:end]
            self._first = 0
        else:
            for index in range(first, end):
                items[index] = None
            self._first = end
        return calls

    def waiting(self) -> list[Call]:
        return self._items[self._first :]

    def last(self) -> Call:
        call: Call = self._items[-1]
        return call
