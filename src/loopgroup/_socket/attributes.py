"""A connection's socket and TLS session, as anyio's typed attributes."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute

from .connection import Connection
from .sockets import as_pair

# Ours: whether a stream of our anyio backend has read bytes that nobody has received.
HAS_UNRECEIVED = object()


def attributes_of(connection: Connection) -> dict[Any, Callable[[], Any]]:
    sock, tls = connection.sock, connection.writer.tls
    attributes: dict[Any, Callable[[], Any]] = {
        SocketAttribute.raw_socket: lambda: sock,
        SocketAttribute.family: lambda: sock.family,
    }
    for address, key, port_key in (
        (connection.local_address, SocketAttribute.local_address, SocketAttribute.local_port),
        (connection.remote_address, SocketAttribute.remote_address, SocketAttribute.remote_port),
    ):
        if isinstance(address, tuple) and sock.family in _IP_OR_UNIX:
            attributes[key] = _constant(as_pair(address))
            attributes[port_key] = _constant(address[1])
        elif address is not None:
            attributes[key] = _constant(address)
    if tls is not None and tls.details:
        session, details = tls.session, tls.details.copy()
        details["shared_ciphers"] = details["shared_ciphers"] and list(details["shared_ciphers"])
        details.update(ssl_object=session, server_side=session.server_side)
        details["standard_compatible"] = True
        attributes |= {getattr(TLSAttribute, name): _constant(v) for name, v in details.items()}
    return attributes


# A Unix socket has an IP address if a proxy has vouched for one.
_IP_OR_UNIX = (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value
