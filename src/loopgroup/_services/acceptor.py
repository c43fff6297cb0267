"""Accepting connections on one loop."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable
from contextvars import Context
from math import inf

from .._clock import monotonic
from .._errors import logger
from .._selectors.contract import Addresses
from .._socket.listener import MOST_PER_TURN, Listener
from .._turn.callbacks import TimerHandle
from .._turn.turn import Turn

_PAUSE = 0.1
# A shortage that returns within this many seconds is the same one, and is not logged again.
_SAME_SHORTAGE = 10.0
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
# One connection failed before it was accepted, and the next is worth trying at once.
_ONE_CONNECTIONS = {
    *(errno.ECONNABORTED, errno.ECONNRESET, errno.EPROTO, errno.ETIMEDOUT, errno.EINTR),
    *(errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_BROKEN_LISTENER = {errno.EBADF, errno.EINVAL, errno.ENOTSOCK}


class ShortageLog:
    """One line for a shortage, however long it lasts. One thread at a time."""

    def __init__(self) -> None:
        self._last = -inf

    def note(self, message: str) -> None:
        if monotonic() - self._last > _SAME_SHORTAGE:
            logger.error("%s", message)
        self._last = monotonic()


class Acceptor:
    """A service's listeners, and what it does when one fails. The accepting loop's thread only."""

    def __init__(
        self,
        turn: Turn,
        socks: list[socket.socket],
        on_accept: Callable[[socket.socket, Addresses], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._turn = turn
        self._listeners = [Listener(turn, sock, 1, on_accept, self._on_error) for sock in socks]
        self._in_use: list[Listener] = []
        self._on_failure = on_failure
        self._pause: TimerHandle | None = None
        self._shortages = ShortageLog()

    def accept_from(self, sock: socket.socket) -> None:
        self._in_use += [listener for listener in self._listeners if listener.sock is sock]
        self._stop()
        self._start()

    def _start(self) -> None:
        try:
            for listener in self._in_use:
                listener.sock.setblocking(False)
                listener.start(Context())
        except OSError as error:
            self._on_failure(error)

    def refuse_more(self) -> None:
        """From any thread."""
        for listener in self._listeners:
            listener.is_wanted = False

    def close(self) -> None:
        # Closing would reset those that the kernel has already completed.
        for listener in self._listeners:
            listener.accept_up_to(socket.SOMAXCONN)
        self._stop()
        for listener in self._listeners:
            listener.sock.close()

    def _stop(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        for listener in self._listeners:
            listener.stop()

    def _on_error(self, listener: Listener, error: OSError) -> None:
        if error.errno in _BROKEN_LISTENER:
            self._on_failure(error)
        elif error.errno not in _ONE_CONNECTIONS or listener.failures >= MOST_PER_TURN:
            self._wait_out(error)

    def _wait_out(self, error: OSError) -> None:
        remedy = (
            "raise the limit (ulimit -n), or set max_connections"
            if error.errno in _SHORTAGES
            else "check the firewall and the security policy that this process runs under"
        )
        self._shortages.note(
            f"cannot accept connections ({error.strerror}), and will retry every {_PAUSE:g} s: "
            + remedy
        )
        self._stop()  # The listener stays readable, and would make the loop spin.
        self._pause = self._turn.callbacks.call_later(_PAUSE, self._start, context=Context())
