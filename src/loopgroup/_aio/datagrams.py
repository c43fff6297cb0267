"""Batches for asyncio's own datagram transport, on an IP socket.

Loop thread only, except for is_reading(), and for sendto() and send_gathered(), which check.
"""

from __future__ import annotations

import socket
import weakref
from collections.abc import Callable
from typing import Any

from .._clock import monotonic
from .._selectors.contract import DATAGRAMS_PER_CALL, Datagram
from .._turn.poller import SEND_DELAY
from .._turn.turn import Turn


class DatagramBatches:
    """Reads many at once, and sends the answers to them at once.

    The stock loop delivers one a turn, and protocols count on that: anyio's drops whatever its
    task has not kept up with. So the next is delivered early only if nothing else could run first.
    """

    def __init__(
        self, turn: Turn, sock: socket.socket, transport: Any, send_alone: Callable[..., None]
    ) -> None:
        # Set once, so any thread may read them.
        self._turn = turn
        self._callbacks = turn.callbacks
        self._sock = sock
        self._family = int(sock.family)
        self._transport = transport
        self._send_alone = send_alone
        # A connected socket's sends also report errors, which a batch could lose.
        self._may_gather = transport.get_extra_info("peername") is None
        # Loop thread only.
        self._unread: list[Datagram] = []  # The oldest is last.
        self._gathered: list[Datagram] = []
        # The loop's thread sets these flags, and any thread may read them.
        self._is_gathering = self._is_queued = False
        self.is_paused = False

    def spent(self) -> DatagramBatches:
        """An empty one, for a transport that has closed, which it does not keep alive."""
        return DatagramBatches(self._turn, self._sock, weakref.proxy(self._transport), _drop)

    def is_reading(self) -> bool:
        return not (self.is_paused or self._transport.is_closing())

    def read(self) -> None:
        if self._is_queued:
            return
        if not self._unread:
            selector = self._turn.poller.selector
            try:
                self._unread = selector.receive_datagrams(self._sock, DATAGRAMS_PER_CALL)
            except OSError as error:
                self._transport.get_protocol().error_received(error)
            self._unread.reverse()
        self._deliver()

    def resume(self) -> None:
        if self._unread and not self._is_queued and self.is_reading():
            self._is_queued = True
            self._callbacks.call_soon(self._deliver)

    def _deliver(self) -> None:
        transport, unread, callbacks = self._transport, self._unread, self._callbacks
        self._is_queued = False
        self._is_gathering = self._may_gather and len(unread) > 1
        deadline = monotonic() + SEND_DELAY
        try:
            while unread and self.is_reading():
                data, address = unread.pop()
                transport.get_protocol().datagram_received(data, address)
                if callbacks.ready or callbacks.has_foreign or monotonic() >= deadline:
                    break
        finally:
            self._is_gathering = False
            self.send_gathered()
            self.resume()

    def sendto(self, data: Any, addr: Any = None) -> None:
        if self._is_gathering and not self._callbacks.is_foreign():
            # Whether an empty one is sent depends on the Python, so asyncio's code decides.
            if type(data) is bytes and data and type(addr) is tuple:
                self._gathered.append((data, addr))
                if len(self._gathered) >= DATAGRAMS_PER_CALL:
                    self.send_gathered()
                return
            self.send_gathered()
        self._send_alone(data, addr)

    def send_gathered(self) -> None:
        if self._callbacks.is_foreign() or not self._gathered:
            return
        batch, self._gathered = tuple(self._gathered), []
        # What error_received() sends from here on goes alone, and so cannot come back here.
        self._is_gathering, was_gathering = False, self._is_gathering
        sent = 0
        if not self._transport.get_write_buffer_size():
            try:
                sent = self._turn.poller.selector.send_datagrams(self._sock, self._family, batch)
            except OSError:
                pass  # The transport meets the same, and knows what to do about it.
        for data, address in batch[sent:]:
            self._send_alone(data, address)
        self._is_gathering = was_gathering and not self._transport.is_closing()


def _drop(data: Any, address: Any) -> None:
    pass
