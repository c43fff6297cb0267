"""`--limit-max-requests`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from .._locks import Lock
from ..asgi._hop import App, Message, Receive, Send


class RequestLimit:
    """Calls `on_reached` as the last HTTP request begins, counting on all loops. Any thread."""

    def __init__(self, limit: int, on_reached: Callable[[], None]) -> None:
        self._on_reached = on_reached
        self._lock = Lock()
        self._left = limit  # Holding _lock.

    def counting(self, app: App) -> App:
        def call(scope: Message, receive: Receive, send: Send) -> Awaitable[None]:
            if scope["type"] == "http":
                with self._lock:
                    self._left -= 1
                    is_last = self._left == 0
                if is_last:
                    self._on_reached()
            return app(scope, receive, send)

        return call
