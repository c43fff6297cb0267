"""A connection's socket and TLS session, as anyio's typed attributes."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from anyio.abc import SocketAttribute
from anyio.streams.tls import TLSAttribute

from .connection import Connection
from .sockets import as_pair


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
    if tls is not None and tls.is_established:
        session = tls.session
        attributes |= {
            TLSAttribute.alpn_protocol: session.selected_alpn_protocol,
            TLSAttribute.channel_binding_tls_unique: session.get_channel_binding,
            TLSAttribute.cipher: session.cipher,
            TLSAttribute.peer_certificate: session.getpeercert,
            TLSAttribute.peer_certificate_binary: lambda: session.getpeercert(True),
            TLSAttribute.server_side: lambda: session.server_side,
            TLSAttribute.shared_ciphers: session.shared_ciphers,
            TLSAttribute.standard_compatible: lambda: True,
            TLSAttribute.ssl_object: lambda: session,
            TLSAttribute.tls_version: session.version,
        }
    return attributes


# A Unix socket has an IP address if a proxy has vouched for one.
_IP_OR_UNIX = (socket.AF_INET, socket.AF_INET6, socket.AF_UNIX)


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value
