"""Putting a socket on the current loop."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, TypeAlias

from .._turn.turn import Turn
from .channel import Channel
from .connection import Connection
from .core import Core
from .datagram import DatagramConnection
from .sockets import type_of

Initializer: TypeAlias = Callable[[Channel], object]


def open_connection(turn: Turn, sock: socket.socket, remote_address: Any = None) -> Connection:
    sock.setblocking(False)
    if type_of(sock) == socket.SOCK_DGRAM:
        return DatagramConnection(turn, sock)
    connection = Connection(turn, sock, remote_address)
    if type(connection.local_address) is tuple:
        try:  # Writes are gathered by flush() and by the turn, so Nagle could only add delay.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        except OSError:
            pass
    return connection


def open_channel(connection: Connection, initializer: Initializer | None) -> Channel:
    """If the initializer raises, the channel closes and the caller gets the exception."""
    core = Core(connection)
    channel = Channel(core)
    try:
        core.start(initializer)
    except BaseException:
        connection.abort()
        connection.release_socket()
        raise
    return channel
