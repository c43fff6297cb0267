"""The lags for which one channel's input is held back."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

from .._bridge.lag import Lag
from .._locks import Lock
from .._pipeline.order import CALL
from .._socket.connection import Connection
from .._socket.reader import BY_LAG
from .._turn.turn import Turn

_LOOK_EVERY = 0.005


class Owner(Protocol):
    """The channel."""

    connection: Connection
    is_held: bool

    def ask(self, fn: Callable[[Any], object], argument: Any, kind: int) -> bool: ...

    def wake_receivers(self) -> None: ...


class Holds:
    """Any thread. The channel is an argument, so that the two form no cycle."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._lags: list[Lag] = []  # Holding _lock, as is a write to the channel's `is_held`.
        self._timer_on: Turn | None = None  # The channel's loop only.

    def follow(self, core: Owner, new: Lag | None = None) -> None:
        """Call it whenever a lag begins or ends, and when the channel has moved."""
        with self._lock:
            lags = self._lags if new is None else [*self._lags, new]
            self._lags = [lag for lag in lags if not lag.is_over]
            was_held, is_held = core.is_held, bool(self._lags)
            core.is_held = is_held
        if was_held and not is_held:
            core.wake_receivers()
        core.ask(self._apply, core, CALL)

    def _apply(self, core: Owner) -> None:
        connection, turn = core.connection, core.connection.turn
        if connection.closed:
            return
        connection.set_paused(BY_LAG, core.is_held)
        if self._timer_on is not turn and self._looks():
            self._timer_on = turn
            # A manual clock may never move, and a hold must end all the same.
            delay = 0 if turn.has_manual_time() else _LOOK_EVERY
            turn.callbacks.call_later(delay, self._on_timer, core, turn, context=Context())

    def _on_timer(self, core: Owner, turn: Turn) -> None:
        for look in self._looks():
            look()
        core.ask(self._rearm, (core, turn), CALL)

    def _rearm(self, fired: tuple[Owner, Turn]) -> None:
        if self._timer_on is fired[1]:
            self._timer_on = None
        self._apply(fired[0])

    def _looks(self) -> list[Callable[[], None]]:
        with self._lock:
            return [lag.look for lag in self._lags if lag.look is not None]
