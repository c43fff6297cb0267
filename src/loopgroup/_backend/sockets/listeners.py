"""anyio's listeners. A stream belongs to the loop of the task that accepted it."""

from __future__ import annotations

import socket
from typing import Any

import anyio.abc

from ..._compat.asyncio import running_loop
from ..._selectors.contract import Selector
from ..._socket import sockets
from ..._tasks.tree import running_tasks
from .direct import DirectResource
from .tcp import SocketStream
from .unix import UNIXSocketStream


class TCPSocketListener(DirectResource, anyio.abc.SocketListener):
    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, raises_os_errors=True)  # As anyio's own does, for EMFILE.

    async def accept(self) -> anyio.abc.SocketStream:
        sock, addresses = await self.direct.read(_accept, self.direct.sock)
        if running_tasks() is None:
            return await anyio.abc.SocketStream.from_socket(sock)
        return SocketStream(running_loop(), sock, addresses)


class UNIXSocketListener(DirectResource, anyio.abc.SocketListener):
    async def accept(self) -> anyio.abc.SocketStream:
        sock, _ = await self.direct.read(_accept, self.direct.sock)
        if running_tasks() is None:
            return await anyio.abc.UNIXSocketStream.from_socket(sock)
        return UNIXSocketStream(sock)


def _accept(listener: socket.socket) -> tuple[socket.socket, Any]:
    loop: Any = running_loop()
    selector: Selector | None = None if running_tasks() is None else loop.turn.poller.selector
    try:
        accepted = sockets.accept(listener, selector)
    except ConnectionAbortedError:  # That client left while it waited.
        accepted = None
    if accepted is None:
        raise BlockingIOError
    return accepted
