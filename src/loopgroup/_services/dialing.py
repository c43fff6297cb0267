"""Outgoing connections. These run on the loop that will own the channel."""

from __future__ import annotations

import contextlib
import errno
import functools
import socket
import ssl
from collections.abc import Sequence
from typing import Any

import anyio

from .._bridge.waiter import Waiter
from .._channel.channel import Channel, Initializer, core_of, open_channel
from .._errors import duplicate
from .._socket import sockets
from .._socket.connection import Connection
from .._socket.datagram import open_connection
from .._socket.handshake import shake_hands
from .._turn.poller import os_error
from .._turn.turn import Turn
from . import socket_options
from .listeners import Address
from .socket_options import SocketOption

# How long one address has to itself before the next is tried too (RFC 8305).
_HEAD_START = 0.25
_CLOSED = "closed during the TLS handshake"


@functools.cache
def _verifying_context() -> ssl.SSLContext:
    return ssl.create_default_context()


def client_context(tls: ssl.SSLContext | bool | None, name: str | None) -> ssl.SSLContext | None:
    if tls is None or tls is False:
        return None
    context = _verifying_context() if tls is True else tls
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"tls must be True or an ssl.SSLContext, not {type(tls).__name__}")
    if context.protocol == ssl.PROTOCOL_TLS_SERVER:
        raise ValueError("tls is a server's context: use ssl.create_default_context(), or True")
    if context.check_hostname and not name:
        # wrap_bio() would accept this, and then trust a certificate for any name.
        raise ValueError("TLS needs a name to verify: pass server_hostname")
    return context


async def dial(address: Address, options: Sequence[SocketOption]) -> socket.socket:
    family, target = address
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(family))
        sock.setblocking(False)
        socket_options.apply(sock, options)
        # A Unix listener with a full backlog says EAGAIN, and has no event for having room.
        while (code := sock.connect_ex(target)) == errno.EAGAIN and family == socket.AF_UNIX:
            await anyio.sleep(0.01)
        if code == errno.EINPROGRESS:
            await anyio.wait_writable(sock)
            code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, f"cannot connect to {target!r}: {os_error(code).strerror}")
        on_failure.pop_all()
    return sock


async def race(addresses: list[Address], options: Sequence[SocketOption]) -> socket.socket:
    """Try the first IPv6 address, then the first IPv4, then the rest. The first to answer wins."""
    if len(addresses) == 1:
        return await dial(addresses[0], options)
    leaders = [
        address
        for family in (socket.AF_INET6, socket.AF_INET)
        for address in [address for address in addresses if address[0] == family][:1]
    ]
    connected: list[socket.socket] = []
    failures: list[OSError] = []

    async def attempt(address: Address, failed: anyio.Event) -> None:
        try:
            connected.append(await dial(address, options))
        except OSError as error:
            failures.append(error)
            failed.set()
        else:
            attempts.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as attempts:
            for address in dict.fromkeys([*leaders, *addresses]):
                failed = anyio.Event()
                attempts.start_soon(attempt, address, failed)
                with anyio.move_on_after(_HEAD_START):
                    await failed.wait()
        if connected:
            return connected.pop(0)
    finally:
        for loser in connected:
            loser.close()
    summary = "; ".join(str(failure.strerror) for failure in failures)
    raise OSError(failures[0].errno, summary) from ExceptionGroup("every address failed", failures)


async def establish(
    turn: Turn,
    sock: socket.socket,
    initializer: Initializer | None,
    tls: ssl.SSLContext | None,
    server_hostname: str | None,
    handshake_timeout: float,
    messages: bool,
) -> Any:
    """Make `sock` a channel, and return its stream. It is closed if this fails."""
    sockets.claim(sock)
    connection = open_connection(turn, sock)
    try:
        if tls is not None:
            await _shake_hands(connection, tls, server_hostname, handshake_timeout)
    except BaseException:
        connection.abort()
        connection.release_socket()
        raise

    def initialize(channel: Channel) -> None:
        if initializer is not None:
            initializer(channel)
        if not core_of(channel).has_stream:  # So that an early EOF leaves the output open.
            channel.messages() if messages else channel.stream()

    return core_of(open_channel(connection, initialize)).stream()


async def _shake_hands(
    connection: Connection, context: ssl.SSLContext, hostname: str | None, timeout: float
) -> None:
    done = Waiter()
    tls = shake_hands(
        connection, context, done.wake, server_side=False, hostname=hostname, timeout=timeout
    )
    await done.wait()
    if connection.closed:
        raise duplicate(connection.error or ConnectionAbortedError(_CLOSED))
    tls.awaits_acceptance = tls.session.version() == "TLSv1.3" and not tls.has_heard
