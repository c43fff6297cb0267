"""A library's own server on one loop: its context, and the connections that are placed there."""

from __future__ import annotations

import inspect
import socket
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import Context, copy_context
from typing import TypeAlias

import anyio

from .._aio.accepting import ServerSocket
from .._bridge.future import Promise
from .._errors import logger
from .._loop.event_loop import EventLoop, thread_of
from .._selectors.contract import Addresses
from .._socket.connection import Connection
from .._tasks.locks import Event
from .._turn.executor import turn_of
from .registry import Registry
from .service import Service
from .shared_listener import SharedListener

_Context: TypeAlias = AbstractAsyncContextManager[object]
OpenServer: TypeAlias = Callable[[socket.socket], _Context | Awaitable[_Context]]

# A library that shuts down closes the connections that seem idle, so a new one first gets this
# many seconds for its request to arrive and be answered.
_FIRST_REQUEST = 0.5
_POLL = 0.01
_CLEAN_UP = 1.0  # Seconds that a context gets to be left, once its connections are aborted.
_TOO_SLOW = (
    "%s cancelled a server's shutdown, %g s after its connections were aborted: "
    "to let it finish, drain the server with a longer timeout"
)


class LibraryServer:
    """Its loop's thread only, except for the methods under "Any thread"."""

    def __init__(
        self, loop: EventLoop, listener: SharedListener, open_server: OpenServer, service: Service
    ) -> None:
        self.loop = loop
        self.listener = listener
        self._open_server = open_server
        self._service = service
        self._turn = turn_of(loop)
        self._server: tuple[ServerSocket, Context] | None = None  # Replaced whole.
        self._clients: set[_Client] = set()
        self._failure: Exception | None = None
        self._left = Promise()
        self.drained = self._left.future
        self.entered = Event()
        self._must_leave, self._has_all_clients, self._must_hurry = Event(), Event(), Event()

    # ---- Any thread ----

    def drain(self) -> None:
        self._must_leave.set()

    def abort(self) -> None:
        self._turn.jobs.post(self._hurry)  # Behind the aborts of its connections.

    def note_last_accept(self) -> None:
        self._turn.jobs.post(self._has_all_clients.set)  # Behind those that are on their way.

    def takes_clients(self) -> bool:
        server = self._server
        return server is not None and server[0].is_serving()

    def note_left(self) -> None:
        """Call it once, when run() has ended or never will begin."""
        self.listener.note_returned()
        self._left.succeed()

    # ---- The context ----

    async def run(self) -> None:
        """It is a job throughout, so a closing group waits for the library's shutdown."""
        scope = anyio.CancelScope(shield=True)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._hold, scope, name=f"serve_per_loop on {self.loop.name}")
                try:
                    await self._must_hurry.wait()
                except anyio.get_cancelled_exc_class():
                    self._service.abort()
                    self._hurry()
                    raise
                finally:
                    scope.deadline = anyio.current_time() + _CLEAN_UP * self.entered.is_set()
        finally:
            if self._failure is not None:  # Kept from the task group, which would wrap it.
                raise self._failure
        try:
            await self._service.ended.wait()
        except anyio.get_cancelled_exc_class():
            self._service.abort()
            raise

    def _hurry(self) -> None:
        for event in (self._must_leave, self._has_all_clients, self._must_hurry):
            event.set()

    async def _hold(self, scope: anyio.CancelScope) -> None:
        with scope:
            try:
                await self._lend_socket()
            except Exception as error:
                self._failure = error
                self._service.abort()
            except anyio.get_cancelled_exc_class():
                if scope.cancel_called and self.entered.is_set():
                    logger.warning(_TOO_SLOW, self.loop.name, _CLEAN_UP, exc_info=True)
                self._service.abort()
                raise
            finally:
                self._must_hurry.set()

    async def _lend_socket(self) -> None:
        aio, sock = thread_of(self.loop).aio, self.listener.lend()
        aio.placed_sockets[sock] = self._take_over
        try:
            async with await _context_from(self._open_server(sock)):
                self.listener.restore_backlog()
                self.entered.set()
                await self._wait_to_leave()
        finally:
            del aio.placed_sockets[sock]
            self._server = None
            if self.listener.is_copy(sock):
                aio.unwatch_reads(sock.fileno())
                sock.close()
            else:
                sock.detach()

    async def _wait_to_leave(self) -> None:
        try:
            await self._must_leave.wait()
            await self._has_all_clients.wait()
        except anyio.get_cancelled_exc_class():
            # One of the context's own tasks has failed. The error will come out only when the
            # context has been left, and that may wait for the connections.
            self._service.abort()
            raise
        with anyio.move_on_after(_FIRST_REQUEST):
            while self._awaits_requests() and not self._must_hurry.is_set():
                await anyio.sleep(_POLL)
        for client in list(self._clients):
            # The library does not know of it, so its shutdown would miss it, or wait for it.
            client.abort_handshake()

    # ---- Connections ----

    def _take_over(self, server: ServerSocket) -> None:
        """The library has passed its socket to create_server()."""
        self._server = server, copy_context()
        self.listener.restore_backlog()
        self.listener.place_on(self.loop)

    def open(self, sock: socket.socket, addresses: Addresses) -> None:
        """Only while takes_clients(). The connection has its place in the registry."""
        assert self._server is not None
        server, context = self._server
        client = _Client(self._service.registry, self._clients)
        client.begin(context.run(server.adopt, sock, addresses, client.on_closed))

    def _awaits_requests(self) -> bool:
        recently = self._turn.now() - _FIRST_REQUEST
        if any(client.is_unanswered_since(recently) for client in self._clients):
            return True
        return self.listener.has_queued_clients()


class _Client:
    """One of a library's connections. Its loop's thread only, but for drain() and abort()."""

    __slots__ = ("_connection", "_first_tls", "_opened_at", "_others", "_registry")

    def __init__(self, registry: Registry, others: set[_Client]) -> None:
        self._registry = registry
        self._others = others

    def begin(self, connection: Connection | None) -> None:
        if connection is None:
            return self._registry.leave(None, False)
        self._connection = connection
        self._first_tls = connection.writer.tls  # A later start_tls() is the library's own.
        self._opened_at = connection.turn.now()
        self._others.add(self)
        self._registry.join(self)
        if self._registry.is_aborting:
            connection.abort()

    def drain(self) -> None:
        """The library tells its own connections."""

    def abort(self) -> None:
        self._connection.turn.jobs.post(self._connection.abort)

    def abort_handshake(self) -> None:
        if self._first_tls is not None and not self._first_tls.is_established:
            self._connection.abort()

    def is_unanswered_since(self, time: float) -> bool:
        writer, tls = self._connection.writer, self._connection.writer.tls
        is_answered = writer.sent + writer.buffered() > 0 if tls is None else tls.has_written
        return self._opened_at > time and not is_answered

    def on_closed(self) -> None:
        self._others.discard(self)
        self._registry.leave(self, isinstance(self._connection.error, OSError))


async def _context_from(opened: object) -> _Context:
    if not isinstance(opened, AbstractAsyncContextManager) and inspect.isawaitable(opened):
        opened = await opened
    if not isinstance(opened, AbstractAsyncContextManager):
        raise TypeError(
            f"open_server must give an async context manager, not {type(opened).__name__}: "
            "return the library's server, or start and stop it in a function that is "
            "decorated with @contextlib.asynccontextmanager"
        )
    return opened
