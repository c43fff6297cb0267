"""A running service: its listeners, its connections, and how it ends."""

from __future__ import annotations

import contextlib
import enum
import socket
from collections.abc import Callable, Sequence
from typing import Protocol

import outcome

from .._bridge.cancellation import Ending, wait_for
from .._bridge.future import Future, Promise
from .._bridge.waiter import Waiter
from .._errors import logger
from .._interrupts import protected
from .._locks import Lock
from .._loop.event_loop import EventLoop, thread_of
from .._turn.executor import turn_of
from .._turn.job import travelling_context
from .acceptor import Acceptor
from .client import Site
from .options import ServeOptions
from .placement import Placement
from .registry import Registry
from .standby import Standby


class _Listening(enum.IntEnum):
    OPEN = enum.auto()
    CLOSING = enum.auto()
    CLOSED = enum.auto()
    ENDED = enum.auto()  # And so has every connection.


class Dependent(Protocol):
    """Work that goes with a service, but is not one of its connections. Any thread calls it."""

    @property
    def drained(self) -> Future[None]:
        """`Server.drain()` waits for this too."""

    def drain(self) -> None: ...

    def abort(self) -> None: ...


class Service:
    """The inside of a `Server`. Any thread may use it."""

    def __init__(
        self,
        listeners: list[socket.socket],
        options: ServeOptions,
        loops: Sequence[EventLoop],
        choose: Callable[[], EventLoop],
        accepting_loop: EventLoop,
    ) -> None:
        self.addresses = tuple(listener.getsockname() for listener in listeners)
        self.dependents: list[Dependent] = []  # Filled before any other thread has the service.
        self.registry = registry = Registry(options.max_connections, self._end_if_done)
        self._loops, self._accepting_loop = loops, accepting_loop
        context = travelling_context()
        sites = {loop: Site(loop, options, context, registry, self.fail) for loop in loops}
        self._placement = Placement(sites, choose, registry, self.fail)
        self._acceptor = Acceptor(
            turn_of(accepting_loop), listeners, self._placement.admit, self.fail
        )
        self._listeners = listeners
        self._library = options.library
        self._end = Promise()
        self.ended = self._end.future
        self._lock = Lock()
        # Any thread, holding _lock.
        self._errors: list[BaseException] = []
        self._listening = _Listening.OPEN
        self._in_use: set[socket.socket] = set()

    @protected
    async def serve(self, on_started: Callable[[], object]) -> None:
        """Accept until it is drained, aborted or cancelled."""
        with contextlib.ExitStack() as stack:
            threads = {thread_of(loop) for loop in (*self._loops, self._accepting_loop)}

            def on_loop_closing() -> None:
                for thread in threads:
                    if thread.jobs.lifecycle.crash is not None:
                        return self.fail(thread.jobs.lifecycle.closed_error())
                self.begin_draining()

            turn_of(self._accepting_loop).jobs.admit()
            for thread in threads:
                thread.when_closing(on_loop_closing)
                stack.callback(thread.forget_listener, on_loop_closing)
            with self._lock:
                if self._listening is _Listening.OPEN:
                    self._start_standby()
            if self._library is None:  # A library may do its own accepting.
                for listener in self._listeners:
                    self.accept_from(listener)
            ended = Waiter()
            self.ended.add_done_callback(ended.wake)
            try:
                on_started()
            except BaseException as error:
                self.fail(error)
            await wait_for(_Serving(self), ended)

    @protected
    def accept_from(self, listener: socket.socket) -> None:
        """Only once serve() has begun."""
        with self._lock:
            if self._listening is _Listening.OPEN and listener not in self._in_use:
                self._in_use.add(listener)
                if self._placement.standby is not None:
                    self._placement.standby.accept_from(listener)
                turn_of(self._accepting_loop).jobs.post(self._acceptor.accept_from, listener)

    def _start_standby(self) -> None:
        if len({*self._loops, self._accepting_loop}) == 1:
            return
        standby = Standby(self._placement, self._accepting_loop, self._loops)
        try:
            standby.start()
        except (OSError, RuntimeError) as error:
            logger.warning("a blocked loop will hold up new connections, since: %s", error)
        else:
            self._placement.standby = standby

    def take_errors(self) -> list[BaseException]:
        with self._lock:
            errors, self._errors = self._errors, []
        return errors

    # ---- Ending ----

    @protected
    def stop_accepting(self) -> None:
        turn_of(self._accepting_loop).jobs.refuse_if_forked()
        self._acceptor.refuse_more()
        self._close_listeners()

    @protected
    def begin_draining(self) -> None:
        turn_of(self._accepting_loop).jobs.refuse_if_forked()
        self.registry.drain()
        self._close_listeners()
        for dependent in self.dependents:
            dependent.drain()
        self._end_if_done()

    @protected
    def abort(self) -> None:
        """Close every connection at once."""
        self.stop_accepting()
        self.registry.abort()
        for dependent in self.dependents:
            dependent.abort()
        self._end_if_done()

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self._errors.append(error)
        self.abort()

    def _close_listeners(self) -> None:
        with self._lock:
            if self._listening is not _Listening.OPEN:
                return
            self._listening = _Listening.CLOSING
            if self._placement.standby is not None:
                self._placement.standby.refuse_more()
            is_posted = turn_of(self._accepting_loop).jobs.post(self._close_listeners_on_loop)
        if not is_posted:
            self._stop_standby()
            self._note_listeners_closed()

    def _close_listeners_on_loop(self) -> None:
        try:
            self._stop_standby()
            if self._library is not None:
                self._library.before_last_accept()
            self._acceptor.close()
        finally:
            self._note_listeners_closed()

    def _stop_standby(self) -> None:
        if self._placement.standby is not None:
            self._placement.standby.stop()

    def _note_listeners_closed(self) -> None:
        if self._library is not None:
            self._library.after_last_accept()
        with self._lock:
            self._listening = _Listening.CLOSED
        self._end_if_done()

    def _end_if_done(self) -> None:
        registry = self.registry
        with self._lock:
            if self._listening is not _Listening.CLOSED or registry.connections:
                return
            if not (registry.is_draining or registry.is_aborting):
                return
            self._listening = _Listening.ENDED
        self._end.succeed()


class _Serving:
    """A service, as the work that its task waits for."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._was_cancelled = False

    def request_cancel(self) -> None:
        self._was_cancelled = True
        self._service.abort()

    def take_ending(self) -> Ending:
        if errors := self._service.take_errors():
            name = f"<Server on {self._service.addresses[0]!r}>"
            return outcome.Error(BaseExceptionGroup(f"{name} failed", errors))
        return None if self._was_cancelled else outcome.Value(None)
