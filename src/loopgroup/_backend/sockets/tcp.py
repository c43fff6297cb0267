"""anyio's TCP stream. It is not compiled, since its calls can become a task's own coroutine."""

from __future__ import annotations

import socket
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import anyio.abc

from ..._bridge.waiter import checkpoint
from ..._compat.asyncio import SocketView
from ..._selectors.contract import Addresses
from ..._socket.attributes import HAS_UNRECEIVED
from ..._socket.connection import Connection
from ..._socket.ownership import Ownership
from ..._tasks.checkpoints import checkpoint_if_cancelled
from . import foreign
from .stream_io import StreamIO


class SocketStream(anyio.abc.SocketStream):
    """It belongs to the loop that made it. Calls from elsewhere are handed to that loop."""

    def __init__(
        self, loop: Any, sock: socket.socket, addresses: Addresses, *, is_borrowed: bool = False
    ) -> None:
        connection = Connection(loop.turn, sock, addresses)
        ownership = connection.ownership = Ownership()
        ownership.is_borrowed = is_borrowed
        # Set once.
        self._view = SocketView(sock, ownership.share)
        self._io = StreamIO(loop, connection)

    def __del__(self, warn: Any = warnings.warn) -> None:
        if not self._io.is_closed and self._io.connection.sock.fileno() >= 0:
            try:
                warn(f"unclosed stream on {self._view!r}", ResourceWarning, source=self)
            finally:
                foreign.close_soon(self._io)

    @property
    def _raw_socket(self) -> socket.socket:
        return self._view

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {**super().extra_attributes, HAS_UNRECEIVED: self._io.has_unreceived}

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError("max_bytes must be a positive integer")
        io = self._io
        if not io.is_on_own_loop():
            return await foreign.receive(io, max_bytes)
        arrival = io.begin_receive()
        try:
            await arrival
        finally:
            io.end_receive()
        return io.take(max_bytes)

    async def send(self, item: bytes) -> None:
        io = self._io
        if not io.is_on_own_loop():
            return await foreign.send(io, self.send, item)
        io.begin_send()
        try:
            await checkpoint_if_cancelled()
            if not io.is_all_sent():  # Of a send that was cancelled.
                await io.drained()
            await io.write(item)
            if not io.is_all_sent():
                await io.drained()
                io.require_open()
        finally:
            io.end_send()

    async def send_eof(self) -> None:
        if self._io.is_on_own_loop():
            self._io.send_eof()
        else:
            await foreign.send_eof(self._io, self.send_eof)

    async def aclose(self) -> None:
        if self._io.is_on_own_loop():
            self._io.close()
        else:
            foreign.close(self._io)
        await checkpoint()
