"""A running service: its listeners, its connections, and how it ends."""

from __future__ import annotations

import collections
import contextlib
import enum
import socket
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any, Protocol

import outcome

from .._bridge.cancellation import Ending, wait_for
from .._bridge.future import Future, Promise
from .._bridge.waiter import Waiter
from .._errors import LoopClosedError
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop, thread_of
from .._turn.executor import turn_of
from .._turn.job import Job, travelling_context
from .._turn.jobs import WhenFull
from .acceptor import Acceptor, ShortageLog
from .client import Client
from .options import ServeOptions


class _Listening(enum.IntEnum):
    OPEN = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


class Dependent(Protocol):
    """Work that goes with a service, but is not one of its connections. Any thread calls it."""

    @property
    def drained(self) -> Future[None]:
        """`Server.drain()` waits for this too."""

    def drain(self) -> None: ...

    def cut(self) -> None: ...


class Service:
    """The inside of a `Server`. Any thread may use it."""

    def __init__(
        self,
        listeners: list[socket.socket],
        options: ServeOptions,
        choose: Callable[[], EventLoop],
        accepting_loop: EventLoop,
    ) -> None:
        self.addresses = tuple(listener.getsockname() for listener in listeners)
        self.options = options
        self.context = travelling_context()
        self.dependents: list[Dependent] = []  # Filled before any other thread has the service.
        self._choose = choose
        self._accepting_loop = accepting_loop
        self._acceptor = Acceptor(
            turn_of(accepting_loop), listeners, lambda: self._wants_more, self._admit, self.fail
        )
        self._unplaced = ShortageLog()
        self._end = Promise()
        self.ended = self._end.future
        self._lock = Lock()
        # Any thread, holding _lock. The flags change once, and are read without it.
        self._arriving: dict[Job, socket.socket] = {}  # Accepted, and queued for their loop.
        self._clients: set[Client] = set()
        self._errors: list[BaseException] = []
        self._counts: collections.Counter[str] = collections.Counter()
        self._listening = _Listening.OPEN
        self._wants_more = True
        self.is_draining = False
        self.is_cutting = False
        self._has_ended = False

    @protected
    async def serve(self, loops: Sequence[EventLoop], on_started: Callable[[], object]) -> None:
        """Accept until it is drained, cut or cancelled."""
        with contextlib.ExitStack() as stack:
            threads = {thread_of(loop) for loop in (*loops, self._accepting_loop)}

            def on_loop_closing() -> None:
                for thread in threads:
                    if thread.jobs.lifecycle.crash is not None:
                        return self.fail(thread.jobs.lifecycle.closed_error())
                self.begin_draining()

            jobs = turn_of(self._accepting_loop).jobs
            jobs.admit()
            for thread in threads:
                thread.when_closing(on_loop_closing)
                stack.callback(thread.forget_listener, on_loop_closing)
            with self._lock:
                if self._listening is _Listening.OPEN:
                    jobs.post(self._acceptor.start)
            ended = Waiter()
            self.ended.add_done_callback(ended.wake)
            try:
                on_started()
            except BaseException as error:
                self.fail(error)
            await wait_for(_Serving(self), ended)

    @protected
    def counts(self) -> collections.Counter[str]:
        with self._lock:
            counts = self._counts.copy()
            counts["connections"] = self._count_open()
        return counts

    def count_error(self, by_peer: bool) -> None:
        with self._lock:
            self._counts["peer_errors" if by_peer else "handler_errors"] += 1

    def take_errors(self) -> list[BaseException]:
        with self._lock:
            errors, self._errors = self._errors, []
        return errors

    # ---- Ending ----

    @protected
    def stop_accepting(self) -> None:
        turn_of(self._accepting_loop).jobs.refuse_if_forked()
        with self._lock:
            self._wants_more = False
        self._close_listeners()

    @protected
    def begin_draining(self) -> None:
        turn_of(self._accepting_loop).jobs.refuse_if_forked()
        with self._lock:
            clients = [] if self.is_draining else list(self._clients)
            self.is_draining = True
        self._close_listeners()
        for client in clients:
            client.drain()
        for dependent in self.dependents:
            dependent.drain()
        self._end_if_done()

    @protected
    def cut(self) -> None:
        """Close every connection at once."""
        with self._lock:
            clients = [] if self.is_cutting else list(self._clients)
            self.is_cutting = True
        self.stop_accepting()
        for client in clients:
            client.cut()
        for dependent in self.dependents:
            dependent.cut()
        self._end_if_done()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
        self.cut()

    def _close_listeners(self) -> None:
        with self._lock:
            if self._listening is not _Listening.OPEN:
                return
            self._listening = _Listening.CLOSING
            is_posted = turn_of(self._accepting_loop).jobs.post(self._close_listeners_on_loop)
        if not is_posted:
            self._note_listeners_closed()

    def _close_listeners_on_loop(self) -> None:
        try:
            self._acceptor.close()
        finally:
            self._note_listeners_closed()

    def _note_listeners_closed(self) -> None:
        with self._lock:
            self._listening = _Listening.CLOSED
        self._end_if_done()

    def _end_if_done(self) -> None:
        if self._listening is not _Listening.CLOSED:
            return
        with self._lock:
            if self._has_ended or self._count_open() or not (self.is_draining or self.is_cutting):
                return
            self._has_ended = True
        self._end.succeed()

    # ---- Connections ----

    def _count_open(self) -> int:
        return len(self._arriving) + len(self._clients)

    def _admit(self, sock: socket.socket, address: Any) -> None:
        limit = self.options.max_connections
        with self._lock:
            if limit is not None and self._count_open() >= limit:
                self._counts["refused"] += 1
                return sock.close()
            self._counts["accepted"] += 1
        try:
            self._place(self._choose(), sock, address)
        except Exception as error:
            sock.close()
            self.fail(error)

    def _place(self, loop: EventLoop, sock: socket.socket, address: Any) -> None:
        """As a job, the connection counts towards its loop's load at once."""
        jobs = turn_of(loop).jobs

        def open_client() -> None:
            client = Client(self, loop, sock, address)
            with self._lock:
                del self._arriving[job]
                self._clients.add(client)
            client.open()

        job = Job(jobs, open_client, (), Context())
        job.on_end = self._arrived
        with self._lock:
            self._arriving[job] = sock
        try:
            jobs.offer(job, WhenFull.BYPASS)
        except RuntimeError as error:
            if not isinstance(error, LoopClosedError):  # Which drains the service anyway.
                self._unplaced.note(f"{loop.name} cannot start ({error}), so a client was dropped")
            job.end(None)

    def _arrived(self, job: Job) -> None:
        with self._lock:
            unopened = self._arriving.pop(job, None)
        if unopened is not None:
            unopened.close()
        ending = job.take_ending()
        if isinstance(ending, outcome.Error):
            self.fail(ending.error)
        self._end_if_done()

    def forget(self, client: Client) -> None:
        with self._lock:
            self._clients.discard(client)
        self._end_if_done()


class _Serving:
    """A service, as the work that its task waits for."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._was_cancelled = False

    def request_cancel(self) -> None:
        self._was_cancelled = True
        self._service.cut()

    def take_ending(self) -> Ending:
        if errors := self._service.take_errors():
            name = f"<Server on {self._service.addresses[0]!r}>"
            return outcome.Error(BaseExceptionGroup(f"{name} failed", errors))
        return None if self._was_cancelled else outcome.Value(None)
