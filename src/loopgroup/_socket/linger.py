"""The end of a graceful close, after the connection has gone. Loop thread only.

A kernel answers bytes that reach a closed socket with a reset, and then drops whatever it had
yet to deliver. One late byte, session ticket or close_notify would cost the peer the end of
its reply. So the socket sends EOF and stays open, discarding, until the peer's EOF.

A socket that someone else may hold is only kept open, until the peer has what was sent.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import select
import socket
from contextvars import Context
from typing import Any

from .._clock import monotonic
from .._selectors.contract import READ, RECEIVE
from .._selectors.portable import receive_once
from .._turn.poller import Watch
from .._turn.turn import Turn
from . import sockets
from .ownership import Ownership
from .progress import Progress

# Seconds. Once the peer has everything, it may be silent for the first, and talk for the second.
# While it does not, it may take nothing for the third.
_LIMITS = 2.0, 5.0, 10.0
_LIMITS_AT_EXIT = 0.25, 2.0, 2.0
# Past this many on a loop, a socket lingers only if the kernel still holds bytes for its peer.
_MOST_LINGERING = 512
# Bytes that went this many seconds ago, and were not answered, may not have been read.
_JUST_SENT = 0.01
_LOOK_INTERVAL, _LOOK_INTERVAL_AT_EXIT = 1.0, 0.005
# A shared socket's EOF waits for a look, so the first comes soon. Then they grow apart.
_FIRST_SHARED_INTERVAL, _MOST_SHARED_INTERVAL = 0.002, 0.1


class _Holder(enum.Enum):
    SOLE = "has sent EOF, and reads until the peer's"
    SEEMS_SOLE = "sends no EOF, but discards what comes"
    SHARED = "neither sends nor reads"


def is_in_flight(sock: socket.socket, sent_at: float) -> bool:
    """Whether the peer may have yet to read the last bytes."""
    return monotonic() - sent_at < _JUST_SENT or sockets.unacknowledged(sock) > 0


def close_gracefully(turn: Turn, sock: socket.socket, sent_at: float, is_heard: bool) -> None:
    data = receive_once(sock, sockets.DISCARD_SIZE)
    if data is None or (data and not isinstance(data, int)):
        is_heard = is_heard or data is not None
        is_at_risk = is_heard or monotonic() - sent_at < _JUST_SENT
        has_room = len(turn.poller.lingering) < _MOST_LINGERING
        is_needed = (is_at_risk and has_room) or sockets.unacknowledged(sock)
        if is_needed and not sockets.resets_on_close(sock):
            sockets.send_eof(sock)
            _begin(turn, sock, _Holder.SOLE, is_heard)
    sock.close()


def close_shared(turn: Turn, sock: socket.socket, ownership: Ownership) -> None:
    # What a Unix socket has sent is already with the peer.
    is_backed_up = sock.family != socket.AF_UNIX and sockets.untransmitted(sock) > 0
    if is_backed_up and not sockets.resets_on_close(sock):
        _begin(turn, sock, _Holder.SEEMS_SOLE if ownership.seems_sole(sock) else _Holder.SHARED)
    sock.close()


def _begin(turn: Turn, sock: socket.socket, holder: _Holder, is_heard: bool = False) -> None:
    """The owner's socket object must read as closed, and a subclass's close() must still run."""
    with contextlib.suppress(OSError):  # Short of descriptors, it can only close.
        descriptor = sock.detach() if type(sock) is socket.socket else os.dup(sock.fileno())
        _Linger(turn, socket.socket(fileno=descriptor), holder, is_heard)


def _undelivered(sock: socket.socket, eof: int) -> int:
    return 0 if sock.family == socket.AF_UNIX else max(sockets.unacknowledged(sock) - eof, 0)


class _Linger(Watch):
    def __init__(self, turn: Turn, sock: socket.socket, holder: _Holder, is_heard: bool) -> None:
        Watch.__init__(self, sock.fileno(), sock)
        sock.setblocking(False)
        self._turn = turn
        self._holder = holder
        self._is_heard = self._was_ever_heard = is_heard  # The first is since the last look.
        self._heard_at = turn.now()
        self._limits = _LIMITS
        is_sole = holder is _Holder.SOLE  # TCP counts its FIN as a byte.
        self._progress = Progress(functools.partial(_undelivered, sock, is_sole), turn.now())
        try:
            turn.poller.set_interest(self, READ | RECEIVE if is_sole else 0)
        except OSError:
            sock.close()
            raise
        turn.poller.lingering.add(self)
        self._look_after(_LOOK_INTERVAL if is_sole else _FIRST_SHARED_INTERVAL)

    def collect(self, event: Any) -> None:
        if event and type(event) is bytes:
            self._is_heard = self._was_ever_heard = True
        else:
            self._turn.callbacks.ready.append(self)

    def run(self) -> None:
        """With no reset: the kernel goes on delivering, unless the peer sends again."""
        self._turn.poller.set_interest(self, 0)
        self._turn.poller.lingering.discard(self)
        self._timer.cancel()
        if self._holder is not _Holder.SHARED:
            sockets.drain(self.sock)
        self.sock.close()

    def lose(self, error: OSError) -> None:
        self.run()

    def _look_after(self, delay: float) -> None:
        self._timer = self._turn.callbacks.call_later(delay, self._look, delay, context=Context())

    def _look(self, delay: float) -> None:
        if self._is_over(self._turn.now()):
            self.run()
        else:
            self._look_after(max(delay, min(2 * delay, _MOST_SHARED_INTERVAL)))

    def look_before_exit(self) -> None:
        now = monotonic()
        if self._limits is _LIMITS:
            self._limits = _LIMITS_AT_EXIT
            self._timer.cancel()
            self._progress.made_at = self._heard_at = now
        while self.interest and monotonic() - now < _LOOK_INTERVAL_AT_EXIT:
            if (event := receive_once(self.sock, 8 * sockets.DISCARD_SIZE)) is None:
                break
            if not event or isinstance(event, int):
                return self.run()
            self.collect(event)
        if self._is_over(now):
            self.run()

    def _is_over(self, now: float) -> bool:
        (quiet, talk, stall), before = self._limits, self._progress.count
        stalled, left = self._progress.look(now), self._progress.count or 0
        if self._holder is not _Holder.SOLE:
            if self._holder is _Holder.SEEMS_SOLE:
                sockets.drain(self.sock)
            # If the count has grown, someone else is sending, and keeps the socket open for us.
            return not 0 < left <= (before or left) or stalled >= stall
        if self._is_heard:
            self._is_heard, self._heard_at = False, now
        if left:
            return stalled >= stall
        if self._limits is _LIMITS_AT_EXIT and not self._was_ever_heard:
            return True
        return min(now - self._heard_at, stalled) >= quiet or stalled >= talk


def linger_before_exit(turn: Turn) -> bool:
    """Block for a moment, for a loop with nothing else to do. Return whether any socket is left.

    This goes by real time, since a kernel does not follow a manual clock.
    """
    waiting = select.poll()
    for watch in list(turn.poller.lingering):
        assert isinstance(watch, _Linger)
        watch.look_before_exit()
        if watch.interest:
            waiting.register(watch.fd, select.POLLIN)
    if turn.poller.lingering:
        waiting.poll(1000 * _LOOK_INTERVAL_AT_EXIT)
    return bool(turn.poller.lingering)


def stop_lingering(turn: Turn) -> None:
    for watch in list(turn.poller.lingering):
        watch.run()
