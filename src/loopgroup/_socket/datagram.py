"""A connection whose messages are `(bytes, address)` datagrams."""

from __future__ import annotations

import errno
import socket
import sys
from collections import deque
from itertools import islice
from typing import Any

from .._clock import monotonic
from .._errors import logger
from .._selectors.contract import DATAGRAMS_PER_CALL, READ, WRITE, Datagram, Selector
from .._turn.poller import SEND_DELAY
from .._turn.turn import Turn
from .connection import Connection
from .outbound import as_bytes
from .sockets import addresses_of, as_pair, prepare, release, type_of
from .writer import Writer

_IP = (socket.AF_INET, socket.AF_INET6)
_LARGEST_OTHER = 256 * 1024
# What each counts for beside its bytes, so that empty ones fill a queue too.
_OVERHEAD = 128
# Any other error is about an earlier datagram, by ICMP, and harms no later one.
_FATAL = {errno.EBADF, errno.ENOTSOCK}


class _DatagramWriter(Writer):
    """The queue holds no bytes here: only its counts are kept."""

    def __init__(self, sock: socket.socket) -> None:
        Writer.__init__(self, sock)
        self._socket, self._family = sock, int(sock.family)
        self._datagrams: deque[Datagram] = deque()

    def write(self, data: Any) -> None:
        datagram = data if type(data) is tuple else (data, None)
        self._datagrams.append(datagram)
        self.outbound.size += len(datagram[0]) + _OVERHEAD

    def end(self) -> bool:
        has_unflushed = self.outbound.size > self.outbound.flushed_size
        while self.outbound.size > self.outbound.flushed_size:
            self.outbound.size -= len(self._datagrams.pop()[0]) + _OVERHEAD
        return has_unflushed

    def next_payload(self) -> None:
        """Nothing goes in the turn's batch."""

    def send_now(self, selector: Selector) -> None:
        while self.can_send():
            count = self._send_batch(selector) or self._send_first()
            for _ in range(count):
                size = len(self._datagrams.popleft()[0]) + _OVERHEAD
                self.sent += size
                self.outbound.size -= size
                self.outbound.flushed_size -= size

    def _send_batch(self, selector: Selector) -> int:
        has_unflushed = self.outbound.flushed_size < self.outbound.size
        if len(self._datagrams) == 1 or has_unflushed or self._family not in _IP:
            return 0
        batch = tuple(islice(self._datagrams, DATAGRAMS_PER_CALL))
        try:
            return selector.send_datagrams(self._socket, self._family, batch)
        except OSError:
            return 0  # The first is tried again alone.

    def _send_first(self) -> int:
        payload, address = self._datagrams[0]
        try:
            self._send(payload, address)
        except (BlockingIOError, InterruptedError):
            self.is_stalled = True
            return 0
        except (OSError, TypeError, ValueError, OverflowError) as error:
            # One bad datagram is no reason to stop serving every other peer.
            logger.warning("dropped a datagram for %r: %s", address, error)
        return 1

    def _send(self, payload: bytes, address: Any) -> None:
        arguments = (payload,) if address is None else (payload, address)
        send: Any = self._socket.send if address is None else self._socket.sendto
        try:
            send(*arguments)
        except OSError:  # Perhaps only the error of an earlier one, which is raised once.
            send(*arguments)

    def discard(self, error: BaseException | None, may_reset: bool) -> bool:
        self._datagrams.clear()
        return Writer.discard(self, error, may_reset)


class DatagramConnection(Connection):
    """IP datagrams are read in batches, and the answers to a batch are sent as one.

    While it is paused, nothing more is read: the kernel queues or drops.
    """

    def __init__(self, turn: Turn, sock: socket.socket) -> None:
        Connection.__init__(self, turn, sock, addresses_of(sock))
        self.writer = _DatagramWriter(sock)
        self.family = sock.family
        self.is_ip = self.family in _IP
        self._ahead: list[Datagram] = []  # What follows `reader.unread`. The oldest is last.
        self._is_readable = self._is_gathering = False

    def wanted_interest(self) -> int:
        is_wanted = self.reader.is_wanted() and self.takes_input()
        return (WRITE if self.writer.is_stalled else 0) | (READ if is_wanted else 0)

    def collect(self, event: Any) -> None:
        self._is_readable |= bool(event & READ)
        if event & WRITE:
            Connection.collect(self, WRITE)
        self.run_soon()

    def run(self) -> None:
        self.send_now()
        Connection.run(self)

    def deliver(self) -> None:
        reader = self.reader
        deadline = monotonic() + SEND_DELAY
        try:
            while reader.is_wanted() and self.takes_input() and monotonic() < deadline:
                if self._is_readable and not self.has_input():
                    self._receive()
                if not self.has_input():
                    break
                self._is_gathering = len(self._ahead) > 0
                Connection.deliver(self)
                if reader.unread is None and self._ahead:
                    reader.unread = self._ahead.pop()
        finally:
            self._is_gathering = False
            self.send_now()

    def _receive(self) -> None:
        self._is_readable = False
        try:
            if self.is_ip:
                most = 1 if self.reader.pauses else DATAGRAMS_PER_CALL  # One was asked for.
                arrived = self.turn.poller.selector.receive_datagrams(self.sock, most)
            else:
                arrived = [self.sock.recvfrom(self._next_size())]
        except (BlockingIOError, InterruptedError):
            return
        except OSError as error:
            if error.errno in _FATAL:
                self.abort(error)
            logger.debug("a datagram from %r was not delivered: %s", self.local_address, error)
            return
        if self.family == socket.AF_INET6:
            arrived = [(payload, as_pair(address)) for payload, address in arrived]
        if arrived:
            self._is_readable = True
            self._ahead = arrived[::-1]
            self.reader.unread = self._ahead.pop()

    def _next_size(self) -> int:
        if sys.platform != "linux":
            return _LARGEST_OTHER
        size: int = self.sock.recv_into(bytearray(1), 1, socket.MSG_PEEK | socket.MSG_TRUNC)
        return max(size, 1)

    def coerce(self, message: Any) -> Any:
        if not isinstance(message, tuple):
            return as_bytes(message)
        payload, address = message
        return payload if type(payload) is bytes else as_bytes(payload), address

    def write(self, data: Any) -> None:
        data = self.coerce(data)
        size = len(data[0] if type(data) is tuple else data) + _OVERHEAD
        if self._is_gathering and self.writer.buffered() + size > self.high_water:
            self.send_now()  # What only waits for its batch must not count.
        Connection.write(self, data)

    def flush(self) -> None:
        self.writer.outbound.flush()
        if not self._is_gathering:
            self.send_now()

    def release_socket(self) -> None:
        if self.fd >= 0:
            release(self.fd, self.sock)
            self.fd = -1
            self.sock.close()


def open_connection(turn: Turn, sock: socket.socket) -> Connection:
    """Of whichever kind the socket is."""
    if type_of(sock) != socket.SOCK_DGRAM:
        return Connection(turn, sock, prepare(sock))
    sock.setblocking(False)
    return DatagramConnection(turn, sock)
