"""Making listening sockets."""

from __future__ import annotations

import contextlib
import errno
import os
import socket
import stat
from collections.abc import Callable, Sequence
from typing import Any

import anyio

from .._checks import require_count
from .._hostnames import to_ascii
from .._socket import sockets
from . import socket_options
from .socket_options import SocketOption

Address = tuple[socket.AddressFamily, Any]


async def resolve(
    host: str | None, port: int, kind: socket.SocketKind, flags: int = 0
) -> list[Address]:
    """Look a name up on a worker thread. An address that is already numeric needs none."""
    require_count(port, "port", least=0)
    if port > 65535:
        raise ValueError(f"port must be from 0 to 65535, not {port}")
    if host is not None:
        host = to_ascii(host)
    found: list[Any]
    try:
        found = socket.getaddrinfo(host, port, 0, kind, 0, flags | socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await anyio.to_thread.run_sync(
            socket.getaddrinfo, host, port, 0, kind, 0, flags, abandon_on_cancel=True
        )
    return list(dict.fromkeys((entry[0], entry[4]) for entry in found))


def bind(sock: socket.socket, address: Any) -> None:
    try:
        sock.bind(address)
    except OSError as error:
        remedies = {
            errno.EADDRINUSE: "stop whatever is using it, or choose another (port 0 picks one)",
            errno.EACCES: "choose an address that this user may have",
            errno.EADDRNOTAVAIL: "choose one of this machine's own addresses",
        }
        remedy = remedies.get(error.errno or 0, "check the address")
        reason = error.strerror or error
        raise OSError(error.errno, f"cannot bind to {address!r}: {reason}; {remedy}") from None


def bind_ip(
    address: Address, kind: socket.SocketKind, reuse_port: bool, options: Sequence[SocketOption]
) -> socket.socket:
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(address[0], kind))
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if reuse_port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        if address[0] == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, True)
        socket_options.apply(sock, options)
        bind(sock, address[1])
        on_failure.pop_all()
    return sock


def listen(sock: socket.socket, backlog: int | None) -> None:
    sock.listen(65535 if backlog is None else backlog)  # The kernel lowers it to its limit.


def adopt(sock: socket.socket, backlog: int | None, options: Sequence[SocketOption] = ()) -> None:
    """Have the caller's bound socket listen. One that already does keeps its backlog."""
    sockets.require_open(sock)
    address = sock.getsockname()
    if sock.type != socket.SOCK_STREAM or not address or address[1:2] == (0,):
        raise ValueError("the socket to serve must be a stream socket that is bound to an address")
    socket_options.apply(sock, options)
    with contextlib.suppress(OSError):  # macOS cannot say, and listening twice does no harm.
        if backlog is None and sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            return
    listen(sock, backlog)


async def listen_tcp(
    host: str | None,
    port: int,
    backlog: int | None,
    reuse_port: bool,
    options: Sequence[SocketOption] = (),
) -> list[socket.socket]:
    """One listener for each of the host's addresses, all on one port."""
    addresses = await resolve(host or None, port, socket.SOCK_STREAM, socket.AI_PASSIVE)
    listeners: list[socket.socket] = []
    with contextlib.ExitStack() as on_failure:
        for count, (family, (ip, _, *scope)) in enumerate(addresses, 1):
            try:
                sock = bind_ip(
                    (family, (ip, port, *scope)), socket.SOCK_STREAM, reuse_port, options
                )
            except OSError as error:
                # A name such as localhost can resolve to a family that is switched off.
                unusable = error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
                if unusable and (listeners or count < len(addresses)):
                    continue
                raise
            listeners.append(on_failure.enter_context(sock))
            listen(sock, backlog)
            port = sock.getsockname()[1]
        on_failure.pop_all()
    return listeners


def listen_unix(
    path: str | bytes, backlog: int | None, mode: int | None, options: Sequence[SocketOption] = ()
) -> tuple[socket.socket, Callable[[], None]]:
    """Return the listener, and a function that removes its file."""
    is_file = path[:1] not in ("\0", b"\0")  # Linux's abstract names have none.
    if is_file and _is_stale(path):
        os.unlink(path)
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        socket_options.apply(sock, options)
        bind(sock, path)
        ours = os.stat(path) if is_file else None
        if is_file and mode is not None:
            os.chmod(path, mode)  # Before listen(), so that nobody connects meanwhile.
        listen(sock, backlog)
        on_failure.pop_all()

    def remove_file() -> None:
        with contextlib.suppress(FileNotFoundError):
            # A successor may have taken the path while this server drained.
            if ours is not None and os.path.samestat(ours, os.stat(path)) and _is_stale(path):
                os.unlink(path)

    return sock, remove_file


def _is_stale(path: str | bytes) -> bool:
    """Whether this is the file of a socket that has been closed.

    A stream cannot find out: macOS and the BSDs also refuse one when the backlog is full.
    A datagram socket is refused only if nothing is there, and otherwise hears that it is of
    the wrong type. Nor does a live server see it as a client.
    """
    with (
        contextlib.suppress(FileNotFoundError),
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe,
    ):
        return stat.S_ISSOCK(os.stat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED
    return False
