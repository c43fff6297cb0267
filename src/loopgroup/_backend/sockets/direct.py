"""A socket whose system calls are made by the task that asks for them, on any asyncio loop."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import anyio

from ..._bridge.waiter import checkpoint
from ..._compat.anyio import AsyncIOBackend
from ..._compat.asyncio import running_loop
from ..._selectors.contract import READ, WRITE
from ..._tasks.checkpoints import checkpoint_if_cancelled
from .readiness import CallbackWait, KeptRegistration

T = TypeVar("T")

_QUICK_TRIES = 16
_POLL_INTERVAL = 0.002  # Seconds.


class DirectSocket:
    """Any thread may close it. Each direction belongs to the one task that is using it."""

    def __init__(self, sock: socket.socket, *, raises_os_errors: bool = False) -> None:
        # Set once.
        self.sock = sock
        self._raises_os_errors = raises_os_errors
        self._registration = KeptRegistration(running_loop(), sock.fileno())

        self._is_closed = False  # Any thread may set it, and none clears it.
        self._is_reading = self._is_writing = False
        self._callback_waits: dict[int, CallbackWait | None] = {READ: None, WRITE: None}

    async def read(self, call: Callable[..., T], *args: Any) -> T:
        """Make the call once it does not block. It is the last step, so no result is lost."""
        if self._is_reading:
            raise anyio.BusyResourceError("reading from")
        self._is_reading = True
        try:
            registration = self._registration
            if running_loop() is registration.loop and registration.interest & READ:
                await self._wait(READ)  # As quick as a checkpoint, and saves a call that fails.
            else:
                await checkpoint()
            while True:
                try:
                    return self.attempt(call, *args)
                except BlockingIOError:
                    pass
                await self._wait(READ)
        finally:
            self._is_reading = False

    async def write(self, call: Callable[..., object], *args: Any, polls: bool = False) -> None:
        """`polls` is for a call that can be refused while the kernel calls the socket writable."""
        self.require_no_writer()
        self._is_writing = True
        try:
            await AsyncIOBackend.checkpoint_if_cancelled()
            tries = 0
            while not self._has_made(call, *args):
                tries += 1
                if polls and tries > _QUICK_TRIES:
                    await asyncio.sleep(_POLL_INTERVAL)
                await self._wait(WRITE)
        finally:
            self._is_writing = False
        await AsyncIOBackend.cancel_shielded_checkpoint()

    def require_no_writer(self) -> None:
        if self._is_writing:
            raise anyio.BusyResourceError("writing to")

    def _has_made(self, call: Callable[..., object], *args: Any) -> bool:
        try:
            self.attempt(call, *args)
        except BlockingIOError:
            return False
        return True

    def attempt(self, call: Callable[..., T], *args: Any) -> T:
        """Make the call now, with anyio's exceptions for every error but BlockingIOError."""
        if self._is_closed:
            raise anyio.ClosedResourceError
        try:
            return call(*args)
        except BlockingIOError:
            raise
        except OSError as error:
            if self._is_closed:
                raise anyio.ClosedResourceError from None
            if self._raises_os_errors:
                raise
            raise anyio.BrokenResourceError from error

    async def _wait(self, direction: int) -> None:
        registration = self._registration
        is_on_own_loop = running_loop() is registration.loop
        try:
            if is_on_own_loop and registration.is_usable():
                # A close from another thread either shows here, or posts its stop() after this.
                if not self._is_closed:
                    await registration.wait(direction)
            else:
                await self._wait_by_callback(direction)
        except (OSError, ValueError):
            if self.sock.fileno() >= 0:  # Otherwise the next attempt says that it is closed.
                raise
        if is_on_own_loop:  # A socket that is ready ends the wait ahead of that turn's callbacks.
            await checkpoint_if_cancelled()

    async def _wait_by_callback(self, direction: int) -> None:
        wait = self._callback_waits[direction] = CallbackWait(self.sock, direction)
        try:
            if not self._is_closed:  # Only now: a close after this look will find the wait.
                await wait.ended
        finally:
            self._callback_waits[direction] = None
            wait.stop()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        for wait in (self._registration, self._callback_waits[READ], self._callback_waits[WRITE]):
            if wait is not None and wait.loop is running_loop():
                wait.stop()
            elif wait is not None:
                with contextlib.suppress(RuntimeError):  # That loop has closed.
                    wait.loop.call_soon_threadsafe(wait.stop)
        self.sock.close()


class DirectResource:
    """What anyio's classes have in common, when they are on a `DirectSocket`."""

    def __init__(self, sock: socket.socket, *, raises_os_errors: bool = False) -> None:
        self.direct = DirectSocket(sock, raises_os_errors=raises_os_errors)  # Set once.

    @property
    def _raw_socket(self) -> socket.socket:
        return self.direct.sock

    async def aclose(self) -> None:
        self.direct.close()
        await checkpoint()
