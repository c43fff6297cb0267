"""Accepting connections on one loop."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable
from contextvars import Context
from math import inf

from .._clock import monotonic
from .._errors import logger
from .._selectors.contract import READ, Addresses
from .._socket.sockets import accept
from .._turn.callbacks import TimerHandle, new_handle
from .._turn.turn import Turn

_ACCEPTS_PER_TURN = 64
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
    """The accepting loop's thread only. `wanted()` is asked before each accept."""

    def __init__(
        self,
        turn: Turn,
        listeners: list[socket.socket],
        wanted: Callable[[], bool],
        on_accept: Callable[[socket.socket, Addresses], None],
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._turn = turn
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._wanted = wanted
        self._on_accept = on_accept
        self._on_failure = on_failure
        self._pause: TimerHandle | None = None
        self._shortages = ShortageLog()
        self._batch = 1
        self._failures = 0  # In a row.

    def start(self) -> None:
        try:
            for fd, listener in self._listeners.items():
                listener.setblocking(False)
                handle = new_handle(self._accept_some, (listener,), Context())
                self._turn.poller.add_callback(fd, READ, handle)
        except OSError as error:
            self._on_failure(error)

    def close(self) -> None:
        # Closing would reset those that the kernel has already completed.
        for listener in self._listeners.values():
            self._accept_up_to(listener, socket.SOMAXCONN)
        self._stop()
        for listener in self._listeners.values():
            listener.close()

    def _stop(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        for fd in self._listeners:
            self._turn.poller.remove_callback(fd, READ)

    def _accept_some(self, listener: socket.socket) -> None:
        """One more in each turn that leaves some waiting.

        Other processes may share the listener. If the first to wake took a whole burst of
        connections, the others would idle for as long as those lasted.
        """
        most, self._batch = self._batch, min(self._batch + 1, _ACCEPTS_PER_TURN)
        self._accept_up_to(listener, most)

    def _accept_up_to(self, listener: socket.socket, most: int) -> None:
        for _ in range(most):
            if not self._wanted():
                return
            try:
                sock, addresses = accept(listener, self._turn.poller.selector)
            except BlockingIOError:
                self._batch, self._failures = 1, 0
                return
            except OSError as error:
                if error.errno in _BROKEN_LISTENER:
                    return self._on_failure(error)
                self._failures += 1
                if error.errno not in _ONE_CONNECTIONS or self._failures >= _ACCEPTS_PER_TURN:
                    return self._wait_out(error)
            else:
                self._failures = 0
                self._on_accept(sock, addresses)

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
        self._pause = self._turn.callbacks.call_later(_PAUSE, self.start, context=Context())
