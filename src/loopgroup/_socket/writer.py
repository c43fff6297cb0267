"""The way of a connection's writes to its socket: through any TLS, the queue, and the kernel."""

from __future__ import annotations

import socket
from math import inf
from typing import Any

from .._selectors.contract import Selector
from .._turn.poller import os_error
from . import sockets
from .file_region import FileRegion
from .outbound import Outbound
from .tls import Tls

# How many reads or writes one call makes before it lets other connections have a turn.
SPIN_LIMIT = 16


class Writer:
    """Loop thread only, except that any thread may read its numbers and flags, and buffered().

    It calls nobody. Its connection looks at `error` and `has_progressed` after each call.
    """

    __slots__ = (
        "_given_up",
        "_held_size",
        "_sock",
        "error",
        "has_progressed",
        "is_stalled",
        "outbound",
        "sent",
        "sent_at",
        "tls",
    )

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self.outbound = Outbound()
        self.tls: Tls | None = None
        self.error: BaseException | None = None
        self.is_stalled = False  # The kernel has refused bytes, and not asked for more since.
        self.has_progressed = False
        self.sent = 0
        self.sent_at = -inf  # When bytes last went, in real time, unless they were answered.
        self._held_size = 0

    def buffered(self) -> int:
        return self.outbound.size + self._held_size

    def has_unsent(self) -> bool:
        """Of what was flushed."""
        return self.outbound.has_flushed() or (self.tls is not None and self.tls.is_holding())

    def can_send(self) -> bool:
        return not self.is_stalled and self.error is None and self.outbound.has_flushed()

    def has_more_to_make(self) -> bool:
        """Whether a file, or TLS, has bytes that are not yet in the queue."""
        return self.outbound.regions > 0 or (self.tls is not None and self.tls.is_holding())

    def needs_follow_up(self) -> bool:
        return self.has_progressed or self.outbound.has_flushed()

    def awaits_acceptance(self) -> bool:
        """Whether the server has yet to say if it accepts the client that wrote to it."""
        return self.tls is not None and self.tls.awaits_acceptance and self.tls.has_written

    def delivered(self) -> int:
        """A count that changes whenever the peer takes bytes."""
        return self.sent - sockets.untransmitted(self._sock)

    def write(self, data: Any) -> None:
        if self.tls is None:
            self.outbound.add(data)
        else:
            self.tls.write(data)
            if self.tls.below is not None or self.tls.held is not None:
                self._note_held(self.tls)

    def add_region(self, region: FileRegion) -> None:
        if self.tls is None:
            self.outbound.add_region(region)
        else:
            self.tls.add_region(region)
            self.has_progressed = True

    def remove_region(self, region: FileRegion) -> None:
        queue = self.outbound if self.tls is None else self.tls.held
        if queue is not None:
            queue.remove_region(region)

    def pump(self) -> None:
        """Let TLS go on with what it holds."""
        if self.tls is not None and self.tls.is_holding():
            self.tls.pump()
            self._note_held(self.tls)
            self.outbound.flush()

    def end(self) -> bool:
        """No more will be written. Return whether unflushed bytes were dropped."""
        if self.tls is not None:  # A record that has been made must be sent.
            self.tls.end()
            self._note_held(self.tls)
            self.outbound.flush()
        has_unflushed = self.outbound.size > self.outbound.flushed_size
        self.outbound.drop_unflushed()
        return has_unflushed

    def give_up_handshake(self) -> None:
        assert self.tls is not None
        self._given_up, self.tls = self.tls, self.tls.below  # Another thread may be looking at it.

    def send_eof(self) -> None:
        if self.tls is None:  # Or else close_notify was the last record.
            sockets.send_eof(self._sock)

    def _note_held(self, tls: Tls) -> None:
        self._held_size = tls.held_size()
        self.error = self.error or tls.failure

    def next_payload(self) -> Any:
        """What to offer the kernel, or None. A file is sent here and now."""
        while self.can_send():
            payload = self.outbound.front()
            if type(payload) is not FileRegion:
                return payload
            if not self._send_region(payload):
                break
        return None

    def _send_region(self, region: FileRegion) -> bool:
        count = region.send(self._sock)
        self.has_progressed = True
        if count < 0:
            self.error = os_error(-count)
        elif region.failure is not None and region.sent:
            self.error = region.failure  # What follows would be taken for the rest of it.
        else:
            self.sent += count
            self.is_stalled = not count and not region.is_done
            if region.is_done:
                self.outbound.remove_region(region)
        return region.is_done

    def note_sent(self, count: int) -> None:
        """Of what next_payload() gave: the count taken, or a negated errno."""
        if count < 0:
            self.error = os_error(-count)
            return
        self.is_stalled = count < self.outbound.offered
        self.sent += count
        self.outbound.consume(count)

    def send_now(self, selector: Selector) -> None:
        for _ in range(SPIN_LIMIT):
            payload = self.next_payload()
            if payload is None:
                return
            self.note_sent(selector.send_one(self._sock, payload))

    def discard(self, error: BaseException | None, may_reset: bool) -> bool:
        """Drop everything, and say whether there was any."""
        has_flushed, has_any = self.outbound.has_flushed(), self.outbound.size > 0
        self.outbound.clear(error)
        self._held_size = 0
        if (self.tls is not None and self.tls.discard(error)) or has_flushed:
            if may_reset:  # Or the peer would take the part for the whole.
                sockets.reset_on_close(self._sock)
            return True
        return has_any
