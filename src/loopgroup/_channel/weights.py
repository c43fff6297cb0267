"""What a message counts for against a limit: about the memory that keeping it takes."""

from __future__ import annotations

import types
from collections import deque
from sys import getsizeof
from typing import Any

_SCALARS = (str, bytes, bytearray, int, float, complex, types.NoneType)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MOST_PARTS = 128


def size_of(message: Any, fallback: int) -> int:
    """An object that is too intricate to measure, or opaque, counts for at least `fallback`."""
    if isinstance(message, bytes | bytearray | str):
        return len(message)
    size = 0
    parts = [message]
    for part in parts:  # Which grows meanwhile.
        if isinstance(part, memoryview):
            size += part.nbytes
        elif isinstance(part, _SCALARS):
            size += getsizeof(part, 0)
        elif not isinstance(part, _SHARED):
            size += getsizeof(part, 0)
            if not _add_contents(part, parts):
                return max(size, fallback)
    return size


def _add_contents(whole: Any, parts: list[Any]) -> bool:
    """Not by gc.get_referents(), which without the GIL stops every thread."""
    if not isinstance(whole, dict) and not isinstance(whole, _COLLECTIONS):
        state = object.__getstate__(whole)  # Its attributes; or those, and its slots.
        if state is None:
            return False
        attributes = state if type(state) is tuple else (state,)
        whole = [value for each in attributes if each for value in each.values()]
    if len(parts) + len(whole) > _MOST_PARTS:
        return False
    parts.extend(whole)
    if isinstance(whole, dict):
        parts.extend(whole.values())
    return True
