"""Keeping new connections away from a loop that is blocked."""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Sequence
from contextvars import Context
from typing import Protocol

from .._clock import monotonic
from .._loop.event_loop import EventLoop
from .._selectors.contract import Addresses
from .._socket.sockets import accept
from .._turn.executor import turn_of

# A loop that is in the same turn at two looks this far apart counts as blocked.
_LOOK_EVERY = 0.04


class Owner(Protocol):
    def admit(self, sock: socket.socket, addresses: Addresses) -> None: ...

    def has_arrivals(self) -> bool: ...

    def move_arrivals(self) -> None:
        """Find another loop for each connection that waits for a blocked one."""


class Standby:
    """A thread, because any loop may be the blocked one. It accepts if the accepting loop cannot.

    While connections come, it looks at the loops' counters now and then. Otherwise it sleeps.
    """

    def __init__(self, owner: Owner, accepting_loop: EventLoop, loops: Sequence[EventLoop]) -> None:
        self._owner = owner
        self._listeners: dict[int, socket.socket] = {}  # Replaced whole, under the service's lock.
        self._accepting_loop = accepting_loop
        self._loops = {*loops, accepting_loop}
        self._thread = threading.Thread(target=self._run, name="loopgroup-standby", daemon=True)
        self._stop = threading.Event()
        # Its own thread replaces these whole, and any reads them.
        self._blocked: dict[EventLoop, int] = {}
        self._is_asleep = False
        # Any thread sets it. Its own clears it, and at worst sleeps a little sooner for that.
        self._was_busy = False

    def start(self) -> None:
        with contextlib.ExitStack() as rollback:
            self._wake_ups, self._waker = map(rollback.enter_context, socket.socketpair())
            self._waker.setblocking(False)
            Context().run(self._thread.start)
            rollback.pop_all()

    def accept_from(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._listeners = {**self._listeners, listener.fileno(): listener}
        self._wake()

    def refuse_more(self) -> None:
        self._stop.set()

    def stop(self) -> None:
        """Call it before closing the listeners."""
        self._stop.set()
        self._wake()
        if self._thread is not threading.current_thread():
            self._thread.join()
        self._waker.close()
        self._wake_ups.close()

    def note_arrival(self) -> None:
        self._was_busy = True
        if self._is_asleep:
            self._wake()

    def is_blocked(self, loop: EventLoop) -> bool:
        return self._blocked.get(loop) == turn_of(loop).turns

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # Full of earlier wake-ups, or stopped.
            self._waker.send(b"\0")

    def _run(self) -> None:
        while not self._stop.is_set():
            self._sleep_while_idle()
            turns, look_at = self._turns_under_way(), monotonic() + _LOOK_EVERY
            while monotonic() < look_at and self._accept_one():
                pass
            if self._stop.wait(max(look_at - monotonic(), 0)):
                return
            self._blocked = dict(turns.items() & self._turns_under_way().items())
            if self._blocked:
                self._owner.move_arrivals()

    def _turns_under_way(self) -> dict[EventLoop, int]:
        turns = {loop: turn_of(loop) for loop in self._loops}
        return {loop: turn.turns for loop, turn in turns.items() if not turn.selecting}

    def _sleep_while_idle(self) -> None:
        was_busy, self._was_busy = self._was_busy, False
        if was_busy:
            return
        self._is_asleep = True  # Before looking, so that an arrival is either seen or wakes us.
        if not self._owner.has_arrivals():
            poll = select.poll()
            for fd in (self._wake_ups.fileno(), *self._listeners):
                poll.register(fd, select.POLLIN)
            if self._wake_ups.fileno() in dict(poll.poll()):
                self._wake_ups.recv(4096)
        self._is_asleep = False

    def _accept_one(self) -> bool:
        """Say whether it took any. Errors are left for the accepting loop to meet and report."""
        if not self.is_blocked(self._accepting_loop) or all(map(self.is_blocked, self._loops)):
            return False
        accepted = False
        for listener in self._listeners.values():
            with contextlib.suppress(OSError):
                if not self._stop.is_set() and (arrival := accept(listener, None)):
                    self._owner.admit(*arrival)
                    accepted = True
        return accepted
