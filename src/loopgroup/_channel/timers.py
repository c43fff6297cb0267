"""A handler's timers, which follow their channel from loop to loop."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from typing import Any

from .._turn.callbacks import TimerHandle
from .chain import Node


class HandlerTimer:
    """What `ctx.call_later` gives."""

    __slots__ = ("_call", "_delay", "_handle", "_is_cancelled", "_node")

    def __init__(
        self, node: Node, delay: float, fn: Callable[..., object], args: tuple[Any, ...]
    ) -> None:
        self._node = node
        self._call = fn, args
        self._is_cancelled = False  # Any thread may set it, and none clears it.
        # The channel's loop only.
        self._delay = delay
        self._handle: TimerHandle | None = None
        node.chain.mailbox.call(self._arm)

    def cancel(self) -> None:
        """From any thread. It does nothing once the call has begun."""
        self._is_cancelled = True
        self._node.chain.mailbox.call(self._disarm)

    def cancelled(self) -> bool:
        return self._is_cancelled

    def _arm(self) -> None:
        node = self._node
        self._is_cancelled |= node.is_removed
        if self._handle is None and not self._is_cancelled:
            if node.timers is None:
                node.timers = set()
            node.timers.add(self)
            callbacks = node.chain.connection.turn.callbacks
            self._handle = callbacks.call_later(self._delay, self._run, context=Context())

    def _suspend(self) -> None:
        if self._handle is not None:
            self._delay = self._handle.deadline - self._node.chain.connection.turn.now()
            self._handle.cancel()
            self._handle = None

    def _disarm(self) -> None:
        self._suspend()
        if self._node.timers is not None:
            self._node.timers.discard(self)

    def _run(self) -> None:
        self._disarm()
        if not self._is_cancelled:
            fn, args = self._call
            try:
                fn(*args)
            except BaseException as error:
                self._node.catch(error)


def suspend_timers(nodes: list[Node]) -> Callable[[], None]:
    """Stop them where they are. What this returns starts them again, on the channel's loop."""
    timers = [timer for node in nodes for timer in node.timers or ()]
    for timer in timers:
        timer._suspend()

    def resume() -> None:
        for timer in timers:
            timer._arm()

    return resume
