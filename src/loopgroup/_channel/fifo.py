"""A queue that is small and quick to make, and may be used under a C mutex."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import _lists
from .._locks import is_interpreted

# Compiled, this name is a C function, which an import could not assign to.
drop_front: Callable[[list[Any], int], None]
globals()["drop_front"] = _lists.drop_front

_IS_COMPILED = not is_interpreted(lambda: None)


class Fifo:
    """Its owner's lock guards it. Not a deque, which would be most of an idle connection."""

    __slots__ = ("_first", "_items", "count")

    def __init__(self) -> None:
        self._items: list[Any] = [None]  # Appending a first item would make room for four.
        self._first = 1  # The places before it are spent.
        self.count = 0

    def append(self, item: Any) -> None:
        # Interpreted, a finalizer could take the lone place between these two lines.
        if _IS_COMPILED and self._first == 1 and not self.count:
            self._items[0], self._first = item, 0
        else:
            self._items.append(item)
        self.count += 1

    def first(self) -> Any:
        return self._items[self._first] if self.count else None

    def last(self) -> Any:
        return self._items[-1] if self.count else None

    def replace_first(self, item: Any) -> None:
        self._items[self._first] = item

    def pop(self) -> Any:
        item, self._items[self._first] = self._items[self._first], None
        self._first += 1
        self.count -= 1
        # A lone place is kept for the next item, which saves the list two allocations.
        if 2 * self._first >= len(self._items) > 1:
            drop_front(self._items, self._first)  # noqa: F821
            self._first = 0
        return item
