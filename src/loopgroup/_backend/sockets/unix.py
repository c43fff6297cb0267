"""anyio's Unix stream. It reads only what is asked for, so no passed descriptor is dropped."""

from __future__ import annotations

import socket
from collections.abc import Collection
from io import IOBase

import anyio.abc

from .direct import DirectResource


class UNIXSocketStream(DirectResource, anyio.abc.UNIXSocketStream):
    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError("max_bytes must be a positive integer")
        if data := await self.direct.read(self.direct.sock.recv, max_bytes):
            return data
        raise anyio.EndOfStream

    async def receive_fds(self, msglen: int, maxfds: int) -> tuple[bytes, list[int]]:
        if not isinstance(msglen, int) or msglen < 0:
            raise ValueError("msglen must be a non-negative integer")
        if not isinstance(maxfds, int) or maxfds < 1:
            raise ValueError("maxfds must be a positive integer")
        data, fds, _, _ = await self.direct.read(socket.recv_fds, self.direct.sock, msglen, maxfds)
        if data or fds:
            return data, fds
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await self.direct.write(_Message(item, []).send_rest, self.direct.sock)

    async def send_fds(self, message: bytes, fds: Collection[int | IOBase | socket.socket]) -> None:
        if not message:
            raise ValueError("message must not be empty")
        if not fds:
            raise ValueError("fds must not be empty")
        numbers = [each if isinstance(each, int) else each.fileno() for each in fds]
        await self.direct.write(_Message(message, numbers).send_rest, self.direct.sock)

    async def send_eof(self) -> None:
        self.direct.require_no_writer()
        self.direct.attempt(self.direct.sock.shutdown, socket.SHUT_WR)


class _Message:
    """What is left of one send. It belongs to the task that is sending."""

    __slots__ = ("_fds", "_rest")

    def __init__(self, data: bytes, fds: list[int]) -> None:
        self._rest = memoryview(data).cast("B")
        self._fds = fds  # They go with the first bytes.

    def send_rest(self, sock: socket.socket) -> None:
        while rest := self._rest:
            count = socket.send_fds(sock, [rest], self._fds) if self._fds else sock.send(rest)
            self._rest, self._fds = rest[count:], []
