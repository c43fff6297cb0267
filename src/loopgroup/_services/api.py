"""A group's calls for serving and connecting."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from anyio.abc import TaskStatus

from .._channel import claims
from .._channel.channel import Channel
from .._channel.opening import Initializer
from .._channel.streams import DatagramStream
from .._checks import require_count, require_plain_function, require_seconds
from .._loop.event_loop import EventLoop
from .._loop.registration import discard_channel
from .._loop.this_thread import this_thread
from .._turn.executor import EventExecutor, run_on, turn_of
from . import dialing, listeners
from .options import ServeOptions
from .server import Server
from .service import Service

Handler = Callable[[Any], Awaitable[object]]
OnError = Callable[[BaseException, Channel], object]
ProtocolFactory = Callable[[], asyncio.BaseProtocol]


class Services:
    """The part of `EventLoopGroup` that listens and connects."""

    _loops: tuple[EventLoop, ...]
    _choose: Callable[[], EventLoop]

    async def serve_tcp(
        self,
        handler: Handler | None = None,
        port: int = 0,
        *,
        host: str | None = "127.0.0.1",
        initializer: Initializer | None = None,
        messages: bool = False,
        protocol_factory: ProtocolFactory | None = None,
        tls: ssl.SSLContext | None = None,
        handshake_timeout: float = 10.0,
        acceptor: Services | None = None,
        backlog: int | None = None,
        reuse_port: bool = False,
        max_connections: int | None = None,
        on_error: OnError | None = None,
        task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Report a `Server` through `task_status`, and serve until cancelled or drained.

        Cancelling it cancels the handlers and waits for them. What a peer causes ends its
        own connection. Any other exception ends the service, and is raised here in an
        `ExceptionGroup`, unless `on_error` takes it.

        Args:
            handler: `await handler(stream)` runs on each connection's loop, and the stream
                is closed after it.
            port: 0 picks a free one; see `Server.port`.
            host: A name or address. None is every interface.
            initializer: `initializer(channel)` runs after any TLS handshake and before the
                first read.
            messages: Give the handler `channel.messages()`, not `channel.stream()`.
            protocol_factory: Serve an asyncio protocol, with no handler or initializer.
            tls: A server's `ssl.SSLContext`.
            handshake_timeout: Seconds that a peer has to finish the TLS handshake.
            acceptor: Another group, one of whose loops does the accepting.
            backlog: By default, the system's largest.
            reuse_port: Let other processes listen on the same port.
            max_connections: Past this many, a new connection is closed at once.
            on_error: `on_error(exception, channel)`, a plain function run on the
                connection's loop. That connection closes, and the service goes on.
        """
        options = ServeOptions(
            handler=handler,
            initializer=initializer,
            messages=messages,
            protocol_factory=protocol_factory,
            tls=tls,
            handshake_timeout=handshake_timeout,
            max_connections=max_connections,
            on_error=on_error,
        )
        await _check_options(backlog, acceptor)
        socks = await listeners.listen_tcp(host, port, backlog, reuse_port)
        await self._serve(socks, options, acceptor, task_status)

    async def serve_unix(
        self,
        handler: Handler | None = None,
        path: str | bytes | os.PathLike[str] | None = None,
        *,
        mode: int | None = None,
        initializer: Initializer | None = None,
        messages: bool = False,
        protocol_factory: ProtocolFactory | None = None,
        tls: ssl.SSLContext | None = None,
        handshake_timeout: float = 10.0,
        acceptor: Services | None = None,
        backlog: int | None = None,
        max_connections: int | None = None,
        on_error: OnError | None = None,
        task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """`serve_tcp` on a Unix socket, whose file gets the permissions `mode`.

        It replaces a socket file that nobody listens on, and removes its own at the end.
        """
        if path is None:
            raise TypeError("serve_unix() needs the path of the socket")
        options = ServeOptions(
            handler=handler,
            initializer=initializer,
            messages=messages,
            protocol_factory=protocol_factory,
            tls=tls,
            handshake_timeout=handshake_timeout,
            max_connections=max_connections,
            on_error=on_error,
        )
        await _check_options(backlog, acceptor)
        sock, remove_file = listeners.listen_unix(os.fspath(path), backlog, mode)
        try:
            await self._serve([sock], options, acceptor, task_status)
        finally:
            remove_file()

    async def serve_socket(
        self,
        handler: Handler | None = None,
        sock: socket.socket | None = None,
        *,
        initializer: Initializer | None = None,
        messages: bool = False,
        protocol_factory: ProtocolFactory | None = None,
        tls: ssl.SSLContext | None = None,
        handshake_timeout: float = 10.0,
        acceptor: Services | None = None,
        backlog: int | None = None,
        max_connections: int | None = None,
        on_error: OnError | None = None,
        task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """`serve_tcp` on a bound socket, such as an inherited one. It is closed at the end."""
        claims.require_open_socket(sock)
        assert sock is not None
        options = ServeOptions(
            handler=handler,
            initializer=initializer,
            messages=messages,
            protocol_factory=protocol_factory,
            tls=tls,
            handshake_timeout=handshake_timeout,
            max_connections=max_connections,
            on_error=on_error,
        )
        address = sock.getsockname()
        if sock.type != socket.SOCK_STREAM or not address or address[1:2] == (0,):
            raise ValueError("serve_socket() needs a stream socket that is bound to an address")
        await _check_options(backlog, acceptor)
        if backlog is not None or not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listeners.listen(sock, backlog)
        await self._serve([sock], options, acceptor, task_status)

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
        loop: EventExecutor | None = None,
    ) -> Any:
        """Connect, and return the channel's `stream()`, or with `messages` its `messages()`.

        The channel goes to `loop`; or else to the caller's, if that is one of this group's;
        or else to the next. `tls=True` verifies the server against the system's
        authorities. `server_hostname` is the name to verify, by default `host`.
        """

        async def dial() -> socket.socket:
            return await dialing.race(await listeners.resolve(host, port, socket.SOCK_STREAM))

        if server_hostname is not None and not tls:
            raise ValueError("server_hostname is the name that TLS verifies: pass tls as well")
        name = host if server_hostname is None else server_hostname
        return await self._connect(dial, initializer, messages, tls, name, handshake_timeout, loop)

    async def connect_unix(
        self,
        path: str | bytes | os.PathLike[str],
        *,
        initializer: Initializer | None = None,
        messages: bool = False,
        tls: ssl.SSLContext | bool | None = None,
        server_hostname: str | None = None,
        handshake_timeout: float = 10.0,
        loop: EventExecutor | None = None,
    ) -> Any:
        """`connect_tcp` to a Unix socket."""

        async def dial() -> socket.socket:
            return await dialing.dial((socket.AF_UNIX, os.fspath(path)))

        return await self._connect(
            dial, initializer, messages, tls, server_hostname, handshake_timeout, loop
        )

    async def open_udp(
        self,
        port: int = 0,
        *,
        host: str = "127.0.0.1",
        initializer: Initializer | None = None,
        reuse_port: bool = False,
        loop: EventExecutor | None = None,
    ) -> DatagramStream:
        """Bind a UDP socket, and return its `messages()`, which is an `anyio.abc.UDPSocket`."""

        async def bind() -> socket.socket:
            addresses = await listeners.resolve(host, port, socket.SOCK_DGRAM, socket.AI_PASSIVE)
            return listeners.bind_ip(addresses[0], socket.SOCK_DGRAM, reuse_port)

        stream: DatagramStream = await self._connect(bind, initializer, True, None, None, 1, loop)
        return stream

    async def _serve(
        self,
        socks: list[socket.socket],
        options: ServeOptions,
        acceptor: Services | None,
        task_status: TaskStatus[Server],
    ) -> None:
        with contextlib.ExitStack() as stack:
            for sock in socks:
                stack.callback(claims.release, claims.claim(sock), sock)
                stack.enter_context(sock)
            accepting_loop = (acceptor or self)._choose()
            service = Service(socks, options, self._choose, accepting_loop)
            await service.serve(self._loops, lambda: task_status.started(Server(service)))

    async def _connect(
        self,
        open_socket: Callable[[], Awaitable[socket.socket]],
        initializer: Initializer | None,
        messages: bool,
        tls: ssl.SSLContext | bool | None,
        server_hostname: str | None,
        handshake_timeout: float,
        loop: EventExecutor | None,
    ) -> Any:
        if initializer is not None:
            require_plain_function(initializer, "initializer")
        require_seconds(handshake_timeout, "handshake_timeout", allow_zero=False)
        if loop is not None and not isinstance(loop, EventLoop):
            raise TypeError(f"loop must be an EventLoop, such as group.next(), not {loop!r}")
        context = dialing.client_context(tls, server_hostname)
        await anyio.lowlevel.checkpoint_if_cancelled()
        if loop is None:
            loop = next((own for own in self._loops if own is this_thread.loop), None)
        turn = turn_of(loop or self._choose())

        async def connect() -> Any:
            sock = await open_socket()
            return await dialing.establish(
                turn, sock, initializer, context, server_hostname, handshake_timeout, messages
            )

        return await run_on(turn, connect, (), discard=lambda s: discard_channel(s.channel))


async def _check_options(backlog: int | None, acceptor: Services | None) -> None:
    if acceptor is not None and not isinstance(acceptor, Services):
        raise TypeError(f"acceptor must be an EventLoopGroup, not {type(acceptor).__name__}")
    if backlog is not None:
        require_count(backlog, "backlog", least=0)
    await anyio.lowlevel.checkpoint_if_cancelled()
