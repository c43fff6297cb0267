"""A running service."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Callable, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import anyio
import outcome
import trio
from anyio.abc import TaskStatus

from .._bridge.cancellation import INTERRUPTIONS, Ending, raise_alone, wait_for, wait_regardless
from .._bridge.future import Milestone
from .._bridge.waiter import Waiter
from .._checks import require_seconds
from .._errors import LoopClosedError
from .._locks import Lock
from .._loop.current import this_thread
from .._loop.event_loop import EventLoop
from .acceptor import Acceptor
from .client import Client, Recipe


@dataclass(frozen=True)
class ServerStatistics:
    """A server's counters."""

    connections: int
    """Open now, including those still in their handshake."""
    accepted: int
    refused: int
    """Closed at once, because `max_connections` were open."""
    peer_errors: int
    """Connections that ended in a reset, a failed handshake or a `PeerError`."""
    handler_errors: int
    """Other exceptions, from handlers and pipelines."""


class Server:
    """What `serve_tcp` and its kin report through `task_status`. Any thread may use it."""

    def __init__(
        self,
        listeners: list[socket.socket],
        recipe: Recipe,
        choose: Callable[[], EventLoop],
        accepting_loop: EventLoop,
        max_connections: int | None,
    ) -> None:
        self._addresses = tuple(listener.getsockname() for listener in listeners)
        self._recipe = recipe
        self._context = copy_context()
        self._choose = choose
        self._accepting_loop = accepting_loop
        self._max_connections = max_connections
        self._acceptor = Acceptor(
            accepting_loop._turn, listeners, lambda: self._wants_more, self._place, self._fail
        )
        self._ended = Milestone(lambda call: None)
        self._lock = Lock()
        # Any thread, holding _lock. The flags change once, and are read without it.
        self._clients: set[Client] = set()
        self._errors: list[BaseException] = []
        self._counts = dict.fromkeys(("accepted", "refused", "peer_errors", "handler_errors"), 0)
        self._wants_more = True
        self._is_closing_listeners = False
        self._has_listeners = True
        self._is_draining = False
        self._is_cutting = False
        self._has_ended = False

    def __repr__(self) -> str:
        return f"<Server on {self.address!r}>"

    @property
    def address(self) -> Any:
        """What `getsockname()` gives for the listener, or for the first if there are several."""
        return self._addresses[0]

    @property
    def port(self) -> int | None:
        """None for a Unix socket."""
        return self.address[1] if isinstance(self.address, tuple) else None

    def statistics(self) -> ServerStatistics:
        with self._lock:
            return ServerStatistics(connections=len(self._clients), **self._counts)

    def stop_accepting(self) -> None:
        """Close the listener. Open connections, and `serve_tcp`, go on."""
        with self._lock:
            self._wants_more = False
        self._close_listeners()

    @trio.lowlevel.enable_ki_protection
    async def drain(self, timeout: float | None = None) -> None:
        """Stop accepting, tell the connections, and wait for them. Then `serve_tcp` returns.

        After `timeout`, or if this is cancelled, those that are left are closed at once.
        It waits for every handler, so one that awaits it holds up its own drain until then:
        start it there with `current_loop().execute(server.drain)`.
        """
        if timeout is not None:
            require_seconds(timeout, "timeout")
        self._begin_draining()
        ended = Waiter()
        self._ended.add_done_callback(ended.wake)
        try:
            with anyio.move_on_after(timeout):
                await ended.wait()
                return
        except INTERRUPTIONS as interruption:
            self._cut()
            if this_thread.loop is not None:
                raise  # The caller may be one of the handlers, and would wait for itself.
            if held := await wait_regardless(ended, interruption):
                raise_alone(held)
            raise
        self._cut()
        await ended.wait()

    # ---- The task that serves ----

    @trio.lowlevel.enable_ki_protection
    async def _serve(self, loops: Sequence[EventLoop], task_status: TaskStatus[Server]) -> None:
        with contextlib.ExitStack() as stack:
            threads = {loop._thread for loop in (*loops, self._accepting_loop)}

            def on_loop_closing() -> None:
                for thread in threads:
                    if thread.jobs.crash is not None:
                        return self._fail(thread.jobs.closed_error())
                self._begin_draining()

            jobs = self._accepting_loop._turn.jobs
            with jobs.lock:
                jobs.open_door()
            for thread in threads:
                thread.when_closing(on_loop_closing)
                stack.callback(thread.forget_listener, on_loop_closing)
            with self._lock:
                if not self._is_closing_listeners:
                    jobs.run_errand(self._acceptor.start)
            ended = Waiter()
            self._ended.add_done_callback(ended.wake)
            try:
                task_status.started(self)
            except BaseException as error:
                self._fail(error)
            await wait_for(_Serving(self), ended)

    # ---- Any thread ----

    def _close_listeners(self) -> None:
        with self._lock:
            if self._is_closing_listeners:
                return
            self._is_closing_listeners = True
            is_posted = self._accepting_loop._turn.jobs.run_errand(self._close_listeners_on_loop)
        if not is_posted:
            self._note_listeners_closed()

    def _close_listeners_on_loop(self) -> None:
        try:
            self._acceptor.close()
        finally:
            self._note_listeners_closed()

    def _note_listeners_closed(self) -> None:
        with self._lock:
            self._has_listeners = False
        self._end_if_done()

    def _begin_draining(self) -> None:
        with self._lock:
            clients = () if self._is_draining else list(self._clients)
            self._is_draining = True
        self._close_listeners()
        for client in clients:
            client.drain()
        self._end_if_done()

    def _cut(self) -> None:
        with self._lock:
            clients = () if self._is_cutting else list(self._clients)
            self._is_cutting = True
        self.stop_accepting()
        for client in clients:
            client.cut()
        self._end_if_done()

    def _fail(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
        self._cut()

    def _place(self, sock: socket.socket, address: Any) -> None:
        with self._lock:
            if self._max_connections is not None and len(self._clients) >= self._max_connections:
                self._counts["refused"] += 1
                return sock.close()
            self._counts["accepted"] += 1
        client = None
        try:
            client = Client(self, self._choose(), sock, address)
            with self._lock:
                self._clients.add(client)
            client.place()
        except Exception as error:
            sock.close()
            if not isinstance(error, LoopClosedError):  # Which drains the server anyway.
                self._fail(error)
            if client is not None:
                self._forget(client)

    def _count_error(self, by_peer: bool) -> None:
        with self._lock:
            self._counts["peer_errors" if by_peer else "handler_errors"] += 1

    def _forget(self, client: Client) -> None:
        with self._lock:
            self._clients.discard(client)
        if not self._has_listeners:
            self._end_if_done()

    def _end_if_done(self) -> None:
        with self._lock:
            is_ending = self._is_draining or self._is_cutting
            if self._has_ended or not is_ending or self._has_listeners or self._clients:
                return
            self._has_ended = True
        self._ended._reach()


class _Serving:
    """A server, as the work that its task waits for."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._was_cancelled = False

    def request_cancel(self) -> None:
        self._was_cancelled = True
        self._server._cut()

    def take_ending(self) -> Ending:
        errors, self._server._errors = self._server._errors, []
        if errors:
            return outcome.Error(BaseExceptionGroup(f"{self._server!r} failed", errors))
        return None if self._was_cancelled else outcome.Value(None)
