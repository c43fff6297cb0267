"""Giving a socket to a loop."""

from __future__ import annotations

import socket
from collections.abc import Callable

from .._bridge.future import Future
from .._channel.channel import Channel, Initializer, open_channel
from .._checks import require_plain_function
from .._interrupts import protected
from .._socket import sockets
from .._socket.datagram import open_connection
from .._turn.executor import raise_if_cancelled, run_on
from .._turn.turn import Turn


class Registrar:
    """`register`, for a loop and for a group."""

    def __init__(self, choose: Callable[[], Turn]) -> None:
        self._choose_owner = choose

    @protected
    async def register(
        self, sock: socket.socket, initializer: Initializer | None = None
    ) -> Channel:
        """Give a connected stream socket, or a datagram socket, to a loop.

        `initializer(channel)` runs there before the first read; if it raises, the socket
        is closed. If this is cancelled before it starts, the socket is still the caller's.
        """
        sockets.require_open(sock)
        if initializer is not None:
            require_plain_function(initializer, "initializer")
        if sock.type not in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
            raise ValueError(f"a channel needs a stream or datagram socket, not {sock.type!r}")
        if _is_listening(sock):
            raise ValueError("this is a listening socket: pass it to group.serve_socket()")
        fd = sockets.claim(sock)
        try:
            await raise_if_cancelled()
            turn = self._choose_owner()
            channel: Channel = await run_on(
                turn, _register, (turn, sock, initializer), discard=discard_channel
            )
        except BaseException:
            sockets.release(fd, sock)
            raise
        return channel


def _is_listening(sock: socket.socket) -> bool:
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
    except OSError:  # macOS has the name, but not the option. Reading will tell.
        return False


def _register(turn: Turn, sock: socket.socket, initializer: Initializer | None) -> Channel:
    sockets.require_open(sock)
    return open_channel(open_connection(turn, sock), initializer)


def discard_channel(channel: Channel) -> Future[None]:
    channel.abort()
    return channel.close_future
