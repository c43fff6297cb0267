"""The selector contract on the standard library's selectors, one call at a time."""

import contextlib
import errno
import selectors
import socket

from .._clock import monotonic
from .._errors import logger
from .contract import (
    READ,
    READ_LIMIT,
    RECEIVE,
    STALE,
    TURN_READ_LIMIT,
    WRITE,
    Datagram,
    Events,
    Payload,
    Sends,
)

_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_SELECT_LIMIT = 1024  # FD_SETSIZE


def send_once(sock: socket.socket, payload: Payload) -> int:
    """The count of bytes that the kernel took, or a negated errno."""
    try:
        if isinstance(payload, list):
            return sock.sendmsg(payload, (), _NO_SIGNAL)
        return sock.send(payload, _NO_SIGNAL)
    except (BlockingIOError, InterruptedError):
        return 0
    except OSError as error:
        return -(error.errno or errno.EIO)


def receive_once(sock: socket.socket, limit: int) -> bytes | int | None:
    """The bytes read, a negated errno, or None if there is nothing yet."""
    try:
        return sock.recv(limit)
    except (BlockingIOError, InterruptedError):
        return None
    except OSError as error:
        return -(error.errno or errno.EIO)


def _size_of(payload: Payload) -> int:
    return sum(map(len, payload)) if isinstance(payload, list) else len(payload)


class PortableSelector:
    interrupted = False  # The standard library waits again after a signal.
    accept = None

    def __init__(self, name: str, selector: selectors.BaseSelector) -> None:
        self.name = name
        self.waited = 0.0  # Loop thread only.
        self._has_refused = False  # Loop thread only.
        # Loop thread only. Closed while they were watched: with a duplicate, epoll keeps them.
        self._stale: set[int] = set()
        self._selector = selector
        with contextlib.ExitStack() as resources:
            resources.callback(selector.close)
            self._bell, self._bell_push = socket.socketpair()
            for end in (self._bell, self._bell_push):
                resources.enter_context(end).setblocking(False)
            self._require_in_range(self._bell.fileno())
            selector.register(self._bell.fileno(), READ, self._bell)
            self._resources = resources.pop_all()

    def watch(self, fd: int, before: int, interest: int, sock: socket.socket | None) -> None:
        events = interest & (READ | WRITE)
        receiver = sock if interest & RECEIVE else None
        if not before:
            self._require_in_range(fd)
            self._selector.register(fd, events, receiver)
        elif interest:
            self._selector.modify(fd, events, receiver)
        else:
            # A modify() that failed has already dropped the key.
            with contextlib.suppress(KeyError):
                self._selector.unregister(fd)
            if sock is not None and sock.fileno() != fd:
                self._stale.add(fd)

    def _require_in_range(self, fd: int) -> None:
        """select() would accept it now, and then fail for every descriptor."""
        if fd >= _SELECT_LIMIT and isinstance(self._selector, selectors.SelectSelector):
            reason = f"select() cannot watch descriptor {fd}: use selector='auto' or 'poll'"
            if not self._has_refused:
                self._has_refused = True
                logger.error("%s", reason)
            raise OSError(errno.EMFILE, reason)

    def send(self, sends: Sends) -> None:
        for index in range(1, len(sends), 2):
            sends[index] = send_once(sends[index - 1], sends[index])

    def send_one(self, sock: socket.socket, payload: Payload) -> int:
        return send_once(sock, payload)

    def exchange(self, sends: Sends, timeout: float | None) -> Events:
        if sends:
            offered = sum(map(_size_of, sends[1::2]))
            self.send(sends)
            if sum(sends[1::2]) < offered:
                timeout = 0
        started = monotonic()
        ready = self._selector.select(timeout)
        self.waited = 0.0 if timeout == 0 else monotonic() - started

        events: Events = []
        if self._stale:
            # Their event either ends the wait for nothing, or passes for another descriptor's.
            is_early = not ready and (timeout is None or self.waited < timeout)
            trusted = [entry for entry in ready if entry[0].fd not in self._stale]
            if is_early or len(trusted) < len(ready):
                events, ready = [STALE, READ], trusted
        share = min(READ_LIMIT, max(TURN_READ_LIMIT // (len(ready) or 1), 1))
        for key, mask in ready:
            if key.data is self._bell:
                receive_once(self._bell, 4096)
                continue
            if key.data is not None and mask & READ:
                mask &= ~READ
                event = receive_once(key.data, share)
                if event is not None:
                    events += (key.fd, event)
            if mask:
                events += (key.fd, mask)
        return events

    def receive_datagrams(self, sock: socket.socket, most: int) -> list[Datagram]:
        try:
            return [sock.recvfrom(65536)]  # A second could fail, with nowhere to keep its error.
        except (BlockingIOError, InterruptedError):
            return []

    def send_datagrams(self, sock: socket.socket, family: int, batch: tuple[Datagram, ...]) -> int:
        return 0

    def wake(self) -> None:
        send_once(self._bell_push, b"\0")

    def close(self) -> None:
        self._resources.close()
