"""Locks and blocking waits that hold up under Ctrl-C."""

import _thread
import sys
import threading


class _InterruptSafeLock(_thread.RLock):  # type: ignore[misc]
    """CPython 3.14 can raise KeyboardInterrupt between a built-in `__enter__` and its block.

    The lock then stays held for good (CPython's gh-148874). Signals are looked for after
    a call into C, but neither after an attribute read nor after a Python function returns.
    """

    __slots__ = ()

    _acquired = property(_thread.RLock.acquire)

    def __enter__(self) -> bool:  # type: ignore[override]
        return self._acquired  # type: ignore[no-any-return]


# Reentrant, because signal handlers and finalizers may run while their thread holds one.
new_lock: type[_thread.RLock] = (
    _InterruptSafeLock if sys.version_info[:2] == (3, 14) else _thread.RLock
)


def longest_wait() -> float:
    """How long this thread may block at a time.

    A signal that lands just before the main thread sleeps on a lock does not wake it. A
    free-threaded lock yields the CPU before it sleeps, so under load that is common.
    """
    return 0.1 if threading.current_thread() is threading.main_thread() else threading.TIMEOUT_MAX
