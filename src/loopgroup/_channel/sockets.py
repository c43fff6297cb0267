"""Small things that are done to a socket once in its life."""

from __future__ import annotations

import contextlib
import functools
import socket
import struct
from typing import Any

from .._selectors.portable import receive_once

_DISCARDED_READS = 128
_DISCARD_SIZE = 32 * 1024


def addresses_of(sock: socket.socket) -> tuple[Any, Any]:
    local = remote = None
    with contextlib.suppress(OSError):
        local = _shared(sock.getsockname())
        remote = sock.getpeername()
        if isinstance(remote, tuple):
            remote = (_shared(remote[0]), *remote[1:])
    return local, remote


@functools.lru_cache(maxsize=64)
def _shared(address: Any) -> Any:
    """Connections repeat their local address, and often a proxy's. One copy will do."""
    return address


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def close_quietly(sock: socket.socket) -> None:
    """Closing a socket with unread bytes resets it, and loses what it has yet to send."""
    for _ in range(_DISCARDED_READS):
        data = receive_once(sock, _DISCARD_SIZE)
        if not isinstance(data, bytes) or len(data) < _DISCARD_SIZE:
            break
    sock.close()
