"""Putting a socket on the current loop."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable
from typing import TypeAlias

from .._turn.turn import Turn
from .channel import Channel
from .connection import Connection
from .datagram import DatagramConnection
from .tls import TlsLayer

Initializer: TypeAlias = Callable[[Channel], object]


def open_connection(turn: Turn, sock: socket.socket) -> Connection:
    sock.setblocking(False)
    if sock.type == socket.SOCK_DGRAM:
        return DatagramConnection(turn, sock)
    if sock.family in (socket.AF_INET, socket.AF_INET6):
        # Writes are gathered by flush() and by the turn, so Nagle could only add delay.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return Connection(turn, sock)


def open_channel(
    connection: Connection, tls: TlsLayer | None, initializer: Initializer | None
) -> Channel:
    """If the initializer raises, the channel closes and the caller gets the exception."""
    channel = Channel(connection, tls)
    try:
        channel._start(initializer)
    except BaseException:
        connection.abort()
        connection.sock.close()
        raise
    return channel
