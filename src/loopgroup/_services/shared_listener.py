"""A listening socket of which every loop has a copy, to give to a library."""

from __future__ import annotations

import array
import contextlib
import os
import select
import socket
import struct
import sys
from collections.abc import Callable

from .._locks import Lock
from .._loop.event_loop import EventLoop
from . import listeners

_SO_ATTACH_FILTER = 26
# Classic BPF, over a TCP header: (operation, jump if true, jump if false, operand).
_DROP_SYN = [
    (0x30, 0, 0, 13),  # Load the flags.
    (0x54, 0, 0, 0x12),  # Keep SYN and ACK.
    (0x15, 0, 1, 0x02),  # Is it SYN alone?
    (0x06, 0, 0, 0),  # Then drop it.
    (0x06, 0, 0, 0xFFFFFFFF),  # Or else let it pass.
]


class SharedListener:
    """Any thread. It has a descriptor of its own, since the others are closed at any time."""

    def __init__(self, sock: socket.socket, backlog: int | None, copies: int) -> None:
        sock.setblocking(False)  # All copies share this flag.
        self.family, self.host = sock.family, sock.getsockname()[0]
        self._identity = os.fstat(sock.fileno())
        self._backlog = backlog
        self._copies = copies
        self._lock = Lock()
        # Any thread, holding _lock.
        self._sock = sock.dup()
        self._unreturned = copies
        self._placed: set[EventLoop] = set()  # Their libraries have left the accepting to us.
        self._accept: Callable[[], None] | None = None
        self._is_shut = False

    def lend(self) -> socket.socket:
        """A plain socket, since trio takes no subclass."""
        with self._lock:
            return self._sock.dup()

    def is_copy(self, sock: socket.socket) -> bool:
        """False once it is closed, even if that was done by its number."""
        try:
            return os.path.samestat(self._identity, os.fstat(sock.fileno()))
        except OSError:
            return False

    def note_returned(self) -> None:
        with self._lock:
            self._unreturned -= 1
            if not self._unreturned:
                self.close()

    def restore_backlog(self) -> None:
        """After a library's own listen(), which acts on all copies."""
        with self._lock:
            if self._is_shut:
                self._shut()
            else:
                listeners.listen(self._sock, self._backlog)

    # ---- Who accepts ----

    def place_on(self, loop: EventLoop) -> None:
        with self._lock:
            self._placed.add(loop)
            accept = self._accept
        if accept is not None:
            accept()

    def when_placed(self, accept: Callable[[], None]) -> None:
        """Call `accept()` now or later, but not while every library accepts by itself."""
        with self._lock:
            self._accept, is_placed = accept, bool(self._placed)
        if is_placed:
            accept()

    def has_queued_clients(self) -> bool:
        with self._lock:
            if self._is_shut:
                return False
            poll = select.poll()
            poll.register(self._sock, select.POLLIN)
            return any(events & select.POLLIN for _, events in poll.poll(0))

    # ---- Ending ----

    def hold_off_clients(self) -> None:
        """Have the kernel complete no more connections, where it can be told to.

        One that it completed after the last accept would be reset, with its request sent. A client
        that is ignored tries again, and is then refused, or reaches another server on the port.
        """
        if sys.platform == "linux":
            code = array.array("B", b"".join(struct.pack("HBBI", *step) for step in _DROP_SYN))
            program = struct.pack("HP", len(_DROP_SYN), code.buffer_info()[0])
            with self._lock, contextlib.suppress(OSError):
                self._sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)

    def shut_if_placed(self) -> None:
        """Refuse clients although copies are open, unless that would fail a library's accept."""
        with self._lock:
            if len(self._placed) == self._copies:
                self._shut()

    def close(self) -> None:
        with self._lock:
            self._shut()
            self._sock.close()

    def _shut(self) -> None:
        self._is_shut = True
        with contextlib.suppress(OSError):  # Only Linux can. Elsewhere the last close does it.
            self._sock.shutdown(socket.SHUT_RD)
