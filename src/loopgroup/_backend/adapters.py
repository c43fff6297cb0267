"""An `anyio.Lock()` that was made outside any loop, and its kin.

Each is an adapter, which makes the real thing at first use. Two threads that did so together
would each get their own, so here they take turns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._compat.anyio import ADAPTERS
from .._locks import global_lock

_lock = global_lock()


def _until_made(slot: str, method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(adapter: Any, *args: Any) -> Any:
        if getattr(adapter, slot) is not None:
            return method(adapter, *args)
        with _lock:
            return method(adapter, *args)

    return call


def install() -> None:
    for adapter, slot, names in ADAPTERS:
        for name in names:
            member = vars(adapter)[name]
            if not isinstance(member, property):
                member = _until_made(slot, member)
            elif member.fset is not None:
                member = member.setter(_until_made(slot, member.fset))
            elif member.fget is not None:
                member = member.getter(_until_made(slot, member.fget))
            setattr(adapter, name, member)
