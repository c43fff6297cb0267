"""The private names of `threading`."""

import _thread
import atexit
import threading
from collections.abc import Callable

from . import log_missing

_reinit = getattr(_thread.RLock, "_at_fork_reinit", None)
if _reinit is None:
    log_missing("threading", "RLock._at_fork_reinit", "a forked child may find a lock held")


def renew_after_fork(lock: _thread.RLock) -> None:
    if _reinit is not None:
        _reinit(lock)


def is_held_here(lock: _thread.RLock) -> bool:
    """Whether the calling thread holds this RLock. `threading.Condition` asks the same way."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def call_before_exit(fn: Callable[[], None]) -> None:
    """Before Python waits for its threads, which is before `atexit`."""
    register = getattr(threading, "_register_atexit", None)
    if register is None:
        log_missing("threading", "_register_atexit", "the executor's calls are awaited by atexit")
        register = atexit.register
    register(fn)
