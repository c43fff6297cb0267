"""Keeping Ctrl-C, and signal handlers that call us, out of our own bookkeeping.

Python runs a signal's handler on the main thread, between any two bytecodes. It may raise
there, or call us while a lock is held and an update is half made. So for the length of a
protected call, each handler is swapped for a stand-in that only notes the signal, and the
real one runs when the call ends or blocks. Masking signals would not do: the kernel would
give them to another thread, and Python would still run the handler on this one.

Handlers are back in place after every call, since trio and asyncio look at them to decide
whether to install their own, and since a program may set one at any time.
"""

from __future__ import annotations

import functools
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias, TypeVar, TypeVarTuple, cast

from ._compat.signal import getsignal
from ._compat.signal import signal as set_handler
from ._trio import enable_ki_protection

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
F = TypeVar("F", bound=Callable[..., Any])
Handler: TypeAlias = Callable[[int, FrameType | None], object]

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
get_ident: Callable[[], int]
globals()["get_ident"] = threading.get_ident

_SIGNALS = tuple(sorted(map(int, signal.valid_signals())))
_NO_SIGNAL = 0


class _MainThread:
    """Main thread only, except that any thread reads `ident`, which only fork() changes."""

    def __init__(self) -> None:
        self.ident = threading.main_thread().ident
        self.is_deferring = False
        self.stand_ins: dict[int, _StandIn] = {}
        self.deferred: dict[int, Handler] = {}


_main = _MainThread()


class _StandIn:
    handler: Handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C goes through, in case a user's callback is blocking inside the call.
        if _main.is_deferring and not (number == signal.SIGINT and number in _main.deferred):
            _main.deferred[number] = self.handler
        else:
            self.handler(number, frame)


def protected(fn: F) -> F:
    """Make `fn` run whole: a signal's handler runs after it, and any exception is raised there.

    An async function gets trio's protection instead, which saves a Ctrl-C for its next
    checkpoint. asyncio.Runner does the same for all code.
    """
    if inspect.iscoroutinefunction(fn) or inspect.isasyncgenfunction(fn):
        return enable_ki_protection(fn)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not on_main_thread() or _main.is_deferring:
            return fn(*args, **kwargs)
        try:
            _begin()
            return fn(*args, **kwargs)
        finally:
            _end()

    return cast(F, functools.update_wrapper(call, fn))


def interruptibly(fn: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call something that may block, at a point where a protected call can bear an exception."""
    if not on_main_thread() or not _main.is_deferring:
        return fn(*args)
    try:
        _end()
        return fn(*args)
    finally:
        _begin()


def call_back(fn: Callable[[*Ts], object], *args: *Ts) -> None:
    """Call out from the middle of a protected call, which a Ctrl-C raised there must not end."""
    try:
        fn(*args)
    except KeyboardInterrupt as interrupt:
        if not on_main_thread() or not _main.is_deferring:
            raise
        _raise_later(interrupt)


def longest_wait() -> float:
    """How long this thread may block at a time.

    A signal that lands just before the main thread sleeps on a lock does not wake it. A
    free-threaded lock yields the CPU before it sleeps, so under load that is common.
    """
    return 0.1 if on_main_thread() else threading.TIMEOUT_MAX


def on_main_thread() -> bool:
    return get_ident() == _main.ident


def _begin() -> None:
    try:
        _main.is_deferring = True
        _swap_handlers()
    except BaseException as error:  # From a handler that had yet to be swapped.
        _main.is_deferring = True
        _raise_later(error)
        _swap_handlers()


def _end() -> None:
    try:
        _restore_handlers()
        _main.is_deferring = False
    except BaseException as error:  # From a handler that was already back.
        _main.is_deferring = False
        _raise_later(error)
        _restore_handlers()
    if _main.deferred:
        _run_deferred()


def _swap_handlers() -> None:
    for number in _SIGNALS:
        handler = getsignal(number)
        if callable(handler) and not isinstance(handler, _StandIn):
            stand_in = _StandIn.__new__(_StandIn)
            stand_in.handler = handler
            _main.stand_ins[number] = stand_in
            set_handler(number, stand_in)


def _restore_handlers() -> None:
    for number, stand_in in _main.stand_ins.items():
        if getsignal(number) is stand_in:  # A callback may have set another meanwhile.
            set_handler(number, stand_in.handler)
    _main.stand_ins.clear()


def _raise_later(error: BaseException) -> None:
    def handler(number: int, frame: FrameType | None) -> None:
        raise error

    _main.deferred[_NO_SIGNAL] = handler


def _run_deferred() -> None:
    number = min(_main.deferred)
    try:
        _main.deferred.pop(number)(number, sys._getframe())
    finally:
        if _main.deferred:
            _run_deferred()


def _become_main_thread() -> None:
    _main.deferred.clear()  # Those were the parent's.
    if not on_main_thread():
        _main.ident = get_ident()
        _end()


os.register_at_fork(after_in_child=_become_main_thread)
