"""The `socket_options` of serving and connecting."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterable, Sequence
from typing import TypeAlias

SocketOption: TypeAlias = tuple[int, int, int | bytes]


def checked(options: Iterable[SocketOption] | None) -> tuple[SocketOption, ...]:
    copy = []
    for option in options or ():
        match option:
            case (int(level), int(name), int(value) | bytes(value)):
                copy.append((level, name, value))
            case _:
                raise TypeError(
                    "socket_options must be a list of (level, option, value), such as "
                    f"[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]; it holds {option!r}"
                )
    return tuple(copy)


def apply(sock: socket.socket, options: Sequence[SocketOption]) -> None:
    """Call it before bind() and connect(), which some options have to precede."""
    for option in options:
        try:
            sock.setsockopt(*option)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot set {option!r} on an {sock.family.name} socket: {error.strerror}; "
                "check socket_options",
            ) from None


def apply_again(sock: socket.socket, options: Sequence[SocketOption]) -> None:
    """For a connection, which inherits only some of its listener's, and has had our defaults.

    The system has accepted each of them once. So one that it refuses now, such as
    IPV6_V6ONLY, could only be set early and has had its effect; or the peer has gone.
    """
    for option in options:
        with contextlib.suppress(OSError):
            sock.setsockopt(*option)
