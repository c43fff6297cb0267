"""One accepted connection, from its handshake to the end of its handler."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable
from contextvars import Context
from functools import partial
from logging import DEBUG

import outcome

from .._channel.channel import Channel, core_of
from .._channel.core import Core
from .._channel.errors import is_peers_doing
from .._errors import PeerError, logger, split_group
from .._loop.event_loop import EventLoop, thread_of
from .._pipeline.order import STEP
from .._selectors.contract import Addresses
from .._socket import sockets
from .._socket.connection import Connection
from .._socket.handshake import shake_hands
from .._socket.receiver import Receiver
from .._turn.executor import turn_of
from .._turn.job import Job
from .._turn.lifecycle import Phase
from .options import ServeOptions
from .preamble import Preamble
from .registry import Registry
from .server_names import Certificates
from .socket_options import apply_again

# A served pipeline that keeps answering a peer that never reads stops reading here.
_BACKLOG_LIMIT = 16 * 1024 * 1024
_OPEN = Phase.OPEN
_PEERS_ERRORS = (OSError, PeerError)


class Site:
    """What a service's connections on one loop have in common. It never changes."""

    def __init__(
        self,
        loop: EventLoop,
        options: ServeOptions,
        context: Context,
        registry: Registry,
        fail: Callable[[BaseException], None],
    ) -> None:
        self.turn = turn_of(loop)
        self.thread = thread_of(loop)
        self.options = options
        self.library = options.library
        self.has_preamble = options.proxy_protocol or isinstance(options.tls, Certificates)
        self.context = context
        self.registry = registry
        self.fail = fail

    def is_here(self) -> bool:
        return self.turn.jobs.is_current()

    def is_ready(self) -> bool:
        """Whether a connection can be opened with no job. All that may go wrong needs one."""
        jobs = self.turn.jobs
        if not self.is_here() or jobs.lifecycle.phase is not _OPEN:
            return False
        try:
            jobs.library.ensure_started()
        except OSError:
            return False
        return True

    def open(self, sock: socket.socket, addresses: Addresses) -> None:
        """On the loop. The connection has its place in the registry."""
        if self.library is not None:
            return self.library.open(sock, addresses)
        try:
            sockets.claim(sock)
            connection = Connection(self.turn, sock, addresses)
        except BaseException:
            sock.close()
            self.registry.leave(None, False)
            raise
        Client(self, connection).open()


class Client(Receiver):
    """Its own loop's thread only, except that any thread may call abort() and drain().

    It is its connection's receiver until that is served. The two flags of failure are only ever
    set, also by a loop that the channel has moved to, and are read once everything has ended.
    """

    __slots__ = (
        *("_channel", "_connection", "_handler", "_has_peer_failed", "_have_we_failed", "_parts"),
        "_site",
    )

    def __init__(self, site: Site, connection: Connection) -> None:
        self._site = site
        self._connection = connection
        self._channel: Channel | None = None  # A protocol has one only if on_error needs it.
        self._handler: Job | None = None
        self._has_peer_failed = self._have_we_failed = False
        self._parts = 1  # Unfinished: the connection, and any handler.
        connection.receiver = self

    # ---- Opening: any preamble, any TLS, then whatever serves it ----

    def open(self) -> None:
        site, connection, options = self._site, self._connection, self._site.options
        site.registry.join(self)
        if site.registry.is_aborting:
            return connection.abort()
        try:
            if options.socket_options:
                apply_again(connection.sock, options.socket_options)
            if site.has_preamble:
                Preamble(connection, options, self._secure).start()
            elif options.tls is None:
                self._serve(None)
            else:
                self._secure(options.tls, options.handshake_timeout)  # type: ignore[arg-type]
        except BaseException:
            connection.abort()
            raise

    def _secure(self, tls: ssl.SSLContext | None, timeout: float) -> None:
        if tls is None:
            return self._serve(None)
        try:
            shake_hands(self._connection, tls, self._serve, server_side=True, timeout=timeout)
        except Exception as error:  # It has not looked at the peer's bytes yet.
            self._connection.abort()
            self._site.fail(error)

    def _serve(self, failure: BaseException | None) -> None:
        if failure is not None:
            return
        site, options, context = self._site, self._site.options, self._site.context.copy()
        try:
            if options.protocol_factory is not None:
                protocol = context.run(options.protocol_factory)
                transport = site.thread.aio.make_transport(self._connection, protocol, context)
                transport.watch(self._transport_closed, self.report)
                return transport.start()
            core = Core(self._connection, context)
            core.service = self
            channel = self._channel = Channel(core)
            if options.handler is None:
                self._connection.backlog_limit = _BACKLOG_LIMIT
            else:
                stream = channel.messages() if options.messages else channel.stream()
            core.start(options.initializer, channel)
        except BaseException as error:
            self.report(error)
            return self._connection.abort()
        if site.registry.is_draining:
            core.announce_draining(None)
        if options.handler is not None:
            self._parts += 1
            # A copy, because handlers also run from within that task, and a Context cannot nest.
            self._handler = Job(site.turn.jobs, options.handler, (stream,), context.copy())
            self._handler.on_end = self._handler_ended
            site.turn.jobs.offer_continuation(self._handler)

    # ---- Ending ----

    def abort(self) -> None:
        self._site.turn.jobs.post(self._abort)

    def drain(self) -> None:
        self._site.turn.jobs.post(self._drain)

    def _abort(self) -> None:
        if self._handler is not None:
            self._handler.request_cancel()  # Its clean-up may still send; then it aborts.
        elif self._channel is not None:
            self._channel.abort()
        elif self._parts:
            self._connection.abort()

    def _drain(self) -> None:
        if self._channel is not None:
            core = core_of(self._channel)
            core.ask(core.announce_draining, None, STEP)

    def _handler_ended(self, job: Job) -> None:
        # A job that is withdrawn ends on the thread that withdrew it.
        if not self._site.is_here() and self._site.turn.jobs.post(self._handler_ended, job):
            return
        assert self._channel is not None
        core, ending, self._handler = core_of(self._channel), job.take_ending(), None
        if isinstance(ending, outcome.Error):
            self.report(ending.error)
        if ending is None or self._site.registry.is_aborting:
            core.abort(False)
        else:
            core.flush_and_close(False)
        self._part_ended()

    def report(self, error: BaseException) -> None:
        site = self._site
        if self._channel is None:
            self._channel = Channel(Core(self._connection, Context()))
        channel, core = self._channel, core_of(self._channel)
        ours = _our_part(error, core.serial)
        if ours is None:
            if logger.isEnabledFor(DEBUG):
                logger.debug("%r ended by its peer: %r", channel, error)
            self._has_peer_failed = True
            return
        self._have_we_failed = True
        site.registry.count_handler_error()
        core.add_note(ours)
        if site.options.on_error is None:
            return site.fail(ours)
        try:
            site.options.on_error(ours, channel)
        except BaseException as another:
            site.fail(another)

    def on_closed(self, error: BaseException | None) -> None:
        logger.debug("a connection ended before it was served: %r", error)
        self._connection.release_socket()
        self._transport_closed()

    def _transport_closed(self) -> None:
        if self._channel is not None:
            core_of(self._channel).close_unserved()
        self._part_ended()

    def connection_ended(self) -> None:
        if self._site.is_here() or not self._site.turn.jobs.post(self._part_ended):
            self._part_ended()  # Otherwise the channel has moved, and this goes back.

    def _part_ended(self) -> None:
        self._parts -= 1
        if not self._parts:
            by_peer = self._has_peer_failed or isinstance(self._connection.error, _PEERS_ERRORS)
            self._channel = None
            self._site.registry.leave(self, by_peer and not self._have_we_failed)


def _our_part(error: BaseException, serial: int) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return split_group(error, partial(is_peers_doing, serial))[1]
    return None if is_peers_doing(serial, error) else error
