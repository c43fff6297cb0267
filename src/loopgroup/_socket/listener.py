"""Accepting connections on one loop, for a service or an asyncio server."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextvars import Context

from .._selectors.contract import READ, Addresses
from .._turn.callbacks import new_handle
from .._turn.turn import Turn
from .sockets import accept

MOST_PER_TURN = 64


class Listener:
    """Loop thread only, except that any thread may clear `is_wanted`. It closes no socket.

    It takes `least` connections in a turn, and one more in each turn that leaves some waiting.
    Other processes may share the socket, and if the first to wake took a whole burst, the others
    would idle for as long as those connections lasted.
    """

    def __init__(
        self,
        turn: Turn,
        sock: socket.socket,
        least: int,
        on_accept: Callable[[socket.socket, Addresses], object],
        on_error: Callable[[Listener, OSError], object],
    ) -> None:
        self.sock = sock
        self.is_wanted = True
        self.failures = 0  # In a row.
        self.after_batch: Callable[[], object] | None = None
        self._turn = turn
        self._fd = sock.fileno()
        self._least = self._batch = least
        self._on_accept = on_accept
        self._on_error = on_error

    def start(self, context: Context | None = None) -> None:
        """As a reader's callback, so that `loop.remove_reader()` stops it, as on the stock loop."""
        self._turn.poller.add_callback(self._fd, READ, new_handle(self._accept_some, (), context))

    def stop(self) -> None:
        self._turn.poller.remove_callback(self._fd, READ)

    def _accept_some(self) -> None:
        most = self._batch
        if most < MOST_PER_TURN:
            self._batch += 1
        try:
            self.accept_up_to(most)
        finally:
            if self.after_batch is not None:
                self.after_batch()

    def accept_up_to(self, most: int) -> None:
        watches = self._turn.poller.watches
        for _ in range(most):
            if not self.is_wanted or self._fd not in watches:
                return
            try:
                accepted = accept(self.sock, self._turn.poller.selector)
            except OSError as error:
                self.failures += 1
                self._on_error(self, error)
                continue
            self.failures = 0
            if accepted is None:
                self._batch = self._least
                return
            self._on_accept(accepted[0], accepted[1])
