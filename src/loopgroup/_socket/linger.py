"""The end of a graceful close, after the channel has gone. Loop thread only.

A kernel answers bytes that reach a closed socket with a reset, and then drops whatever it had
yet to deliver. One late byte, session ticket or close_notify would cost the peer the end of
its reply. So the socket sends EOF and stays open, discarding, until the peer's EOF.

A socket that someone else may hold is only kept open, until the peer has what was sent.
"""

from __future__ import annotations

import contextlib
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
from .reader import Reader
from .states import Input, Output
from .writer import Writer

# Seconds. Once the peer has everything, it may be silent for the first, and talk for the second.
QUIET_LIMIT = 2.0
TALK_LIMIT = 5.0
# While it does not, it may take nothing for this long.
STALL_LIMIT = 10.0
# For a loop that is ending: the first, and the other two.
_LAST_QUIET_LIMIT = 0.25
_LAST_LIMIT = 2.0
# Past this many on a loop, a socket lingers only if the kernel still holds bytes for its peer.
MOST_LINGERING = 512
# Bytes that went this many seconds ago, and were not answered, may not have been read.
_JUST_SENT = 0.01
_LOOK_INTERVAL = 1.0
_LAST_LOOK_INTERVAL_MS = 5
# A held socket's EOF waits for a look, so the first comes soon. Then they grow apart.
_FIRST_HOLD_INTERVAL, _MOST_HOLD_INTERVAL = 0.002, 0.1


def close_socket(
    turn: Turn, sock: socket.socket, input: Input, output: Output, reader: Reader, writer: Writer
) -> None:
    if input is Input.DISCARDING and writer.sent:
        _close_gracefully(turn, sock, writer.sent_at, reader.has_unused)
    elif input is Input.CLOSED and output is Output.CLOSED:
        sock.close()  # The peer has finished, so nothing can be unread.
    elif isinstance(reader.error, ConnectionResetError):
        sock.close()  # It has nothing left to lose.
    else:
        sockets.close_quietly(sock)


def close_shared(turn: Turn, sock: socket.socket, ownership: Ownership) -> None:
    # What a Unix socket has sent is already with the peer.
    is_backed_up = sock.family != socket.AF_UNIX and sockets.untransmitted(sock) > 0
    if is_backed_up and not sockets.resets_on_close(sock):
        drains = ownership.seems_sole(sock)
        with contextlib.suppress(OSError):  # Short of descriptors, it can only close.
            _Hold(turn, _take_descriptor(sock), drains)
    sock.close()


def is_in_flight(sock: socket.socket, sent_at: float) -> bool:
    """Whether the peer may have yet to read the last bytes."""
    return monotonic() - sent_at < _JUST_SENT or sockets.unacknowledged(sock) > 0


def _close_gracefully(turn: Turn, sock: socket.socket, sent_at: float, is_heard: bool) -> None:
    data = receive_once(sock, sockets.DISCARD_SIZE)
    if data is not None and (not data or isinstance(data, int)):
        return sock.close()
    is_heard = is_heard or data is not None
    has_just_sent = monotonic() - sent_at < _JUST_SENT
    has_room = len(turn.poller.lingering) < MOST_LINGERING
    is_needed = (has_room and (has_just_sent or is_heard)) or sockets.unacknowledged(sock)
    if is_needed and not sockets.resets_on_close(sock):
        sockets.send_eof(sock)
        with contextlib.suppress(OSError):  # Short of descriptors, it can only close.
            _Linger(turn, _take_descriptor(sock), is_heard)
    sock.close()


def _take_descriptor(sock: socket.socket) -> socket.socket:
    """The owner's socket object must read as closed, and a subclass's close() must still run."""
    descriptor = sock.detach() if type(sock) is socket.socket else os.dup(sock.fileno())
    taken = socket.socket(fileno=descriptor)
    taken.setblocking(False)
    return taken


class _Linger(Watch):
    def __init__(self, turn: Turn, sock: socket.socket, is_heard: bool) -> None:
        Watch.__init__(self, sock.fileno(), sock)
        self._turn = turn
        self._is_heard = is_heard  # Since the last look.
        self._was_ever_heard = is_heard
        self._is_ending = False
        self._unacknowledged: int | None = None
        self._progressed_at = self._heard_at = turn.now()
        try:
            turn.poller.set_interest(self, READ | RECEIVE)
        except OSError:
            sock.close()
            raise
        turn.poller.lingering.add(self)
        self._look_later()

    def collect(self, finding: Any) -> None:
        if finding and type(finding) is bytes:
            self._is_heard = self._was_ever_heard = True
        else:
            self._turn.callbacks.ready.append(self)

    def run(self) -> None:
        self._turn.poller.set_interest(self, 0)
        self._turn.poller.lingering.discard(self)
        self._timer.cancel()
        self.sock.close()

    def lose(self, error: OSError | None = None) -> None:
        """With no reset: the kernel goes on delivering, unless the peer sends again."""
        self._turn.poller.set_interest(self, 0)
        sockets.close_quietly(self.sock)
        self.run()

    def _look_later(self) -> None:
        callbacks = self._turn.callbacks
        self._timer = callbacks.call_later(_LOOK_INTERVAL, self._look, context=Context())

    def _look(self) -> None:
        if self._is_over(self._turn.now(), QUIET_LIMIT, TALK_LIMIT, STALL_LIMIT):
            self.lose()
        else:
            self._look_later()

    def look_before_exit(self) -> None:
        now = monotonic()
        if not self._is_ending:
            self._is_ending = True
            self._timer.cancel()
            self._progressed_at = self._heard_at = now
        while (finding := receive_once(self.sock, 8 * sockets.DISCARD_SIZE)) is not None:
            if not finding or isinstance(finding, int):
                return self.run()
            self.collect(finding)
            if monotonic() - now > _LAST_LOOK_INTERVAL_MS / 1000:
                break
        quiet_limit = _LAST_QUIET_LIMIT if self._was_ever_heard else 0
        if self._is_over(now, quiet_limit, _LAST_LIMIT, _LAST_LIMIT):
            self.lose()

    def _is_over(self, now: float, quiet: float, talk: float, stall: float) -> bool:
        # What a Unix socket has sent is already with the peer. TCP counts its FIN as a byte.
        is_local = self.sock.family == socket.AF_UNIX
        unacknowledged = 0 if is_local else max(sockets.unacknowledged(self.sock) - 1, 0)
        if self._unacknowledged not in (None, unacknowledged):
            self._progressed_at = now
        self._unacknowledged = unacknowledged
        if self._is_heard:
            self._is_heard = False
            self._heard_at = now
        if unacknowledged:
            return now - self._progressed_at >= stall
        silence = now - max(self._heard_at, self._progressed_at)
        return silence >= quiet or now - self._progressed_at >= talk


class _Hold(Watch):
    """Sends no EOF. Unless it `drains` it reads nothing either, so it has to ask the kernel."""

    def __init__(self, turn: Turn, sock: socket.socket, drains: bool) -> None:
        Watch.__init__(self, sock.fileno(), sock)
        self._turn = turn
        self._drains = drains
        self._is_ending = False
        self._unacknowledged = sockets.unacknowledged(sock)
        self._progressed_at = turn.now()
        turn.poller.lingering.add(self)
        self._look_after(_FIRST_HOLD_INTERVAL)

    def lose(self, error: OSError | None = None) -> None:
        self._turn.poller.lingering.discard(self)
        self._timer.cancel()
        if self._drains:
            sockets.close_quietly(self.sock)
        self.sock.close()

    def _look_after(self, delay: float) -> None:
        self._timer = self._turn.callbacks.call_later(delay, self._look, delay, context=Context())

    def _look(self, delay: float) -> None:
        if self._is_over(self._turn.now(), STALL_LIMIT):
            self.lose()
        else:
            self._look_after(min(2 * delay, _MOST_HOLD_INTERVAL))

    def look_before_exit(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._timer.cancel()
            self._progressed_at = monotonic()
        if self._is_over(monotonic(), _LAST_LIMIT):
            self.lose()

    def _is_over(self, now: float, stall: float) -> bool:
        if self._drains:
            sockets.drain(self.sock)
        before, self._unacknowledged = self._unacknowledged, sockets.unacknowledged(self.sock)
        if self._unacknowledged < before:
            self._progressed_at = now
        # If the count has grown, someone else is sending, and keeps the socket open for us.
        return not 0 < self._unacknowledged <= before or now - self._progressed_at >= stall


def linger_before_exit(turn: Turn) -> bool:
    """Block for a moment, for a loop with nothing else to do. Return whether any socket is left.

    This goes by real time, since a kernel does not follow a manual clock.
    """
    waiting = select.poll()
    for watch in list(turn.poller.lingering):
        assert isinstance(watch, _Linger | _Hold)
        watch.look_before_exit()
        if watch.interest:
            waiting.register(watch.fd, select.POLLIN)
    if turn.poller.lingering:
        waiting.poll(_LAST_LOOK_INTERVAL_MS)
    return bool(turn.poller.lingering)


def stop_lingering(turn: Turn) -> None:
    for watch in list(turn.poller.lingering):
        assert isinstance(watch, _Linger | _Hold)
        watch.lose()
