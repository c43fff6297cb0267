"""Small things that are asked of a socket, or done to it once in its life."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import select
import socket
import ssl
import struct
import sys
import termios
from collections.abc import Callable
from typing import Any

from .._compat.socket import accept_descriptor
from .._selectors.contract import Addresses, Selector
from .._selectors.portable import receive_once

_SIOCOUTQNSD = 0x894B
_DISCARDED_READS = 128
DISCARD_SIZE = 32 * 1024
# socket.socket turns these two into enums, which costs more than most system calls.
_family_of: Callable[[socket.socket], int] = vars(socket.SocketType)["family"].__get__
_type_of: Callable[[socket.socket], int] = vars(socket.SocketType)["type"].__get__
_RESET = struct.pack("ii", 1, 0)  # As SO_LINGER.
_STOCK_ACCEPT = socket.socket.accept
_IP = frozenset({int(socket.AF_INET), int(socket.AF_INET6)})
_NONBLOCK = int(getattr(socket, "SOCK_NONBLOCK", 0))
# By descriptor. Any thread, through single calls of the dict's own, which are atomic.
_claims: dict[int, tuple[socket.socket]] = {}


def family_of(sock: Any) -> int:
    """asyncio takes anything that acts as a socket, such as gunicorn's wrappers."""
    return _family_of(sock) if issubclass(type(sock), socket.socket) else int(sock.family)


def type_of(sock: Any) -> int:
    return _type_of(sock) if issubclass(type(sock), socket.socket) else int(sock.type)


def claim(sock: socket.socket) -> int:
    """Note that a channel or service has it, so that none gets two. Return its number."""
    fd, entry = sock.fileno(), (sock,)
    owner = _claims.setdefault(fd, entry)
    if owner is not entry:
        if owner[0].fileno() == fd:
            raise ValueError(
                "this socket is already registered: use its channel, with move_to() to "
                "change its loop or detach() to take it back"
            )
        _claims[fd] = entry  # The last owner's was closed behind its back.
    return fd


def release(fd: int, sock: socket.socket) -> None:
    """Call it before closing, while nobody else can have that number."""
    owner = _claims.get(fd)
    if owner is not None and owner[0] is sock:
        _claims.pop(fd, None)


def require_open(sock: object) -> None:
    if isinstance(sock, ssl.SSLSocket):
        raise TypeError("an SSLSocket cannot be used: pass the plain socket, and use `tls=`")
    if not isinstance(sock, socket.socket):
        raise TypeError(f"expected a socket.socket, not {type(sock).__name__}")
    if sock.fileno() < 0:
        raise ValueError("this socket is closed: pass an open one")


def accept(listener: Any, selector: Selector | None) -> tuple[socket.socket, Addresses] | None:
    """The next connection, if any, as prepare() leaves it. Pass the calling thread's selector."""
    try:
        if getattr(type(listener), "accept", None) is not _STOCK_ACCEPT:
            sock, remote = listener.accept()
            return sock, prepare(sock, remote)
        family, kind = _family_of(listener), _type_of(listener)
        if family in _IP and selector is not None and selector.accept is not None:
            taken = selector.accept(listener.fileno())
            if taken is None:
                return None
            return socket.socket(family, kind | _NONBLOCK, listener.proto, taken[0]), taken[1]
        fd, remote = accept_descriptor(listener)
    except BlockingIOError:
        return None
    sock = socket.socket(family, kind, listener.proto, fd)
    return sock, prepare(sock, remote)


def prepare(sock: socket.socket, remote: Any = None) -> Addresses:
    """Make a stream socket ready for a loop."""
    sock.setblocking(False)
    if family_of(sock) in _IP:
        try:  # Writes are gathered by flush() and by the turn, so Nagle could only add delay.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        except OSError:
            pass
    return addresses_of(sock, remote)


def addresses_of(sock: socket.socket, remote: Any = None) -> Addresses:
    """Pass `remote` if accept() gave it: after a reset, the socket no longer knows it."""
    local = None
    try:
        local = interned(sock.getsockname())
        if remote is None:
            remote = sock.getpeername()
    except OSError:
        pass
    if isinstance(remote, tuple):
        remote = (interned(remote[0]), *remote[1:])
    return local, remote


@functools.lru_cache(maxsize=64)
def interned(value: Any) -> Any:
    """Connections repeat their local address, a proxy's, and their ciphers. One copy will do."""
    return value


def as_pair(address: tuple[Any, ...]) -> tuple[str, int]:
    """An IP address as anyio gives it, with any IPv6 scope inside the host."""
    host, port, *ipv6 = address
    return (f"{host.partition('%')[0]}%{ipv6[1]}" if ipv6 and ipv6[1] else host), port


def unacknowledged(sock: socket.socket) -> int:
    """How much the kernel still holds for the peer; 0 on a system that does not say."""
    try:
        count: int = struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0]
    except (OSError, ValueError):
        return 0
    return count


def untransmitted(sock: socket.socket) -> int:
    """How much waits for the peer to make room. A delayed ACK alone does not change it."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, ValueError):  # Only TCP tells the two apart.
            count: int = struct.unpack("i", fcntl.ioctl(sock, _SIOCOUTQNSD, bytes(4)))[0]
            return count
    return unacknowledged(sock)


def send_eof(sock: socket.socket) -> None:
    try:
        sock.shutdown(socket.SHUT_WR)
    except OSError:
        pass  # The peer has gone, which reading will report.


def reset_on_close(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET)


def resets_on_close(sock: socket.socket) -> bool:
    try:
        return sock.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, len(_RESET)) == _RESET
    except OSError:
        return False


def peek(sock: socket.socket) -> bytes | None:
    """The next byte that waits in the kernel; empty at EOF."""
    try:
        return sock.recv(1, socket.MSG_PEEK)
    except OSError:
        return None


def has_eof(sock: socket.socket) -> bool:
    """Whether the peer's EOF has reached the kernel, even behind unread bytes."""
    poll = select.poll()
    poll.register(sock, getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poll.poll(0))


def drain(sock: socket.socket) -> None:
    """Closing a socket with unread bytes resets it, and loses what it has yet to send."""
    for _ in range(_DISCARDED_READS):
        data = receive_once(sock, DISCARD_SIZE)
        if not isinstance(data, bytes) or len(data) < DISCARD_SIZE:
            break
