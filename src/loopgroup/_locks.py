"""Locks that hold up under Ctrl-C and fork()."""

import _thread
import os
import sys
from collections.abc import Callable
from types import FunctionType

from ._compat.threading import is_held_here, renew_after_fork


class Lock(_thread.RLock):  # type: ignore[misc]
    """Reentrant, because signal handlers and finalizers may run while their thread holds it.

    Python looks for signals after each call into C. So a KeyboardInterrupt can come between
    `acquire()` and its `try`, and on 3.14 between a built-in `__enter__` and its block
    (CPython's gh-148874). Either leaves the lock held for good. Python does not look after
    an attribute is read, or after a Python function returns. This matters on the two paths
    that are too hot for `_interrupts.protected`: the turn, and call_soon_threadsafe().
    """

    __slots__ = ()

    acquire_on_read = property(_thread.RLock.acquire)

    if sys.version_info[:2] == (3, 14):

        def __enter__(self) -> bool:  # type: ignore[override]
            return self.acquire_on_read  # type: ignore[no-any-return]

    def renew(self) -> None:
        """In a forked child, where the thread that may have held it is gone."""
        renew_after_fork(self)


class DeferringLock(Lock):  # type: ignore[misc]
    """For an interpreted module, in place of a C mutex, under which no Python code could run.

    A signal handler or a finalizer that finds it held leaves its call for the end of the block.
    """

    __slots__ = ("_deferred",)

    def __init__(self) -> None:
        self._deferred: list[Callable[[], object]] = []  # Holding the lock.

    def defers(self, fn: Callable[..., object], *args: object) -> bool:
        """False if the caller has interrupted nothing, and can make the call itself."""
        if is_held_here(self):
            self._deferred.append(lambda: fn(*args))
            return True
        return False

    def __exit__(self, *ending: object) -> None:
        self.release()
        while self._deferred and not is_held_here(self):
            with self:
                due, self._deferred = self._deferred, []
            for call in due:
                call()


def is_interpreted(function: object) -> bool:
    """For a module whose .pxd declares a lock as a C mutex, to tell whether it must make one."""
    return isinstance(function, FunctionType)


def gil_is_on() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def global_lock() -> Lock:
    """A module's lock, which a forked child gets afresh."""
    lock = Lock()
    os.register_at_fork(after_in_child=lock.renew)
    return lock
