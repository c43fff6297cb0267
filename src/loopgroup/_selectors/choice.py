"""Turn the `selector` option into a function that opens one."""

import os
import selectors
from collections.abc import Callable
from typing import TypeAlias

from .contract import READ_LIMIT, TURN_READ_LIMIT, Selector
from .portable import PortableSelector

try:
    from ._epoll import Epoll
except ImportError:
    HAS_NATIVE = False
else:
    HAS_NATIVE = True

SelectorOption: TypeAlias = str | Callable[[], selectors.BaseSelector]

_STANDARD = {"portable": "DefaultSelector", "poll": "PollSelector", "select": "SelectSelector"}


def selector_opener(option: SelectorOption) -> Callable[[], Selector]:
    if callable(option):
        factory = option
        return lambda: _wrap_custom(factory())
    if option == "auto":
        option = "epoll" if HAS_NATIVE else "portable"
    if option == "epoll":
        if not HAS_NATIVE:
            raise ValueError(
                "the native epoll selector is not built: it needs Linux, and a C compiler "
                "when loopgroup is installed; use selector='auto' or 'portable'"
            )
        setting = _ring_setting()
        return lambda: _open_native(setting)
    if option not in _STANDARD or not hasattr(selectors, _STANDARD[option]):
        raise ValueError(
            f"no selector {option!r} on this system: use 'auto', 'epoll', 'portable', 'poll', "
            "'select', or a function that returns a selectors.BaseSelector"
        )
    name = option
    return lambda: PortableSelector(name, getattr(selectors, _STANDARD[name])())


def _ring_setting() -> str:
    setting = os.environ.get("LOOPGROUP_URING", "").strip()
    if setting not in ("", "0", "1"):
        raise ValueError(f"LOOPGROUP_URING must be 0 (off) or 1, not {setting!r}")
    return setting


def _open_native(ring_setting: str) -> Selector:
    tries_newer_calls = ring_setting != "0" and not _may_be_filtered()
    tries_ring = tries_newer_calls or ring_setting == "1"
    return Epoll(READ_LIMIT, TURN_READ_LIMIT, tries_ring, tries_newer_calls)


def _may_be_filtered() -> bool:
    """Whether a seccomp filter may bind this thread, and so the threads that it starts.

    A filter may kill for a call that it does not know, and cannot be asked whether it would.
    Trying the call in a child is no safer: it may kill for the fork.
    """
    try:
        with open("/proc/thread-self/status", "rb") as status:
            return b"\nSeccomp:\t2" in status.read()
    except OSError:
        return True


def _wrap_custom(selector: object) -> Selector:
    if not isinstance(selector, selectors.BaseSelector):
        raise TypeError(
            f"the selector function returned {type(selector).__name__}: "
            "return a new selectors.BaseSelector each time it is called"
        )
    return PortableSelector(type(selector).__name__, selector)
