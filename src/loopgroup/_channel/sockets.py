"""Small things that are done to a socket once in its life."""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import Any

from .._selectors.contract import READ_LIMIT
from .._selectors.portable import receive_once

_DISCARDED_READS = 16


def addresses_of(sock: socket.socket) -> tuple[Any, Any]:
    local = remote = None
    with contextlib.suppress(OSError):
        local = sock.getsockname()
        remote = sock.getpeername()
    return local, remote


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def close_quietly(sock: socket.socket) -> None:
    """Closing a socket with unread bytes resets it, and loses what it has yet to send."""
    for _ in range(_DISCARDED_READS):
        data = receive_once(sock, READ_LIMIT)
        if not isinstance(data, bytes) or len(data) < READ_LIMIT:
            break
    sock.close()
