"""A connection whose messages are `(bytes, address)` datagrams."""

from __future__ import annotations

import errno
import socket
import sys
from collections import deque
from typing import Any

from .._errors import logger
from .._selectors.contract import READ, WRITE
from .._turn.turn import Turn
from .connection import Connection
from .outbound import as_bytes
from .sockets import as_pair
from .writer import SPIN_LIMIT, Writer

_LARGEST_IP = 65535
_LARGEST_OTHER = 256 * 1024
# What each counts for beside its bytes, so that empty ones fill a queue too.
_OVERHEAD = 128
# Any other error is news of an earlier datagram, by ICMP, and harms no later one.
_FATAL = {errno.EBADF, errno.ENOTSOCK}


class _DatagramWriter(Writer):
    """The queue holds no bytes here: only its counts are kept."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._socket = sock
        self._datagrams: deque[tuple[bytes, Any]] = deque()

    def write(self, data: Any) -> None:
        payload, address = data if type(data) is tuple else (data, None)
        self._datagrams.append((payload, address))
        self.outbound.size += len(payload) + _OVERHEAD

    def end(self) -> bool:
        has_unflushed = self.outbound.size > self.outbound.flushed_size
        while self.outbound.size > self.outbound.flushed_size:
            self.outbound.size -= len(self._datagrams.pop()[0]) + _OVERHEAD
        return has_unflushed

    def next_payload(self) -> None:
        """Nothing goes in the turn's batch."""

    def send_now(self) -> None:
        while self.can_send():
            payload, address = self._datagrams[0]
            try:
                self._send(payload, address)
            except (BlockingIOError, InterruptedError):
                self.is_stalled = True
                return
            except (OSError, TypeError, ValueError, OverflowError) as error:
                # One bad datagram is no reason to stop serving every other peer.
                logger.warning("dropped a datagram for %r: %s", address, error)
            self._datagrams.popleft()
            size = len(payload) + _OVERHEAD
            self.sent += size
            self.outbound.size -= size
            self.outbound.flushed_size -= size

    def _send(self, payload: bytes, address: Any) -> None:
        arguments = (payload,) if address is None else (payload, address)
        send: Any = self._socket.send if address is None else self._socket.sendto
        try:
            send(*arguments)
        except OSError:  # Perhaps only the news of an earlier one, which is told once.
            send(*arguments)

    def discard(self, error: BaseException | None) -> bool:
        self._datagrams.clear()
        return super().discard(error)


class DatagramConnection(Connection):
    """Nothing is read ahead or batched: while it is paused, the kernel queues or drops."""

    def __init__(self, turn: Turn, sock: socket.socket) -> None:
        super().__init__(turn, sock)
        self.writer = _DatagramWriter(sock)
        self._family = sock.family
        self._is_readable = False

    def wanted_interest(self) -> int:
        is_wanted = self.reader.is_wanted() and self.takes_input()
        return (WRITE if self.writer.is_stalled else 0) | (READ if is_wanted else 0)

    def collect(self, finding: Any) -> None:
        self._is_readable |= bool(finding & READ)
        if finding & WRITE:
            super().collect(WRITE)
        self.run_soon()

    def run(self) -> None:
        self.send_now()
        super().run()

    def deliver(self) -> None:
        reader = self.reader
        for _ in range(SPIN_LIMIT):
            if not reader.is_wanted() or not self.takes_input():
                return
            if not self.has_input():
                if not self._is_readable:
                    return
                reader.unread = self._receive()
            super().deliver()

    def _receive(self) -> tuple[bytes, Any] | None:
        try:
            payload, address = self.sock.recvfrom(self._next_size())
        except (BlockingIOError, InterruptedError):
            self._is_readable = False
        except OSError as error:
            if error.errno in _FATAL:
                self.abort(error)
            logger.debug("a datagram from %r was not delivered: %s", self.local_address, error)
        else:
            return payload, as_pair(address) if self._family == socket.AF_INET6 else address
        return None

    def _next_size(self) -> int:
        if self._family in (socket.AF_INET, socket.AF_INET6):
            return _LARGEST_IP
        if sys.platform != "linux":
            return _LARGEST_OTHER
        size: int = self.sock.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC)
        return max(size, 1)

    def coerce(self, message: Any) -> Any:
        if not isinstance(message, tuple):
            return as_bytes(message)
        payload, address = message
        return as_bytes(payload), address

    def flush(self) -> None:
        self.writer.outbound.flush()
        self.send_now()

    def release_socket(self) -> None:
        if self.fd >= 0:
            self.fd = -1
            self.sock.close()
