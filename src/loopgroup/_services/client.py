"""One accepted connection, from its handshake to the end of its handler."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextvars import Context
from dataclasses import dataclass
from typing import Any, Protocol

import outcome

from .._channel import claims
from .._channel.blame import is_peers_doing
from .._channel.channel import Channel
from .._channel.opening import Initializer, open_connection
from .._channel.tls import TlsLayer
from .._checks import require_function, require_plain_function, require_seconds
from .._errors import PeerError, logger
from .._loop.event_loop import EventLoop
from .._turn.job import Job
from .._turn.jobs import Room


@dataclass(frozen=True)
class Recipe:
    """What a service does with each connection."""

    handler: Callable[[Any], object] | None
    initializer: Initializer | None
    messages: bool
    protocol_factory: Callable[[], asyncio.BaseProtocol] | None
    tls: ssl.SSLContext | None
    handshake_timeout: float
    on_error: Callable[[BaseException, Channel], object] | None

    def __post_init__(self) -> None:
        if self.handler is not None:
            require_function(self.handler, "handler")
        for name in ("initializer", "protocol_factory", "on_error"):
            if getattr(self, name) is not None:
                require_plain_function(getattr(self, name), name)
        uses_channel = self.handler is not None or self.initializer is not None
        if uses_channel == (self.protocol_factory is not None):
            raise ValueError("pass a handler, an initializer or both; or else a protocol_factory")
        if self.messages and self.handler is None:
            raise ValueError("messages=True chooses what the handler gets: pass a handler")
        if self.tls is not None:
            if not isinstance(self.tls, ssl.SSLContext):
                raise TypeError(f"tls must be an ssl.SSLContext, not {type(self.tls).__name__}")
            if self.tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
                raise ValueError(
                    "tls is a client's context: make a server's, with "
                    "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain()"
                )
        require_seconds(self.handshake_timeout, "handshake_timeout", allow_zero=False)


class Owner(Protocol):
    _recipe: Recipe
    _context: Context
    _is_draining: bool
    _is_cutting: bool

    def _fail(self, error: BaseException) -> None: ...

    def _forget(self, client: Client) -> None: ...

    def _count_error(self, by_peer: bool) -> None: ...


class Client:
    """Its own loop's thread only, except that any thread may call cut() and drain().

    The two flags of blame are only ever set to true, also by a loop that the channel has
    moved to, and are read once everything has ended.
    """

    __slots__ = (
        "_address",
        "_channel",
        "_connection",
        "_handler",
        "_is_our_fault",
        "_loop",
        "_owner",
        "_parts",
        "_peer_failed",
        "_sock",
    )

    def __init__(self, owner: Owner, loop: EventLoop, sock: socket.socket, address: Any) -> None:
        self._address = address  # After a reset, the socket no longer knows it.
        self._owner = owner
        self._loop = loop
        self._sock = sock
        self._connection: Any = None
        self._channel: Channel | None = None
        self._handler: Job | None = None
        self._peer_failed = self._is_our_fault = False
        self._parts = 1  # Unfinished: the set-up, the connection, the handler.

    def place(self) -> None:
        """From the acceptor's thread. As a job, it counts towards the loop's load at once."""
        job = Job(self._loop._turn.jobs, self._open, (), Context())
        job.on_end = self._placed
        job.queue.offer(job, Room.EXEMPT)

    def cut(self) -> None:
        self._loop._turn.jobs.run_errand(self._cut)

    def drain(self) -> None:
        self._loop._turn.jobs.run_errand(self._drain)

    def _cut(self) -> None:
        if self._handler is not None:
            self._handler.request_cancel()  # Its clean-up may still send; then it aborts.
        elif self._channel is not None:
            self._channel.abort()
        elif self._connection is not None:
            self._connection.abort()

    def _drain(self) -> None:
        if self._channel is not None:
            self._channel._on_loop(self._channel._announce_draining)

    def _open(self) -> None:
        recipe = self._owner._recipe
        if self._owner._is_cutting:
            return
        claims.claim(self._sock)
        connection = self._connection = open_connection(self._loop._turn, self._sock)
        self._parts += 1
        if recipe.tls is None:
            return self._serve(None)

        def on_handshake(error: BaseException | None) -> None:
            if error is None:
                return self._serve(tls)
            logger.debug("a TLS handshake failed: %r", error)
            self.connection_ended()

        try:
            tls = TlsLayer(connection, recipe.tls, None, server_side=True, on_ready=on_handshake)
        except BaseException:
            connection.abort()
            self._parts -= 1  # It has no face to report its end.
            raise
        tls.shake_hands(recipe.handshake_timeout)

    def _placed(self, job: Job) -> None:
        if self._connection is None:
            self._sock.close()
        if isinstance(job.ending, outcome.Error):
            self._owner._fail(job.ending.error)
        self._part_ended()

    def _serve(self, tls: TlsLayer | None) -> None:
        recipe, context = self._owner._recipe, self._owner._context.copy()
        channel = self._channel = Channel(self._connection, tls)
        channel._service = self
        if channel._remote is None:
            channel._remote = self._address
        self._address = None
        try:
            if recipe.protocol_factory is not None:
                self._serve_protocol(channel, recipe.protocol_factory, context)
                return
            if recipe.handler is not None:
                stream = channel.messages() if recipe.messages else channel.stream()
            face = context.run(channel._start, recipe.initializer)
        except BaseException as error:
            self.blame(error)
            channel.abort()
            return
        if self._owner._is_draining:
            channel._announce_draining()
        if recipe.handler is None:
            face.limits_backlog = True
            return
        jobs = self._loop._turn.jobs
        self._parts += 1
        self._handler = Job(jobs, recipe.handler, (stream,), context)
        self._handler.on_end = self._handler_ended
        jobs.offer_sequel(self._handler)

    def _serve_protocol(
        self, channel: Channel, factory: Callable[[], asyncio.BaseProtocol], context: Context
    ) -> None:
        try:
            protocol = context.run(factory)
        except BaseException:
            channel._start(None)  # So that something hears of the close.
            raise
        aio, extra = self._loop._thread.aio, {"peername": channel.remote_address}
        transport = aio.make_transport(self._connection, protocol, channel._tls, extra, context)
        transport.watch(lambda: channel._closed(self._connection.error), self.blame)
        transport.start()

    def _handler_ended(self, job: Job) -> None:
        # A job that is withdrawn ends on the thread that withdrew it.
        if not self._loop.in_loop() and job.queue.run_errand(self._handler_ended, job):
            return
        channel, ending = self._channel, job.take_ending()
        assert channel is not None
        self._handler = None
        if isinstance(ending, outcome.Error):
            self.blame(ending.error)
        if ending is None or self._owner._is_cutting:
            channel.abort()
        else:
            channel.flush()
            channel._request_close()
        self._part_ended()

    def blame(self, error: BaseException) -> None:
        channel, owner = self._channel, self._owner
        assert channel is not None
        ours: BaseException | None = error
        if isinstance(error, BaseExceptionGroup):
            ours = error.split(lambda leaf: is_peers_doing(channel, leaf))[1]
        elif is_peers_doing(channel, error):
            ours = None
        if ours is None:
            logger.debug("%r ended by its peer: %r", channel, error)
            self._peer_failed = True
            return
        self._is_our_fault = True
        owner._count_error(by_peer=False)
        if owner._recipe.on_error is None:
            owner._fail(ours)
        else:
            try:
                owner._recipe.on_error(ours, channel)
            except BaseException as another:
                owner._fail(another)

    def connection_ended(self) -> None:
        claims.release(self._connection.fd, self._sock)
        if self._loop.in_loop() or not self._loop._turn.jobs.run_errand(self._part_ended):
            self._part_ended()  # Otherwise the channel has moved, and this goes back.

    def _part_ended(self) -> None:
        self._parts -= 1
        if not self._parts:
            error = self._connection and self._connection.error
            by_peer = self._peer_failed or isinstance(error, OSError | PeerError)
            if by_peer and not self._is_our_fault:
                self._owner._count_error(by_peer=True)
            self._channel = self._connection = None
            self._owner._forget(self)
