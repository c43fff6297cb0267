"""Which sockets and unsharable handlers have a channel, so that none gets two."""

import socket
import ssl
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

from .._locks import global_lock

_lock = global_lock()
# Any thread, holding _lock.
_owners: dict[int, socket.socket] = {}
# The channel of each handler, by the handler's id. Weak, because the id is free for reuse once
# a channel that never closed is collected.
_channels: WeakValueDictionary[int, object] = WeakValueDictionary()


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


def claim_handlers(handlers: Iterable[Any], channel: object) -> None:
    keys = [id(handler) for handler in handlers if not handler.sharable]
    if keys:
        with _lock:
            if len({key for key in keys if key not in _channels}) < len(keys):
                raise ValueError(
                    "this handler holds one channel's state and is already in a "
                    "pipeline: make a new one for each channel, inside the initializer"
                )
            for key in keys:
                _channels[key] = channel


def release_handler(handler: Any) -> None:
    if not handler.sharable:
        with _lock:
            _channels.pop(id(handler), None)


def require_open_socket(sock: object) -> None:
    if isinstance(sock, ssl.SSLSocket):
        raise TypeError("an SSLSocket cannot be used: pass the plain socket, and use `tls=`")
    if not isinstance(sock, socket.socket):
        raise TypeError(f"expected a socket.socket, not {type(sock).__name__}")
    if sock.fileno() < 0:
        raise ValueError("this socket is closed: pass an open one")
