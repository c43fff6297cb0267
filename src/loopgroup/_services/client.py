"""One accepted connection, from its handshake to the end of its handler."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextvars import Context
from typing import Any, Protocol

import outcome

from .._channel import claims
from .._channel.blame import is_peers_doing
from .._channel.channel import Channel
from .._channel.opening import open_connection
from .._channel.tls import TlsLayer
from .._errors import PeerError, logger
from .._loop.event_loop import EventLoop, thread_of
from .._turn.executor import turn_of
from .._turn.job import Job
from .options import ServeOptions


class Owner(Protocol):
    options: ServeOptions
    context: Context
    is_draining: bool
    is_cutting: bool

    def fail(self, error: BaseException) -> None: ...

    def forget(self, client: Client) -> None: ...

    def count_error(self, by_peer: bool) -> None: ...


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

    def open(self) -> None:
        try:
            self._open()
        finally:
            if self._connection is None:
                self._sock.close()
            self._part_ended()

    def cut(self) -> None:
        turn_of(self._loop).jobs.post(self._cut)

    def drain(self) -> None:
        turn_of(self._loop).jobs.post(self._drain)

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
        options = self._owner.options
        if self._owner.is_cutting:
            return
        claims.claim(self._sock)
        connection = self._connection = open_connection(turn_of(self._loop), self._sock)
        self._parts += 1
        if options.tls is None:
            return self._serve(None)

        def on_handshake(error: BaseException | None) -> None:
            if error is None:
                return self._serve(tls)
            logger.debug("a TLS handshake failed: %r", error)
            self.connection_ended()

        try:
            tls = TlsLayer(connection, options.tls, None, server_side=True, on_ready=on_handshake)
        except BaseException:
            connection.abort()
            self._parts -= 1  # It has no face to report its end.
            raise
        tls.shake_hands(options.handshake_timeout)

    def _serve(self, tls: TlsLayer | None) -> None:
        options, context = self._owner.options, self._owner.context.copy()
        channel = self._channel = Channel(self._connection, tls)
        channel._service = self
        if channel._remote is None:
            channel._remote = self._address
        self._address = None
        try:
            if options.protocol_factory is not None:
                self._serve_protocol(channel, options.protocol_factory, context)
                return
            if options.handler is not None:
                stream = channel.messages() if options.messages else channel.stream()
            face = context.run(channel._start, options.initializer)
        except BaseException as error:
            self.blame(error)
            channel.abort()
            return
        if self._owner.is_draining:
            channel._announce_draining()
        if options.handler is None:
            face.limits_backlog = True
            return
        jobs = turn_of(self._loop).jobs
        self._parts += 1
        self._handler = Job(jobs, options.handler, (stream,), context)
        self._handler.on_end = self._handler_ended
        jobs.offer_continuation(self._handler)

    def _serve_protocol(
        self, channel: Channel, factory: Callable[[], asyncio.BaseProtocol], context: Context
    ) -> None:
        try:
            protocol = context.run(factory)
        except BaseException:
            channel._start(None)  # So that something hears of the close.
            raise
        aio, extra = thread_of(self._loop).aio, {"peername": channel.remote_address}
        transport = aio.make_transport(self._connection, protocol, channel._tls, extra, context)
        transport.watch(lambda: channel._closed(self._connection.error), self.blame)
        transport.start()

    def _handler_ended(self, job: Job) -> None:
        # A job that is withdrawn ends on the thread that withdrew it.
        if not self._loop.in_loop() and turn_of(self._loop).jobs.post(self._handler_ended, job):
            return
        channel, ending = self._channel, job.take_ending()
        assert channel is not None
        self._handler = None
        if isinstance(ending, outcome.Error):
            self.blame(ending.error)
        if ending is None or self._owner.is_cutting:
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
        owner.count_error(by_peer=False)
        if owner.options.on_error is None:
            owner.fail(ours)
        else:
            try:
                owner.options.on_error(ours, channel)
            except BaseException as another:
                owner.fail(another)

    def connection_ended(self) -> None:
        claims.release(self._connection.fd, self._sock)
        if self._loop.in_loop() or not turn_of(self._loop).jobs.post(self._part_ended):
            self._part_ended()  # Otherwise the channel has moved, and this goes back.

    def _part_ended(self) -> None:
        self._parts -= 1
        if not self._parts:
            error = self._connection and self._connection.error
            by_peer = self._peer_failed or isinstance(error, OSError | PeerError)
            if by_peer and not self._is_our_fault:
                self._owner.count_error(by_peer=True)
            self._channel = self._connection = None
            self._owner.forget(self)
