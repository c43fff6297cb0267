"""Which sockets have a channel, so that none gets two."""

import socket
import ssl

from .._locks import global_lock

_lock = global_lock()
# Any thread, holding _lock.
_owners: dict[int, socket.socket] = {}


def claim(sock: socket.socket) -> int:
    """Return the number to give to release()."""
    fd = sock.fileno()
    with _lock:
        owner = _owners.get(fd)
        if owner is not None and owner.fileno() == fd:
            raise ValueError(
                "this socket is already registered: use its channel, with move_to() to "
                "change its loop or detach() to take it back"
            )
        _owners[fd] = sock
    return fd


def release(fd: int, sock: socket.socket) -> None:
    with _lock:
        if _owners.get(fd) is sock:
            del _owners[fd]


def require_open_socket(sock: object) -> None:
    if isinstance(sock, ssl.SSLSocket):
        raise TypeError("an SSLSocket cannot be used: pass the plain socket, and use `tls=`")
    if not isinstance(sock, socket.socket):
        raise TypeError(f"expected a socket.socket, not {type(sock).__name__}")
    if sock.fileno() < 0:
        raise ValueError("this socket is closed: pass an open one")
