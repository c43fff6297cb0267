"""A group's calls for connecting."""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Literal, TypeAlias, TypedDict, Unpack, overload

import anyio

from .._channel.channel import Channel, Initializer
from .._channel.streams import ByteStream, DatagramStream, MessageStream
from .._checks import require_plain_function, require_seconds
from .._hostnames import to_tls_name
from .._loop.event_loop import EventLoop
from .._loop.registration import discard_channel
from .._loop.this_thread import this_thread
from .._turn.executor import EventExecutor, run_on, turn_of
from . import dialing, listeners
from .socket_options import SocketOption, apply_again, checked

_OpenSocket: TypeAlias = Callable[[Sequence[SocketOption]], Awaitable[socket.socket]]


class ConnectKeywords(TypedDict, total=False):
    """The keywords that both `connect_*` calls take. `connect_tcp` describes them."""

    initializer: Initializer | None
    tls: ssl.SSLContext | bool | None
    server_hostname: str | None
    handshake_timeout: float
    socket_options: Iterable[SocketOption] | None
    loop: EventExecutor | None


class Connecting:
    """The part of `EventLoopGroup` that connects."""

    _loops: tuple[EventLoop, ...]
    _choose: Callable[[], EventLoop]

    @overload
    async def connect_tcp(
        self,
        host: str,
        port: int,
        *,
        messages: Literal[False] = False,
        **options: Unpack[ConnectKeywords],
    ) -> ByteStream: ...
    @overload
    async def connect_tcp(
        self, host: str, port: int, *, messages: Literal[True], **options: Unpack[ConnectKeywords]
    ) -> MessageStream: ...
    @overload
    async def connect_tcp(
        self, host: str, port: int, *, messages: bool, **options: Unpack[ConnectKeywords]
    ) -> ByteStream | MessageStream: ...
    async def connect_tcp(
        self,
        host: str,
        port: int,
        *,
        initializer: Initializer | None = None,
        messages: bool = False,
        tls: ssl.SSLContext | bool | None = None,
        server_hostname: str | None = None,
        handshake_timeout: float = 10.0,
        socket_options: Iterable[SocketOption] | None = None,
        loop: EventExecutor | None = None,
    ) -> ByteStream | MessageStream:
        """Connect, and return the channel's `stream()`.

        Args:
            host: A name or address.
            port: The server's port.
            initializer: `initializer(channel)` runs after any TLS handshake and before the
                first read.
            messages: Return the channel's `messages()` instead.
            tls: A client's `ssl.SSLContext`, or True to trust the system's authorities.
            server_hostname: The name to verify, by default `host`.
            handshake_timeout: Seconds that the server has to finish the TLS handshake.
            socket_options: `(level, option, value)` for `setsockopt`.
            loop: Where the channel goes. By default to the caller's loop, if that is one of
                this group's, or else to the next.
        """

        async def dial(options: Sequence[SocketOption]) -> socket.socket:
            addresses = await listeners.resolve(host, port, socket.SOCK_STREAM)
            return await dialing.race(addresses, options)

        if server_hostname is not None and not tls:
            raise ValueError("server_hostname is the name that TLS verifies: pass tls as well")
        return await self._connect(
            dial,
            messages,
            initializer=initializer,
            tls=tls,
            server_hostname=host if tls and server_hostname is None else server_hostname,
            handshake_timeout=handshake_timeout,
            socket_options=socket_options,
            loop=loop,
        )

    @overload
    async def connect_unix(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        messages: Literal[False] = False,
        **options: Unpack[ConnectKeywords],
    ) -> ByteStream: ...
    @overload
    async def connect_unix(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        messages: Literal[True],
        **options: Unpack[ConnectKeywords],
    ) -> MessageStream: ...
    @overload
    async def connect_unix(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        messages: bool,
        **options: Unpack[ConnectKeywords],
    ) -> ByteStream | MessageStream: ...
    async def connect_unix(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        messages: bool = False,
        **options: Unpack[ConnectKeywords],
    ) -> ByteStream | MessageStream:
        """`connect_tcp` to a Unix socket."""

        async def dial(options: Sequence[SocketOption]) -> socket.socket:
            return await dialing.dial((socket.AF_UNIX, os.fspath(path)), options)

        return await self._connect(dial, messages, **options)

    async def open_udp(
        self,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        initializer: Initializer | None = None,
        reuse_port: bool = False,
        socket_options: Iterable[SocketOption] | None = None,
        loop: EventExecutor | None = None,
    ) -> DatagramStream:
        """Bind a UDP socket, and return its `messages()`, which is an `anyio.abc.UDPSocket`."""

        async def bind(options: Sequence[SocketOption]) -> socket.socket:
            addresses = await listeners.resolve(host, port, socket.SOCK_DGRAM, socket.AI_PASSIVE)
            return listeners.bind_ip(addresses[0], socket.SOCK_DGRAM, reuse_port, options)

        stream = await self._connect(
            bind, True, initializer=initializer, socket_options=socket_options, loop=loop
        )
        assert isinstance(stream, DatagramStream)
        return stream

    async def _connect(
        self,
        open_socket: _OpenSocket,
        messages: bool,
        *,
        initializer: Initializer | None = None,
        tls: ssl.SSLContext | bool | None = None,
        server_hostname: str | None = None,
        handshake_timeout: float = 10.0,
        socket_options: Iterable[SocketOption] | None = None,
        loop: EventExecutor | None = None,
    ) -> ByteStream | MessageStream:
        if initializer is not None:
            require_plain_function(initializer, "initializer")
        require_seconds(handshake_timeout, "handshake_timeout", allow_zero=False)
        if loop is not None and not isinstance(loop, EventLoop):
            raise TypeError(f"loop must be an EventLoop, such as group.next(), not {loop!r}")
        options = checked(socket_options)
        name = None if server_hostname is None else to_tls_name(server_hostname)
        context = dialing.client_context(tls, name)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if loop is None:
            loop = next((own for own in self._loops if own is this_thread.loop), None)
        turn = turn_of(loop or self._choose())

        async def connect() -> object:
            sock = await open_socket(options)

            def initialize(channel: Channel) -> None:
                apply_again(sock, options)
                if initializer is not None:
                    initializer(channel)

            return await dialing.establish(
                turn, sock, initialize, context, name, handshake_timeout, messages
            )

        stream: ByteStream | MessageStream = await run_on(
            turn, connect, (), discard=lambda unwanted: discard_channel(unwanted.channel)
        )
        return stream
