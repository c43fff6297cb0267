"""Methods of transports and servers that a thread other than the loop's may call by mistake."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._socket.outbound import snapshot
from .._turn.callbacks import Callbacks
from .._turn.wrong_thread import refusal

F = TypeVar("F", bound=Callable[..., None])

_CHANGING = (
    *("write", "sendto", "write_eof", "close", "abort", "pause_reading", "resume_reading"),
    *("set_protocol", "set_write_buffer_limits"),
)


def on_own_loop(method: F) -> F:
    """From another thread the call is handed over, with a copy of any buffer, or it raises."""

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> None:
        callbacks = self._callbacks
        if not callbacks.is_foreign():
            return method(self, *args, **kwargs)
        keywords = {name: snapshot(value) for name, value in kwargs.items()}
        later = functools.partial(method, self, *map(snapshot, args), **keywords)
        callbacks.hand_over(f"transport.{method.__name__}()", later)

    return cast(F, call)


def guarded(stock: type | None) -> Any:
    """A subclass of one of asyncio's own transports, whose methods are all `on_own_loop`."""
    if stock is None:  # This asyncio has no such class, so nothing will make one of these.
        return object

    def __init__(self: Any, loop: Any, *args: Any) -> None:
        self._callbacks = loop.turn.callbacks
        stock.__init__(self, loop, *args)  # type: ignore[misc]

    methods = {n: on_own_loop(getattr(stock, n)) for n in _CHANGING if hasattr(stock, n)}
    return type(stock.__name__, (stock,), {**methods, "__init__": __init__})


def require_own_loop(callbacks: Callbacks, call: str) -> None:
    """For a coroutine, which cannot be handed over."""
    if callbacks.is_foreign():
        raise refusal(call, callbacks.thread_id)


class Server(asyncio.Server):
    """asyncio's, which would otherwise close its listeners under their loop."""

    def close(self) -> None:
        callbacks = self.get_loop().turn.callbacks  # type: ignore[attr-defined]
        if callbacks.is_foreign():
            callbacks.hand_over("server.close()", super().close)
        else:
            super().close()
