"""Noticing that an asyncio loop has closed under tasks that wait in a line.

Those tasks will never run. Whatever they were handed, or would be, has to go to the next.
"""

from __future__ import annotations

import functools
import math
import threading
import weakref
from asyncio import get_running_loop
from collections.abc import Callable
from contextvars import Context
from typing import Any, TypeAlias

# For each waiter, what to call with it if its loop closes. Any thread, one operation at a time.
Waits: TypeAlias = dict[Any, Callable[[Any], object]]


def waits_on(loop: Any) -> Waits:
    """Call it on the loop's thread."""
    waits = _registries.by_loop.get(loop)
    if waits is None:
        waits = _registries.by_loop[loop] = {}
        if hasattr(loop, "when_closed"):  # One of ours.
            loop.when_closed.append(functools.partial(_give_up_all, waits))
        else:
            loop.call_later(math.inf, _CloseWatch(waits), context=Context())
    return waits


def _give_up_all(waits: Waits) -> None:
    while waits:
        waiter, give_up = waits.popitem()  # The last first, so that it is not handed anything.
        give_up(waiter)


class _CloseWatch:
    """Another loop tells nobody that it has closed, but it does drop its timers' callbacks."""

    def __init__(self, waits: Waits) -> None:
        self._waits = waits

    def __call__(self) -> None:
        """Only a virtual clock gets this far, and its loop is still open."""
        _registries.by_loop.pop(get_running_loop(), None)
        self._waits = {}

    def __del__(self) -> None:
        _give_up_all(self._waits)


class _Registries(threading.local):
    def __init__(self) -> None:
        self.by_loop: weakref.WeakKeyDictionary[Any, Waits] = weakref.WeakKeyDictionary()


_registries = _Registries()
