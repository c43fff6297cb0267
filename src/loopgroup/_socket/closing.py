"""Closing a connection, and the one timer that limits how long its end takes. Loop thread only."""

from __future__ import annotations

import enum
from contextvars import Context
from math import inf

from .._errors import logger
from .._turn.callbacks import TimerHandle
from .connection import Connection
from .progress import Progress
from .sockets import reset_on_close
from .states import Event, Output

CLOSE_TIMEOUT = 10.0
_ACCEPTANCE_WAIT = 0.5
# A peer that has stopped reading may still take this much, when the kernel probes its window.
_PROBE_SIZE = 1024
_LOOKS = 16  # At the peer's progress, in the time that it may stall.


class Limit(enum.Enum):
    """What an ending connection waits for, as it is logged when the time is up."""

    TOTAL = "the peer did not take the last bytes within {:g} s"
    STALL = "the peer took none of the last bytes for {:g} s"
    HANDLER = "a handler held the close back for {:g} s"
    READER = "the peer has gone, and its last bytes were not read for {:g} s"
    ACCEPTANCE = "a TLS 1.3 server may yet refuse the client that wrote to it"


def close(connection: Connection, stall_limit: float) -> None:
    """Close once the flushed bytes have gone, or the peer has taken none for `stall_limit`."""
    writer, tls = connection.writer, connection.writer.tls
    if connection.output is Output.BROKEN:
        connection.abort()
    elif tls is not None and not tls.is_established:
        # What was written before the handshake can be delivered, unless later writes wait for it.
        if tls.held is not None or connection.closing or not writer.outbound.has_flushed():
            return connection.abort()
        writer.give_up_handshake()
        connection.end_output(Event.CLOSE)
        tls.report_ready(None, is_closed=True)
    elif not connection.closing:
        connection.end_output(Event.CLOSE)
        if writer.awaits_acceptance():
            set_limit(connection, Limit.ACCEPTANCE, _ACCEPTANCE_WAIT)
    if not connection.closed:
        set_limit(connection, Limit.STALL, stall_limit)


def set_limit(connection: Connection, limit: Limit, seconds: float) -> None:
    """Abort after that long. Of two of a kind the sooner holds, but READER starts afresh."""
    if not connection.closed and seconds != inf:
        if connection.ending_timer is None:
            connection.ending_timer = EndingTimer(connection)
        assert isinstance(connection.ending_timer, EndingTimer)
        connection.ending_timer.add(limit, seconds)


class EndingTimer:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._callbacks = connection.turn.callbacks
        self._limits: dict[Limit, tuple[float, float]] = {}  # A deadline, and the time allowed.
        self._progress = Progress(connection.writer.delivered, self._callbacks.now())
        self._handle: TimerHandle | None = None

    def add(self, limit: Limit, seconds: float) -> None:
        entry = self._callbacks.now() + seconds, seconds
        if limit is not Limit.READER:
            entry = min(entry, self._limits.get(limit, entry))
        self._limits[limit] = entry
        self._arm()

    def cancel(self) -> None:
        if self._handle is not None:
            self._handle.cancel()

    def _arm(self) -> None:
        self.cancel()
        when = min([deadline for deadline, _ in self._limits.values()], default=inf)
        if Limit.STALL in self._limits:
            when = min(when, self._callbacks.now() + self._limits[Limit.STALL][1] / _LOOKS)
        self._handle = self._callbacks.call_at(when, self._look, context=Context())

    def _look(self) -> None:
        connection, progress, now = self._connection, self._progress, self._callbacks.now()
        if connection.closing:
            self._limits.pop(Limit.HANDLER, None)
        if Limit.STALL in self._limits:
            deadline, seconds = self._limits[Limit.STALL]
            if progress.count is None and now >= deadline:  # Too late to tell, so start again.
                progress.made_at = now
            progress.look(now, 0 if connection.closing else _PROBE_SIZE)
            self._limits[Limit.STALL] = max(deadline, progress.made_at + seconds), seconds
        limit = next((each for each in Limit if self._limits.get(each, (inf,))[0] <= now), None)
        if limit is None:
            self._arm()
        elif connection.output is Output.CLOSING and not connection.writer.has_unsent():
            connection.finish(Event.EMPTIED)
        elif limit is Limit.ACCEPTANCE:
            self.add(limit, self._limits.pop(limit)[1])
        else:
            reason = limit.value.format(self._limits[limit][1])
            logger.info("giving up on the connection to %r: %s", connection.remote_address, reason)
            if limit is Limit.STALL:  # Even if the kernel has it all: the peer is not reading.
                reset_on_close(connection.sock)
            connection.abort(TimeoutError(reason))
