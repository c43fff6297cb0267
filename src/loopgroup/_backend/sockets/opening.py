"""The backend's methods that make a socket, or wrap one. anyio has looked up any names."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from ..._socket.sockets import prepare
from ..._tasks.checkpoints import checkpoint, checkpoint_if_cancelled, sleep
from .datagrams import (
    ConnectedUDPSocket,
    ConnectedUNIXDatagramSocket,
    UDPSocket,
    UNIXDatagramSocket,
)
from .listeners import TCPSocketListener, UNIXSocketListener
from .tcp import SocketStream
from .unix import UNIXSocketStream

T = TypeVar("T")

# Seconds between tries to connect to a Unix listener whose backlog is full.
_FIRST_RETRY_DELAY, _LONGEST_RETRY_DELAY = 0.001, 0.05


async def connect_tcp(host: str, port: int, local_address: Any = None) -> SocketStream:
    await checkpoint_if_cancelled()
    loop = asyncio.get_running_loop()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with _closed_on_error(socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)) as sock:
        if local_address is not None:
            _bind(sock, local_address)
        await loop.sock_connect(sock, (host, port))
        return SocketStream(loop, sock, prepare(sock))


async def connect_unix(path: str | bytes, kind: socket.SocketKind) -> UNIXSocketStream:
    await checkpoint()
    delay = _FIRST_RETRY_DELAY
    with _closed_on_error(socket.socket(socket.AF_UNIX, kind)) as sock:
        while True:
            with contextlib.suppress(BlockingIOError):
                sock.connect(path)
                return UNIXSocketStream(sock)
            await sleep(delay)  # The kernel does not announce room in a backlog.
            delay = min(2 * delay, _LONGEST_RETRY_DELAY)


async def create_udp_socket(
    family: socket.AddressFamily, local_address: Any, remote_address: Any, reuse_port: bool
) -> UDPSocket | ConnectedUDPSocket:
    await checkpoint()
    with _closed_on_error(socket.socket(family, socket.SOCK_DGRAM, socket.IPPROTO_UDP)) as sock:
        if reuse_port:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
        if local_address is not None:
            _bind(sock, local_address)
        if remote_address is None:
            return UDPSocket(sock)
        sock.connect(_with_scope(sock, remote_address))
        return ConnectedUDPSocket(sock)


async def create_unix_datagram_socket(
    raw_socket: socket.socket, remote_path: str | bytes | None
) -> UNIXDatagramSocket | ConnectedUNIXDatagramSocket:
    with _closed_on_error(raw_socket):
        await checkpoint()
        if not remote_path:
            return UNIXDatagramSocket(raw_socket)
        raw_socket.connect(remote_path)
        return ConnectedUNIXDatagramSocket(raw_socket)


async def wrap_stream_socket(sock: socket.socket) -> SocketStream:
    loop: Any = asyncio.get_running_loop()
    loop.check_has_no_transport(sock)
    return SocketStream(loop, sock, prepare(sock), is_borrowed=True)


async def wrap_listener_socket(sock: socket.socket) -> TCPSocketListener | UNIXSocketListener:
    return UNIXSocketListener(sock) if sock.family == socket.AF_UNIX else TCPSocketListener(sock)


def wrapping_in(kind: Callable[[socket.socket], T]) -> Callable[[socket.socket], Awaitable[T]]:
    async def wrap(sock: socket.socket) -> T:
        return kind(sock)

    return wrap


@contextlib.contextmanager
def _closed_on_error(sock: socket.socket) -> Iterator[socket.socket]:
    try:
        sock.setblocking(False)
        yield sock
    except BaseException:
        sock.close()
        raise


def _bind(sock: socket.socket, address: Any) -> None:
    try:
        sock.bind(_with_scope(sock, address))
    except OSError as error:
        error.add_note(f"while binding to {address!r}")
        raise


def _with_scope(sock: socket.socket, address: Any) -> Any:
    """anyio puts an IPv6 scope inside the host, where `bind` and `connect` would ignore it."""
    if "%" not in address[0]:
        return address
    host, port = address
    return socket.getaddrinfo(host, port, sock.family, flags=socket.AI_NUMERICHOST)[0][-1]
