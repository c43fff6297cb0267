"""How long a connection's close may take, and giving up on it. Loop thread only."""

from __future__ import annotations

from contextvars import Context
from math import inf

from .._errors import logger
from .._turn.callbacks import TimerHandle
from .connection import Connection
from .states import Event, Output
from .tls import Tls

CLOSE_TIMEOUT = 10.0
# How long a TLS 1.3 client's close waits to hear whether the server accepted it.
_VERDICT_WAIT = 0.5
# The kernel does not announce that its queue has shrunk, so it is asked this often a timeout.
_LOOKS = 16


def close(connection: Connection, stall_limit: float) -> None:
    """Close once the flushed bytes have gone; or give up, as give_up_after() says."""
    tls = connection.writer.tls
    if tls is not None and not tls.is_established:
        _close_in_handshake(connection, tls)
    elif not connection.closing:
        connection.end_output(Event.CLOSE)
        _limit_wait_for_verdict(connection)
    give_up_after(connection, inf, stall_limit)


def _close_in_handshake(connection: Connection, tls: Tls) -> None:
    """What was written before it began can still be delivered, unless later writes wait for it."""
    if tls.held is not None or connection.closing or not connection.writer.outbound.has_flushed():
        return connection.abort()
    connection.writer.give_up_handshake()
    connection.end_output(Event.CLOSE)
    tls.report_ready(None, is_closed=True)


def give_up_after(connection: Connection, timeout: float, stall_limit: float) -> None:
    """Abort after `timeout`, or once the peer has taken nothing for `stall_limit`."""
    if not connection.closed and min(timeout, stall_limit) != inf:
        if connection.close_timer is None:
            connection.close_timer = _CloseTimer(connection)
        connection.close_timer.tighten(timeout, stall_limit)


def _limit_wait_for_verdict(connection: Connection) -> None:
    def look() -> None:
        if not _finish_if_sent(connection):
            _limit_wait_for_verdict(connection)

    if not connection.closed and connection.writer.awaits_verdict():
        connection.turn.callbacks.call_later(_VERDICT_WAIT, look, context=Context())


def _finish_if_sent(connection: Connection) -> bool:
    is_sent = connection.output is Output.CLOSING and not connection.writer.has_unsent()
    if is_sent:
        connection.finish(Event.EMPTIED)
    return is_sent


class _CloseTimer:
    """Gives up at a deadline, or once the peer takes nothing for too long."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._callbacks = connection.turn.callbacks
        self._deadline = self._timeout = self._stall_limit = inf
        self._progressed_at = self._callbacks.now()
        self._count: int | None = None
        self._timer: TimerHandle | None = None

    def tighten(self, timeout: float, stall_limit: float) -> None:
        deadline = self._callbacks.now() + timeout
        if deadline < self._deadline:
            self._deadline, self._timeout = deadline, timeout
        self._stall_limit = min(self._stall_limit, stall_limit)
        self._arm()

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _arm(self) -> None:
        self.cancel()
        next_look = self._callbacks.now() + self._stall_limit / _LOOKS
        when = min(self._deadline, self._progressed_at + self._stall_limit, next_look)
        self._timer = self._callbacks.call_at(when, self._look, context=Context())

    def _look(self) -> None:
        now, count = self._callbacks.now(), self._connection.writer.delivered()
        # The first look only takes a reading: until then the kernel is filling the peer's
        # buffer, which says nothing of the peer. A late one cannot tell, so it starts again.
        is_late = now - self._progressed_at >= self._stall_limit > 0
        if count != self._count and (self._count is not None or is_late):
            self._progressed_at = now
        self._count = count
        if now >= self._deadline:
            reason = f"the peer did not take the last bytes within {self._timeout:g} s"
        elif now >= self._progressed_at + self._stall_limit:
            reason = f"the peer took none of the last bytes for {self._stall_limit:g} s"
        else:
            return self._arm()
        if not _finish_if_sent(self._connection):
            address = self._connection.remote_address
            logger.info("giving up on the connection to %r: %s", address, reason)
            self._connection.abort(TimeoutError(reason))
