"""What a connection has read and not delivered, and whether it is wanted now."""

from __future__ import annotations

import socket
from typing import Any

from .._selectors.contract import READ_LIMIT
from .._selectors.portable import receive_once
from .tls import Tls

# Why reading is paused. Each has one condition, which its owner looks at when it may change.
BY_USER = 1  # auto_read is off, or pause_reading() was called.
BY_SETUP = 2  # The receiver is not ready.
BY_HANDSHAKE = 4  # TLS is not established.
BY_FULL_INBOX = 8  # The stream has more than it may keep.
BY_BACKLOG = 16  # Too many replies are unsent.
BY_SENDFILE = 32  # An asyncio protocol could not answer what it got.
BY_CLOSE = 64  # A close is waiting its turn, or for a protocol to write what it holds.
BY_HELD_ERROR = 128  # What a decoder could not make sense of may be for start_tls().
BY_LAG = 256  # Its input feeds a burst that one of our loops has yet to catch up with.

# A paused connection stays registered until it holds this much, so that a brief pause costs no
# system call. TLS may go on to the second limit, to find the records that a write waits for.
_READ_AHEAD = 64 * 1024
_TLS_READ_AHEAD = 1024 * 1024

# What has become of the user's read(). Numbers, because an enum would cost a lookup a read.
_NO_REQUEST = 0
_ASKED = 1
_SERVING = 2


class Reader:
    """Loop thread only."""

    __slots__ = (
        "_request",
        "error",
        "has_unused",
        "is_held_above",
        "is_readable",
        "pauses",
        "records",
        "unread",
    )

    def __init__(self) -> None:
        self.records: bytes | None = None  # Yet to be decrypted.
        self.unread: Any = None
        self.error: BaseException | None = None  # What follows them, in ERROR_HELD.
        self.is_held_above = False  # The receiver has input of its own, which goes first.
        self.has_unused = False  # Some was never consumed, so the peer may still be sending.
        self.is_readable = False  # Since a pause, input has come and was left in the kernel.
        self.pauses = BY_SETUP
        self._request = _NO_REQUEST

    def add(self, data: Any, is_encrypted: bool) -> None:
        if is_encrypted:
            self.records = data if self.records is None else self.records + data
        else:
            self.unread = data if self.unread is None else self.unread + data

    def decrypt(self, tls: Tls) -> None:
        records, self.records = self.records, None
        if plaintext := tls.decrypt(records or b""):
            self.add(plaintext, False)

    def fetch(self, sock: socket.socket, tls: Tls | None) -> bool:
        """Say whether there is data that is wanted, reading outside the turn's batch if need be."""
        if self.is_wanted() and self.unread is None and not self.is_held_above:
            data = receive_once(sock, READ_LIMIT)
            if isinstance(data, bytes):
                self.put_back(data if tls is None else tls.decrypt(data))
        return self.is_wanted() and (self.unread is not None or self.is_held_above)

    def put_back(self, data: bytes) -> None:
        if data:
            self.unread = data if self.unread is None else data + self.unread

    def take(self) -> Any:
        unread, self.unread = self.unread, None
        return b"" if unread is None else unread

    def has_room(self, is_registered: bool, tls: Tls | None) -> bool:
        """Whether the socket should be read."""
        held = len(self.unread) if type(self.unread) is bytes else 0
        if held < _READ_AHEAD and (is_registered or self.is_wanted()):
            return True
        return held < _TLS_READ_AHEAD and tls is not None and tls.is_holding()

    def is_wanted(self) -> bool:
        return not self.pauses or (self._request == _ASKED and self.pauses == BY_USER)

    def set_paused(self, reason: int, is_paused: bool) -> None:
        self.pauses = self.pauses | reason if is_paused else self.pauses & ~reason
        if self._request != _NO_REQUEST and not self.pauses & BY_USER:
            self._request = _NO_REQUEST  # Or it would be served after the next pause.

    def ask(self) -> None:
        """One delivery is wanted, although the user has paused."""
        if self.pauses & BY_USER:
            self._request = _ASKED

    def claim(self) -> bool:
        """Whether a delivery may be made. If so, it counts as the one that was asked for."""
        if not self.is_wanted():
            return False
        if self._request == _ASKED:
            self._request = _SERVING
        return True

    def renew(self) -> None:
        """The delivery came to nothing, so whoever asked for it is still waiting."""
        if self._request == _SERVING:
            self._request = _ASKED

    def settle(self) -> None:
        """The delivery is over."""
        if self._request == _SERVING:
            self._request = _NO_REQUEST
