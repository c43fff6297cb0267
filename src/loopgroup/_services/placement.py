"""Giving each accepted connection to a loop."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from contextvars import Context
from typing import NamedTuple

import outcome

from .._errors import LoopClosedError
from .._locks import Lock
from .._loop.event_loop import EventLoop
from .._selectors.contract import Addresses
from .._turn.executor import load_of
from .._turn.job import Job
from .._turn.jobs import WhenFull
from .acceptor import ShortageLog
from .client import Site
from .registry import Registry
from .standby import Standby


class _Arrival(NamedTuple):
    """A connection that has been accepted, and is queued for its loop."""

    loop: EventLoop
    sock: socket.socket
    addresses: Addresses


class Placement:
    """Any thread: that of the accepting loop, or the standby."""

    def __init__(
        self,
        sites: Mapping[EventLoop, Site],
        choose: Callable[[], EventLoop],
        registry: Registry,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._sites = sites
        self._choose = choose
        self._registry = registry
        self._fail = fail
        self.standby: Standby | None = None  # Set once, before the first accept.
        self._lock = Lock()
        # Any thread, holding _lock.
        self._arriving: dict[Job, _Arrival] = {}
        self._shortages = ShortageLog()

    def admit(self, sock: socket.socket, addresses: Addresses) -> None:
        if not self._registry.take_place():
            return sock.close()
        try:
            loop = self._choose() if self.standby is None else self._unless_blocked(self._choose())
            site = self._sites[loop]
            if not site.is_ready():
                return self._place(_Arrival(loop, sock, addresses), None)
        except Exception as error:
            sock.close()
            self._registry.leave(None, False)
            return self._fail(error)
        try:
            site.open(sock, addresses)
        except Exception as error:
            self._fail(error)

    def has_arrivals(self) -> bool:
        with self._lock:
            return bool(self._arriving)

    def move_arrivals(self) -> None:
        with self._lock:
            waiting = list(self._arriving.items())
        for job, arrival in waiting:
            loop = self._unless_blocked(arrival.loop)
            if loop is not arrival.loop:
                self._place(arrival._replace(loop=loop), job)
                job.withdraw()

    def _unless_blocked(self, chosen: EventLoop) -> EventLoop:
        standby = self.standby
        if standby is None or not standby.is_blocked(chosen):
            return chosen
        turning = [loop for loop in self._sites if not standby.is_blocked(loop)]
        return min(turning, key=load_of, default=chosen)

    def _place(self, arrival: _Arrival, instead_of: Job | None) -> None:
        """As a job, the connection counts towards its loop's load at once."""
        jobs = self._sites[arrival.loop].turn.jobs
        job = Job(jobs, self._open, (), Context())
        job.args, job.on_end = (job,), self._arrived
        with self._lock:
            if instead_of is not None and self._arriving.pop(instead_of, None) is None:
                job.args = ()
                return  # Its own loop has it after all.
            self._arriving[job] = arrival
        if self.standby is not None:
            self.standby.note_arrival()
        try:
            jobs.offer(job, WhenFull.BYPASS)
        except RuntimeError as error:
            if not isinstance(error, LoopClosedError):  # Which drains the service anyway.
                self._note_dropped(arrival.loop, error)
            job.end(None)

    def _open(self, job: Job) -> None:
        with self._lock:
            arrival = self._arriving.pop(job, None)
        if arrival is not None:  # Or else it has moved to another loop.
            self._sites[arrival.loop].open(arrival.sock, arrival.addresses)

    def _arrived(self, job: Job) -> None:
        with self._lock:
            unopened = self._arriving.pop(job, None)
        ending = job.take_ending()
        error = ending.error if isinstance(ending, outcome.Error) else None
        if unopened is not None and isinstance(error, OSError):
            self._note_dropped(unopened.loop, error)
        elif error is not None:
            self._fail(error)
        if unopened is not None:
            unopened.sock.close()
            self._registry.leave(None, False)

    def _note_dropped(self, loop: EventLoop, error: BaseException) -> None:
        with self._lock:
            self._shortages.note(f"{loop.name} cannot start ({error}), so a client was dropped")
