"""Putting a socket on the current loop."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, TypeAlias

from .._socket.connection import Connection
from .._socket.datagram import DatagramConnection
from .._socket.sockets import prepare, type_of
from .._turn.turn import Turn
from .channel import Channel
from .core import Core

Initializer: TypeAlias = Callable[[Channel], object]


def open_connection(turn: Turn, sock: socket.socket, remote_address: Any = None) -> Connection:
    if type_of(sock) == socket.SOCK_DGRAM:
        sock.setblocking(False)
        return DatagramConnection(turn, sock)
    return Connection(turn, sock, prepare(sock, remote_address))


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
