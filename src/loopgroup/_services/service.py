"""A running service: its listeners, its connections, and how it ends."""

from __future__ import annotations

import collections
import contextlib
import enum
import socket
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import NamedTuple, Protocol

import outcome

from .._bridge.cancellation import Ending, wait_for
from .._bridge.future import Future, Promise
from .._bridge.waiter import Waiter
from .._errors import LoopClosedError, logger
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop, thread_of
from .._selectors.contract import Addresses
from .._turn.executor import load_of, turn_of
from .._turn.job import Job, travelling_context
from .._turn.jobs import WhenFull
from .._turn.lifecycle import Phase
from .acceptor import Acceptor, ShortageLog
from .client import Client
from .options import ServeOptions
from .standby import Standby


class _Listening(enum.IntEnum):
    OPEN = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()


class _Arrival(NamedTuple):
    """A connection that has been accepted, and is queued for its loop."""

    loop: EventLoop
    sock: socket.socket
    addresses: Addresses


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
            turn_of(accepting_loop), listeners, lambda: self._wants_more, self.admit, self.fail
        )
        self._listeners = listeners
        self._end = Promise()
        self.ended = self._end.future
        # Set once, before the first accept.
        self._loops: Sequence[EventLoop] = ()
        self._standby: Standby | None = None
        self._lock = Lock()
        # Any thread, holding _lock. The flags change once, and are read without it.
        self._arriving: dict[Job, _Arrival] = {}
        self._unplaced = ShortageLog()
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
                    self._loops = loops
                    self._start_standby()
                    jobs.post(self._acceptor.start)
            ended = Waiter()
            self.ended.add_done_callback(ended.wake)
            try:
                on_started()
            except BaseException as error:
                self.fail(error)
            await wait_for(_Serving(self), ended)

    def _start_standby(self) -> None:
        if len({*self._loops, self._accepting_loop}) == 1:
            return
        for listener in self._listeners:
            listener.setblocking(False)
        standby = Standby(self, self._listeners, self._accepting_loop, self._loops)
        try:
            standby.start()
        except (OSError, RuntimeError) as error:
            logger.warning("a blocked loop will hold up new connections, since: %s", error)
        else:
            self._standby = standby

    @protected
    def counts(self) -> collections.Counter[str]:
        with self._lock:
            counts = self._counts.copy()
            counts["connections"] = self._count_open()
        return counts

    def count_handler_error(self) -> None:
        with self._lock:
            self._counts["handler_errors"] += 1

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
            self._stop_standby()
            self._note_listeners_closed()

    def _close_listeners_on_loop(self) -> None:
        try:
            self._stop_standby()
            self._acceptor.close()
        finally:
            self._note_listeners_closed()

    def _stop_standby(self) -> None:
        if self._standby is not None:
            self._standby.stop()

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

    def is_accepting(self) -> bool:
        return self._listening is _Listening.OPEN

    def has_arrivals(self) -> bool:
        with self._lock:
            return bool(self._arriving)

    def admit(self, sock: socket.socket, addresses: Addresses) -> None:
        limit = self.options.max_connections
        with self._lock:
            if limit is not None and self._count_open() >= limit:
                self._counts["refused"] += 1
                return sock.close()
            self._counts["accepted"] += 1
        try:
            loop = self._unless_blocked(self._choose())
            if not _can_open_at_once(loop):
                return self._place(_Arrival(loop, sock, addresses))
        except Exception as error:
            sock.close()
            return self.fail(error)
        client = Client(self, loop, sock)
        with self._lock:
            self._clients.add(client)
        try:
            client.open(addresses)
        except Exception as error:
            self.fail(error)

    def move_arrivals(self) -> None:
        with self._lock:
            waiting = list(self._arriving.items())
        for job, arrival in waiting:
            loop = self._unless_blocked(arrival.loop)
            if loop is not arrival.loop:
                self._place(arrival._replace(loop=loop), instead_of=job)
                job.withdraw()

    def _unless_blocked(self, chosen: EventLoop) -> EventLoop:
        standby = self._standby
        if standby is None or not standby.is_blocked(chosen):
            return chosen
        turning = [loop for loop in self._loops if not standby.is_blocked(loop)]
        return min(turning, key=load_of, default=chosen)

    def _place(self, arrival: _Arrival, instead_of: Job | None = None) -> None:
        """As a job, the connection counts towards its loop's load at once."""
        loop, sock, addresses = arrival
        jobs = turn_of(loop).jobs

        def open_client() -> None:
            client = Client(self, loop, sock)
            with self._lock:
                if self._arriving.pop(job, None) is None:
                    return  # It has moved to another loop.
                self._clients.add(client)
            client.open(addresses)

        job = Job(jobs, open_client, (), Context())
        job.on_end = self._arrived
        with self._lock:
            if instead_of is not None and self._arriving.pop(instead_of, None) is None:
                return  # Its own loop has it after all.
            self._arriving[job] = arrival
        if self._standby is not None:
            self._standby.note_arrival()
        try:
            jobs.offer(job, WhenFull.BYPASS)
        except RuntimeError as error:
            if not isinstance(error, LoopClosedError):  # Which drains the service anyway.
                self._note_dropped(loop, error)
            job.end(None)

    def _note_dropped(self, loop: EventLoop, error: BaseException) -> None:
        with self._lock:
            self._unplaced.note(f"{loop.name} cannot start ({error}), so a client was dropped")

    def _arrived(self, job: Job) -> None:
        with self._lock:
            unopened = self._arriving.pop(job, None)
        ending = job.take_ending()
        error = ending.error if isinstance(ending, outcome.Error) else None
        if unopened is not None:
            unopened.sock.close()
        if unopened is not None and isinstance(error, OSError):
            self._note_dropped(unopened.loop, error)
        elif error is not None:
            self.fail(error)
        self._end_if_done()

    def forget(self, client: Client, peer_failed: bool) -> None:
        with self._lock:
            self._counts["peer_errors"] += peer_failed
            self._clients.discard(client)
        self._end_if_done()


def _can_open_at_once(loop: EventLoop) -> bool:
    """Whether a connection for `loop` can do without a job. All that may go wrong needs one."""
    jobs = turn_of(loop).jobs
    if not loop.in_loop() or jobs.lifecycle.phase is not Phase.OPEN:
        return False
    try:
        jobs.library.ensure_started()
    except OSError:
        return False
    return True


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
