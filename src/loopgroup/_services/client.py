"""One accepted connection, from its handshake to the end of its handler."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from contextvars import Context
from typing import Protocol

import outcome

from .._channel import claims
from .._channel.blame import is_peers_doing
from .._channel.channel import Channel
from .._channel.core import Core
from .._errors import PeerError, logger
from .._loop.event_loop import EventLoop, thread_of
from .._selectors.contract import Addresses
from .._socket.connection import Connection
from .._socket.handshake import shake_hands
from .._socket.receiver import Receiver
from .._turn.executor import turn_of
from .._turn.job import Job
from .options import ServeOptions
from .preamble import Preamble
from .server_names import Certificates
from .socket_options import apply_again

# A served pipeline that keeps answering a peer that never reads stops reading here.
_BACKLOG_LIMIT = 16 * 1024 * 1024


class Owner(Protocol):
    options: ServeOptions
    context: Context
    is_draining: bool
    is_cutting: bool

    def fail(self, error: BaseException) -> None: ...

    def forget(self, client: Client, peer_failed: bool) -> None: ...

    def count_handler_error(self) -> None: ...


class _Opening(Receiver):
    """A connection's receiver until it is served."""

    __slots__ = ("_client",)

    def __init__(self, client: Client) -> None:
        self._client = client

    def on_closed(self, error: BaseException | None) -> None:
        logger.debug("a connection ended before it was served: %r", error)
        self._client.release_connection()


class Client:
    """Its own loop's thread only, except that any thread may call cut() and drain().

    The two flags of blame are only ever set to true, also by a loop that the channel has
    moved to, and are read once everything has ended.
    """

    __slots__ = (
        *("_connection", "_core", "_fd", "_handler", "_is_our_fault", "_loop"),
        *("_owner", "_parts", "_peer_failed", "_sock"),
    )

    _connection: Connection

    def __init__(self, owner: Owner, loop: EventLoop, sock: socket.socket) -> None:
        self._owner = owner
        self._loop = loop
        self._sock = sock
        self._fd = -1  # Until there is a connection.
        self._core: Core | None = None  # A protocol has one only if on_error needs its channel.
        self._handler: Job | None = None
        self._peer_failed = self._is_our_fault = False
        self._parts = 1  # Unfinished: the set-up, the connection, the handler.

    # ---- Opening: a connection, any preamble, any TLS, then whatever serves it ----

    def open(self, addresses: Addresses) -> None:
        try:
            if not self._owner.is_cutting:
                self._connect(addresses)
                options = self._owner.options
                if options.proxy_protocol or isinstance(options.tls, Certificates):
                    Preamble(self._connection, options, self._secure).start()
                else:
                    self._secure(options.tls, options.handshake_timeout)
        except BaseException:
            if self._fd >= 0:
                self._connection.abort()
            raise
        finally:
            if self._fd < 0:
                self._sock.close()
            self._part_ended()

    def _connect(self, addresses: Addresses) -> None:
        fd = claims.claim(self._sock)
        self._connection = Connection(turn_of(self._loop), self._sock, addresses)
        self._connection.receiver = _Opening(self)
        self._fd = fd
        self._parts += 1
        if options := self._owner.options.socket_options:
            apply_again(self._sock, options)

    def _secure(self, tls: ssl.SSLContext | None, timeout: float) -> None:
        if tls is None:
            return self._serve()
        try:
            shake_hands(self._connection, tls, self._serve, server_side=True, timeout=timeout)
        except Exception as error:  # It has not looked at the peer's bytes yet.
            self._connection.abort()
            self._owner.fail(error)

    def _serve(self, failure: BaseException | None = None) -> None:
        if failure is not None:
            return
        options, context = self._owner.options, self._owner.context.copy()
        try:
            if options.protocol_factory is not None:
                return self._serve_protocol(options.protocol_factory, context)
            core = self._make_core()
            if options.handler is None:
                self._connection.backlog_limit = _BACKLOG_LIMIT
            else:
                stream = core.channel.messages() if options.messages else core.channel.stream()
            context.run(core.start, options.initializer)
        except BaseException as error:
            self.blame(error)
            self._connection.abort()
            return
        if self._owner.is_draining:
            core.announce_draining()
        if options.handler is not None:
            jobs = turn_of(self._loop).jobs
            self._parts += 1
            self._handler = Job(jobs, options.handler, (stream,), context)
            self._handler.on_end = self._handler_ended
            jobs.offer_continuation(self._handler)

    def _make_core(self) -> Core:
        core = self._core = Core(self._connection)
        Channel(core)
        if self._owner.options.protocol_factory is None:
            core.service = self
        return core

    def _serve_protocol(
        self, factory: Callable[[], asyncio.BaseProtocol], context: Context
    ) -> None:
        protocol = context.run(factory)
        transport = thread_of(self._loop).aio.make_transport(self._connection, protocol, context)
        transport.watch(self.release_connection, self.blame)
        transport.start()

    # ---- Ending ----

    def cut(self) -> None:
        turn_of(self._loop).jobs.post(self._cut)

    def drain(self) -> None:
        turn_of(self._loop).jobs.post(self._drain)

    def _cut(self) -> None:
        if self._handler is not None:
            self._handler.request_cancel()  # Its clean-up may still send; then it aborts.
        elif self._core is not None:
            self._core.channel.abort()
        elif self._fd >= 0:
            self._connection.abort()

    def _drain(self) -> None:
        if self._core is not None:
            self._core.mailbox.call(self._core.announce_draining)

    def _handler_ended(self, job: Job) -> None:
        # A job that is withdrawn ends on the thread that withdrew it.
        if not self._loop.in_loop() and turn_of(self._loop).jobs.post(self._handler_ended, job):
            return
        core, ending = self._core, job.take_ending()
        assert core is not None
        self._handler = None
        if isinstance(ending, outcome.Error):
            self.blame(ending.error)
        if ending is None or self._owner.is_cutting:
            core.channel.abort()
        else:
            core.mailbox.call(core.flush_and_close)
        self._part_ended()

    def blame(self, error: BaseException) -> None:
        core, owner = self._core or self._make_core(), self._owner
        serial = core.mailbox.serial
        ours: BaseException | None = error
        if isinstance(error, BaseExceptionGroup):
            ours = error.split(lambda leaf: is_peers_doing(serial, leaf))[1]
        elif is_peers_doing(serial, error):
            ours = None
        if ours is None:
            logger.debug("%r ended by its peer: %r", core.channel, error)
            self._peer_failed = True
            return
        self._is_our_fault = True
        owner.count_handler_error()
        core.add_note(ours)
        if owner.options.on_error is None:
            owner.fail(ours)
        else:
            try:
                owner.options.on_error(ours, core.channel)
            except BaseException as another:
                owner.fail(another)

    def release_connection(self) -> None:
        """It has closed, with no channel to do this."""
        self._connection.release_socket()
        claims.release(self._fd, self._sock)
        if self._core is not None and self._core.service is None:  # Made for on_error.
            self._core.mailbox.close(self._core.channel)
        self.connection_ended()

    def connection_ended(self) -> None:
        if self._loop.in_loop() or not turn_of(self._loop).jobs.post(self._part_ended):
            self._part_ended()  # Otherwise the channel has moved, and this goes back.

    def _part_ended(self) -> None:
        self._parts -= 1
        if not self._parts:
            error = self._connection.error if self._fd >= 0 else None
            by_peer = self._peer_failed or isinstance(error, OSError | PeerError)
            self._core = None
            self._owner.forget(self, by_peer and not self._is_our_fault)
