"""Two ways for a task to wait until a socket is readable or writable. Loop thread only.

A wait may end early, so whoever waits must be ready to find nothing and wait again.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from typing import Any

from ..._selectors.contract import READ, WRITE
from ..._turn.poller import Watch


class KeptRegistration(Watch):
    """On a loop of ours. It stays registered between waits, which saves two system calls each.

    It has no `sock`, so the poller gives the descriptor to whoever else asks for it, and a
    socket that nobody closed can be collected.
    """

    __slots__ = ("_turn", "_unwanted", "loop", "waiters")

    def __init__(self, loop: Any, fd: int) -> None:
        Watch.__init__(self, fd, None)
        self.loop = loop  # Set once, so any thread may read it.
        self._turn = loop.turn
        # By direction. Each stays here until its task has run again.
        self.waiters: dict[int, asyncio.Future[None]] = {}
        self._unwanted = 0  # The directions that were ready while nobody waited.

    def is_usable(self) -> bool:
        """False while the program watches the descriptor itself, as with `wait_readable`."""
        return self._turn.poller.watches.get(self.fd, self) is self

    async def wait(self, direction: int) -> None:
        self._turn.poller.set_interest(self, self.interest | direction)
        waiter = self.waiters[direction] = asyncio.Future()
        try:
            await waiter
        finally:
            del self.waiters[direction]

    def collect(self, finding: Any) -> None:
        for direction in (READ, WRITE):
            if not finding & direction:
                continue
            if direction in self.waiters:
                _wake(self.waiters[direction])
                self._turn.expect_reply()
            else:
                # Behind this turn's tasks, one of which may be about to wait again.
                self._unwanted |= direction
                self._turn.callbacks.ready.append(self)

    def run(self) -> None:
        unwanted, self._unwanted = self._unwanted & ~sum(self.waiters), 0
        try:
            self._turn.poller.set_interest(self, self.interest & ~unwanted)
        except OSError:  # The socket has been closed.
            self.stop()

    def stop(self) -> None:
        self._turn.poller.set_interest(self, 0)
        self.lose()

    def lose(self, error: OSError | None = None) -> None:
        for waiter in self.waiters.values():
            _wake(waiter)


class CallbackWait:
    """One wait, on any asyncio loop, by its `add_reader` or `add_writer`."""

    __slots__ = ("_remove", "_sock", "ended", "loop")

    def __init__(self, sock: socket.socket, direction: int) -> None:
        self.loop = loop = asyncio.get_running_loop()  # Set once, so any thread may read it.
        self.ended = loop.create_future()
        self._sock: socket.socket | None = sock
        self._remove = loop.remove_reader if direction == READ else loop.remove_writer
        (loop.add_reader if direction == READ else loop.add_writer)(sock, self.stop)

    def stop(self) -> None:
        sock, self._sock = self._sock, None
        if sock is not None:
            with contextlib.suppress(ValueError, OSError):  # Another thread has closed it.
                self._remove(sock)
            _wake(self.ended)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
