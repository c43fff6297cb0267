"""A connection whose messages are `(bytes, address)` datagrams."""

from __future__ import annotations

import socket
from collections import deque
from typing import Any

from .._errors import logger
from .._selectors.contract import READ, RECEIVE, WRITE
from .._turn.turn import Turn
from .connection import SPIN_LIMIT, Connection
from .outbound import Outbound, as_bytes

_LARGEST = 65535


class _Datagrams(Outbound):
    """Each counts one byte more than it holds, so that an empty one is still pending."""

    def __init__(self) -> None:
        super().__init__()
        self.queue: deque[tuple[bytes, Any]] = deque()

    def push(self, data: bytes, address: Any) -> None:
        self.queue.append((data, address))
        self.size += len(data) + 1

    def consume(self, count: int) -> None:
        self.queue.popleft()
        self.size -= count
        self.flushed_size -= count

    def drop_unflushed(self) -> None:
        while self.size > self.flushed_size:
            self.size -= len(self.queue.pop()[0]) + 1


class DatagramConnection(Connection):
    """Nothing is read ahead or batched: while it is paused, the kernel queues or drops."""

    def __init__(self, turn: Turn, sock: socket.socket) -> None:
        super().__init__(turn, sock)
        self.outbound = self._datagrams = _Datagrams()

    def _watch(self, interest: int) -> None:
        wanted = self._wants_input() and not self.closing
        super()._watch(interest & ~RECEIVE if wanted else interest & WRITE)

    def collect(self, finding: Any) -> None:
        if finding & WRITE:
            super().collect(WRITE)
        if finding & READ:
            self._queue()

    def _deliver(self) -> None:
        for _ in range(SPIN_LIMIT):
            if self.closing or not self._wants_input():
                self._update_interest()
                return
            try:
                datagram = self.sock.recvfrom(_LARGEST)
            except (BlockingIOError, InterruptedError):
                return
            except ConnectionError:
                continue  # News that an earlier datagram found nobody listening.
            except OSError as error:
                self.fail(error)
                return
            self._read_requested = False
            self.last_read = self.turn.now()
            self.face.on_data(datagram)

    def write(self, data: Any) -> None:
        payload, address = data if isinstance(data, tuple) else (data, None)
        if self.output_closed:
            self.lost_output = True
            return
        self._datagrams.push(as_bytes(payload), address)
        if self.writable and self.outbound.size > self.high_water:
            self._cross_high_water()

    def _send_soon(self) -> None:
        self.send_now()

    def send_now(self) -> None:
        while self.outbound.flushed_size and not self._blocked:
            payload, address = self._datagrams.queue[0]
            size = sent = len(payload) + 1
            try:
                if address is None:
                    self.sock.send(payload)
                else:
                    self.sock.sendto(payload, address)
            except (BlockingIOError, InterruptedError):
                sent = 0
            except (OSError, TypeError, OverflowError) as error:
                # One bad datagram is no reason to stop serving every other peer.
                logger.warning("dropped a datagram for %r: %s", address, error)
            self.note_sent(sent, size)
