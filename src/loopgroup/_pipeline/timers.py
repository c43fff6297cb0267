"""A handler's timers, which follow their channel from loop to loop."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from .._socket.connection import Connection
from .._turn.callbacks import TimerHandle
from .order import CALL


class Owner(Protocol):
    """The channel."""

    connection: Connection

    def ask(self, fn: Callable[[Any], object], argument: Any, kind: int) -> bool: ...


class HandlerTimer:
    """What `ctx.call_later` gives."""

    __slots__ = ("_call", "_delay", "_handle", "_is_cancelled", "_owner", "_siblings")

    def __init__(self, owner: Owner, delay: float, call: Callable[[None], None]) -> None:
        self._owner = owner
        self._is_cancelled = False  # Any thread may set it, and none clears it.
        # The channel's loop only.
        self._siblings: set[HandlerTimer] = set()  # The same handler's timers that have yet to run.
        self._call: Callable[[None], None] | None = call
        self._delay = delay
        self._handle: TimerHandle | None = None

    def cancel(self) -> None:
        """From any thread. It does nothing once the call has begun."""
        self._is_cancelled = True
        self._owner.ask(HandlerTimer._end, self, CALL)

    def cancelled(self) -> bool:
        return self._is_cancelled

    def _end(self) -> None:
        suspend(self)
        self._call = None  # A handler may keep its timer, which must not keep the handler.
        self._siblings.discard(self)

    def _run(self) -> None:
        call = self._call
        self._end()
        if call is not None and not self._is_cancelled:
            self._owner.ask(call, None, CALL)


def start(timer: HandlerTimer, siblings: set[HandlerTimer]) -> None:
    if timer._call is not None:
        timer._siblings = siblings
        siblings.add(timer)
        resume(timer)


def resume(timer: HandlerTimer) -> None:
    if timer._handle is None and timer._call is not None:
        callbacks = timer._owner.connection.turn.callbacks
        timer._handle = callbacks.call_later(timer._delay, timer._run, context=Context())


def suspend(timer: HandlerTimer) -> None:
    if timer._handle is not None:
        timer._delay = timer._handle.deadline - timer._owner.connection.turn.now()
        timer._handle.cancel()
        timer._handle = None
