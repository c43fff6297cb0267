"""A group's calls for serving."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Literal, TypeAlias, TypedDict, TypeVar, Unpack, overload

import anyio
from anyio.abc import TaskStatus

from .._channel.channel import Channel, Initializer
from .._channel.streams import ByteStream, MessageStream
from .._checks import require_count
from .._loop.event_loop import EventLoop
from .._socket import sockets
from . import listeners
from .options import ServeOptions
from .server import Server
from .server_names import Certificates, ServerTls
from .service import Service
from .socket_options import SocketOption, checked

S = TypeVar("S")
Handler: TypeAlias = Callable[[S], Awaitable[object]]
OnError: TypeAlias = Callable[[BaseException, Channel], object]
ProtocolFactory: TypeAlias = Callable[[], asyncio.BaseProtocol]
UnixPath: TypeAlias = str | bytes | os.PathLike[str]


class ServeKeywords(TypedDict, total=False):
    """The keywords that all the `serve_*` calls take. `serve_tcp` describes them."""

    initializer: Initializer | None
    protocol_factory: ProtocolFactory | None
    tls: ServerTls | None
    proxy_protocol: bool
    handshake_timeout: float
    socket_options: Iterable[SocketOption] | None
    acceptor: Serving | None
    backlog: int | None
    max_connections: int | None
    on_error: OnError | None
    task_status: TaskStatus[Server]


class Serving:
    """The part of `EventLoopGroup` that listens."""

    _loops: tuple[EventLoop, ...]
    _choose: Callable[[], EventLoop]

    @overload
    async def serve_tcp(
        self,
        handler: Handler[ByteStream] | None = None,
        port: int = 0,
        *,
        host: str | None = ...,
        reuse_port: bool = False,
        messages: Literal[False] = False,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_tcp(
        self,
        handler: Handler[MessageStream],
        port: int = 0,
        *,
        host: str | None = ...,
        reuse_port: bool = False,
        messages: Literal[True],
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_tcp(
        self,
        handler: Handler[ByteStream | MessageStream],
        port: int = 0,
        *,
        host: str | None = ...,
        reuse_port: bool = False,
        messages: bool,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    async def serve_tcp(
        self,
        handler: Handler[Any] | None = None,
        port: int = 0,
        *,
        host: str | None = "127.0.0.1",
        initializer: Initializer | None = None,
        messages: bool = False,
        protocol_factory: ProtocolFactory | None = None,
        tls: ServerTls | None = None,
        proxy_protocol: bool = False,
        handshake_timeout: float = 10.0,
        socket_options: Iterable[SocketOption] | None = None,
        acceptor: Serving | None = None,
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
            tls: A server's `ssl.SSLContext`; or a mapping to those from the names that clients
                ask for, such as "a.test", "*.b.test", and None for the rest.
            proxy_protocol: Require a PROXY header, and take the channel's addresses from it.
            handshake_timeout: Seconds that a peer has for that header and the TLS handshake.
            socket_options: `(level, option, value)` for `setsockopt`, on the listener and
                on each connection.
            acceptor: Another group, one of whose loops does the accepting.
            backlog: By default, the system's largest.
            reuse_port: Let other processes listen on the same port.
            max_connections: Past this many, a new connection is closed at once.
            on_error: `on_error(exception, channel)`, a plain function run on the
                connection's loop. That connection closes, and the service goes on.
        """

        async def listen(backlog: int | None, options: ServeOptions) -> list[socket.socket]:
            return await listeners.listen_tcp(
                host, port, backlog, reuse_port, options.socket_options
            )

        await self._serve(
            listen,
            handler=handler,
            initializer=initializer,
            messages=messages,
            protocol_factory=protocol_factory,
            tls=tls,
            proxy_protocol=proxy_protocol,
            handshake_timeout=handshake_timeout,
            socket_options=socket_options,
            acceptor=acceptor,
            backlog=backlog,
            max_connections=max_connections,
            on_error=on_error,
            task_status=task_status,
        )

    @overload
    async def serve_unix(
        self,
        handler: Handler[ByteStream] | None = None,
        path: UnixPath = ...,
        *,
        mode: int | None = None,
        messages: Literal[False] = False,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_unix(
        self,
        handler: Handler[MessageStream],
        path: UnixPath = ...,
        *,
        mode: int | None = None,
        messages: Literal[True],
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_unix(
        self,
        handler: Handler[ByteStream | MessageStream],
        path: UnixPath = ...,
        *,
        mode: int | None = None,
        messages: bool,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    async def serve_unix(
        self,
        handler: Handler[Any] | None = None,
        path: UnixPath | None = None,
        *,
        mode: int | None = None,
        messages: bool = False,
        **options: Unpack[ServeKeywords],
    ) -> None:
        """`serve_tcp` on a Unix socket, whose file gets the permissions `mode`.

        It replaces a socket file that nobody listens on, and removes its own at the end.
        """
        if path is None:
            raise TypeError("serve_unix() needs the path of the socket")

        async def listen(backlog: int | None, options: ServeOptions) -> list[socket.socket]:
            sock, remove_file = listeners.listen_unix(
                os.fspath(path), backlog, mode, options.socket_options
            )
            at_end.callback(remove_file)
            return [sock]

        with contextlib.ExitStack() as at_end:
            await self._serve(listen, handler=handler, messages=messages, **options)

    @overload
    async def serve_socket(
        self,
        handler: Handler[ByteStream] | None = None,
        sock: socket.socket = ...,
        *,
        messages: Literal[False] = False,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_socket(
        self,
        handler: Handler[MessageStream],
        sock: socket.socket = ...,
        *,
        messages: Literal[True],
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    @overload
    async def serve_socket(
        self,
        handler: Handler[ByteStream | MessageStream],
        sock: socket.socket = ...,
        *,
        messages: bool,
        **options: Unpack[ServeKeywords],
    ) -> None: ...
    async def serve_socket(
        self,
        handler: Handler[Any] | None = None,
        sock: socket.socket | None = None,
        *,
        messages: bool = False,
        **options: Unpack[ServeKeywords],
    ) -> None:
        """`serve_tcp` on a bound socket, such as an inherited one. It is closed at the end."""
        if sock is None:
            raise TypeError("serve_socket() needs a bound socket")

        async def listen(backlog: int | None, options: ServeOptions) -> list[socket.socket]:
            listeners.adopt(sock, backlog, options.socket_options)
            return [sock]

        await self._serve(listen, handler=handler, messages=messages, **options)

    async def _serve(
        self,
        listen: Callable[[int | None, ServeOptions], Awaitable[list[socket.socket]]],
        *,
        tls: ServerTls | None = None,
        socket_options: Iterable[SocketOption] | None = None,
        acceptor: Serving | None = None,
        backlog: int | None = None,
        task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
        **for_connections: Any,
    ) -> None:
        options = ServeOptions(
            tls=Certificates(tls) if isinstance(tls, Mapping) else tls,
            socket_options=checked(socket_options),
            **for_connections,
        )
        if acceptor is not None and not isinstance(acceptor, Serving):
            raise TypeError(f"acceptor must be an EventLoopGroup, not {type(acceptor).__name__}")
        if backlog is not None:
            require_count(backlog, "backlog", least=0)
        await anyio.lowlevel.checkpoint_if_cancelled()
        socks = await listen(backlog, options)
        with contextlib.ExitStack() as stack:
            for sock in socks:
                stack.callback(sockets.release, sockets.claim(sock), sock)
                stack.enter_context(sock)
            accepting_loop = (acceptor or self)._choose()
            service = Service(socks, options, self._loops, self._choose, accepting_loop)
            await service.serve(lambda: task_status.started(Server(service)))
