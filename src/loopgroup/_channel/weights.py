"""What a message counts for against a limit: about the memory that keeping it takes."""

from __future__ import annotations

import gc
import types
from sys import getsizeof
from typing import Any

_SCALARS = (str, bytes, bytearray, int, float, complex, types.NoneType)
_CONTAINERS = (list, tuple, dict, set, frozenset)
_SHARED = (type, types.ModuleType, types.FunctionType, types.MethodType)
_MOST_PARTS = 128


def snapshot(message: Any) -> Any:
    """Copy a buffer, alone or in a datagram, since its owner may change it before it is used."""
    if type(message) is bytes:
        return message
    if isinstance(message, bytearray | memoryview):
        return bytes(message)
    if type(message) is tuple and len(message) == 2:
        return snapshot(message[0]), message[1]
    return message


def size_of(message: Any, fallback: int) -> int:
    """An object that is too intricate to measure, or opaque, counts for at least `fallback`."""
    if isinstance(message, bytes | bytearray | str):
        return len(message)
    if isinstance(message, memoryview):
        return message.nbytes
    size = 0
    parts = [message]
    for part in parts:  # Which grows meanwhile.
        if isinstance(part, _SHARED):
            continue
        size += getsizeof(part, 0)
        if isinstance(part, _SCALARS):
            continue
        inside = gc.get_referents(part)
        is_opaque = not isinstance(part, _CONTAINERS) and not gc.is_tracked(part)
        if is_opaque or len(parts) + len(inside) > _MOST_PARTS:
            return max(size, fallback)
        parts += inside
    return size
