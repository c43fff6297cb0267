"""The calls on their way to a channel's loop. Its mailbox's lock guards it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from .. import _lists

# A function, its arguments, and the size of the message among them, or -1. With no function,
# it is a broadcast, which all its members share, and the arguments are the message.
Call: TypeAlias = tuple[Callable[..., object] | None, Any, int]
# Compiled, this name is a C function, which an import could not assign to.
drop_front: Callable[[list[Any], int], None]
globals()["drop_front"] = _lists.drop_front

STEP = -2  # In place of a size: an operation's step, which may not run inside another call.


class Calls:
    """First in, first out. Not a deque, which costs more to make than a call does to run."""

    __slots__ = ("_first", "_items")

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._first = 0  # The places before it are spent.

    def append(self, call: Call) -> None:
        self._items.append(call)

    def take(self, most: int, calls: list[Call]) -> None:
        """Move the oldest; and if that is a broadcast, those right behind it, up to `most`."""
        items, end = self._items, self._first
        while end < len(items) and len(calls) < most:
            if calls and (calls[0][0] is not None or items[end][0] is not None):
                break
            calls.append(items[end])
            items[end] = None
            end += 1
        if 2 * end >= len(items):
            drop_front(items, end)  # noqa: F821
            end = 0
        self._first = end

    def copy_to(self, calls: list[Call]) -> None:
        for index in range(self._first, len(self._items)):
            calls.append(self._items[index])

    def clear_into(self, calls: list[Call]) -> None:
        self.copy_to(calls)
        drop_front(self._items, len(self._items))  # noqa: F821
        self._first = 0

    def last(self) -> Call | None:
        return self._items[-1] if self._items else None
