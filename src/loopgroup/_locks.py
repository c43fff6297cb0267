"""Locks and blocking waits that hold up under Ctrl-C."""

import _thread
import sys
import threading


class Lock(_thread.RLock):  # type: ignore[misc]
    """Reentrant, because signal handlers and finalizers may run while their thread holds it.

    Python looks for signals after each call into C. So a KeyboardInterrupt can come between
    `acquire()` and its `try`, and on 3.14 between a built-in `__enter__` and its block
    (CPython's gh-148874). Either leaves the lock held for good. Python does not look after
    an attribute is read, or after a Python function returns.
    """

    __slots__ = ()

    acquire_on_read = property(_thread.RLock.acquire)

    if sys.version_info[:2] == (3, 14):

        def __enter__(self) -> bool:  # type: ignore[override]
            return self.acquire_on_read  # type: ignore[no-any-return]


def longest_wait() -> float:
    """How long this thread may block at a time.

    A signal that lands just before the main thread sleeps on a lock does not wake it. A
    free-threaded lock yields the CPU before it sleeps, so under load that is common.
    """
    return 0.1 if threading.current_thread() is threading.main_thread() else threading.TIMEOUT_MAX
