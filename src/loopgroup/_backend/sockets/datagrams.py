"""anyio's UDP and Unix datagram sockets. Datagrams wait in the kernel until they are asked for."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable
from typing import Any

import anyio.abc
from anyio.abc import UDPPacketType, UNIXDatagramPacketType

from ..._errors import logger
from ..._socket.sockets import as_pair
from .direct import DirectResource

_LARGEST = 65536
# Any other error concerns one datagram, perhaps an earlier one, by ICMP. As on anyio's asyncio
# backend it is not raised, since a server would then stop for the sake of one peer.
_RAISED = {errno.EAGAIN, errno.EBADF, errno.ENOTSOCK}


class UDPSocket(DirectResource, anyio.abc.UDPSocket):
    async def receive(self) -> UDPPacketType:
        data, address = await self.direct.read(_receive_udp, self.direct.sock.recvfrom)
        return data, as_pair(address) if type(address) is tuple and len(address) > 2 else address

    async def send(self, item: UDPPacketType) -> None:
        await self.direct.write(_send_udp, self.direct.sock, *item)


class ConnectedUDPSocket(DirectResource, anyio.abc.ConnectedUDPSocket):
    async def receive(self) -> bytes:
        data: bytes = await self.direct.read(_receive_udp, self.direct.sock.recv)
        return data

    async def send(self, item: bytes) -> None:
        await self.direct.write(_send_udp, self.direct.sock, item, None)


class UNIXDatagramSocket(DirectResource, anyio.abc.UNIXDatagramSocket):
    async def receive(self) -> UNIXDatagramPacketType:
        return await self.direct.read(self.direct.sock.recvfrom, _LARGEST)

    async def send(self, item: UNIXDatagramPacketType) -> None:
        # Only a connected socket is told when its peer's queue has room.
        await self.direct.write(self.direct.sock.sendto, *item, polls=True)


class ConnectedUNIXDatagramSocket(DirectResource, anyio.abc.ConnectedUNIXDatagramSocket):
    async def receive(self) -> bytes:
        return await self.direct.read(self.direct.sock.recv, _LARGEST)

    async def send(self, item: bytes) -> None:
        await self.direct.write(self.direct.sock.send, item)


def _receive_udp(receive: Callable[[int], Any]) -> Any:
    try:
        return receive(_LARGEST)
    except OSError as error:
        if error.errno in _RAISED:
            raise
        logger.debug("an earlier datagram was not delivered: %s", error)
    raise BlockingIOError


def _send_udp(sock: socket.socket, data: bytes, address: Any) -> None:
    for is_last_try in (False, True):  # An earlier datagram's error is reported only once.
        try:
            sock.send(data) if address is None else sock.sendto(data, address)
            return
        except OSError as error:
            if error.errno in _RAISED:
                raise
            if is_last_try:
                logger.warning("dropped a datagram for %r: %s", address or "the peer", error)
