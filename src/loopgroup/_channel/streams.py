"""A channel as anyio streams, for a task on any thread.

Each call waits first and acts last, on the caller's own thread. So a call that is
cancelled has done nothing.
"""

from __future__ import annotations

import socket
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import ObjectStream, SocketAttribute, SocketStream, UDPSocket
from anyio.streams.tls import TLSAttribute

from .._bridge.cancellation import INTERRUPTIONS
from .._bridge.waiter import Waiter, checkpoint
from .blame import about, input_error, output_error
from .inbox import NOTHING, Inbox
from .outbound import as_bytes

if TYPE_CHECKING:
    from .channel import Channel

# How long a cancelled aclose() gives the loop to release the descriptor.
_ABORT_GRACE = 0.25


class _Ends:
    """What both kinds of stream do."""

    def __init__(self, channel: Channel, inbox: Inbox) -> None:
        self.channel = channel
        """The channel under this stream."""
        self._inbox = inbox
        # Only ever set to true, by any thread.
        self._is_closed = False
        self._told_of_loss = False

    def _take(self, max_bytes: int) -> Any:
        if self._is_closed:
            raise anyio.ClosedResourceError("this stream was closed")
        inbox = self._inbox
        message = inbox.take(max_bytes)
        if message is NOTHING:
            if inbox.is_spent():
                raise input_error(self.channel)
        elif inbox.was_full and inbox.claim_resume():
            self.channel._on_loop(self.channel._resume_reading)
        return message

    async def _wait_for_room(self) -> None:
        channel = self.channel
        while not self._is_closed:
            waiter = Waiter()
            with channel._lock:
                if not channel._must_wait_to_send():
                    break
                channel._senders = [*(channel._senders or ()), waiter]
            channel.flush()  # Unflushed writes count too, and would never leave.
            try:
                await waiter.wait()
            except BaseException:
                with channel._lock:
                    channel._senders = [w for w in channel._senders or () if w is not waiter]
                raise
        self._require_output()

    def _require_output(self) -> None:
        channel = self.channel
        if self._is_closed:
            raise anyio.ClosedResourceError("this stream was closed")
        if channel._output_shut:
            raise anyio.ClosedResourceError("EOF was already sent on this stream")
        if channel._close_requested or channel._connection.output_closed:
            self._told_of_loss = True
            raise output_error(channel)

    async def send_eof(self) -> None:
        """Send EOF (close_notify, over TLS) after what was sent. Receiving goes on."""
        await checkpoint()
        if self._is_closed:
            raise anyio.ClosedResourceError("this stream was closed")
        self.channel.flush()
        self.channel.shutdown_output()

    async def aclose(self) -> None:
        """Close once the kernel has taken what was sent.

        Raises `BrokenResourceError` if that takes more than the channel's `close_timeout`,
        or fails. If cancelled, it tries one write and aborts.
        """
        channel = self.channel
        self._is_closed = True
        self._inbox.end()
        channel.flush()
        closed = channel.close()
        try:
            await closed.wait()
        except INTERRUPTIONS:
            channel.abort()
            with anyio.move_on_after(_ABORT_GRACE, shield=True):
                await closed.wait()
            raise
        if channel._connection.lost_output and not self._told_of_loss:
            self._told_of_loss = True
            error = anyio.BrokenResourceError("the connection ended with bytes still unsent")
            raise about(channel, error) from channel._connection.error

    @property
    def _raw_socket(self) -> socket.socket:
        sock: socket.socket = self.channel._connection.sock
        return sock

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        channel = self.channel
        sock = self._raw_socket
        is_ip = sock.family in (socket.AF_INET, socket.AF_INET6)
        attributes: dict[Any, Callable[[], Any]] = {
            SocketAttribute.raw_socket: lambda: sock,
            SocketAttribute.family: lambda: sock.family,
        }
        for address, key, port_key in (
            (channel.local_address, SocketAttribute.local_address, SocketAttribute.local_port),
            (channel.remote_address, SocketAttribute.remote_address, SocketAttribute.remote_port),
        ):
            if address is not None:
                attributes[key] = _constant(_as_anyio_address(address) if is_ip else address)
                if is_ip:
                    attributes[port_key] = _constant(address[1])
        if channel._tls is not None:
            session = channel._tls.session
            attributes |= {
                TLSAttribute.alpn_protocol: session.selected_alpn_protocol,
                TLSAttribute.channel_binding_tls_unique: session.get_channel_binding,
                TLSAttribute.cipher: session.cipher,
                TLSAttribute.peer_certificate: session.getpeercert,
                TLSAttribute.peer_certificate_binary: lambda: session.getpeercert(True),
                TLSAttribute.server_side: lambda: session.server_side,
                TLSAttribute.shared_ciphers: session.shared_ciphers,
                TLSAttribute.standard_compatible: lambda: True,
                TLSAttribute.ssl_object: lambda: session,
                TLSAttribute.tls_version: session.version,
            }
        return attributes


class ByteStream(_Ends, SocketStream):
    """What `channel.stream()` gives. One task may receive, and one send, at a time."""

    def __init__(self, channel: Channel, inbox: Inbox) -> None:
        super().__init__(channel, inbox)
        self._tail = channel._pipeline._tail
        # Only to tell callers of their mistake. Two threads that both get past one of
        # these do no harm, since the inbox and the channel have their own locks.
        self._is_receiving = self._is_sending = False

    async def receive(self, max_bytes: int = 65536) -> bytes:
        return await self._receive(max_bytes, False)

    def __anext__(self) -> Coroutine[Any, Any, bytes]:
        return self._receive(65536, True)  # One frame fewer than anyio's, for each message.

    async def _receive(self, max_bytes: int, is_iterating: bool) -> bytes:
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
        if self._is_receiving:
            raise anyio.BusyResourceError("reading from")
        self._is_receiving = True
        waiter = None
        try:
            while True:
                waiter = self._inbox.waiter()
                await (checkpoint() if waiter is None else waiter.wait())
                data: bytes = self._take(max_bytes)
                if data is not NOTHING and data:  # To a byte stream, an empty frame is nothing.
                    return data
        except BaseException as error:
            if waiter is not None:
                self._inbox.forget(waiter)
            if is_iterating and isinstance(error, anyio.EndOfStream):
                raise StopAsyncIteration from None
            raise
        finally:
            self._is_receiving = False

    async def send(self, item: bytes) -> None:
        if type(item) is not bytes:
            item = as_bytes(item)
        if self._is_sending:
            raise anyio.BusyResourceError("writing to")
        self._is_sending = True
        try:
            await checkpoint()
            channel = self.channel
            if channel._close_requested or channel._output_shut or not channel.is_writable:
                await self._wait_for_room()
            self._tail.write_and_flush(item)
        finally:
            self._is_sending = False


class MessageStream(_Ends, ObjectStream[Any]):
    """What `channel.messages()` gives. Any number of tasks may share it."""

    async def receive(self) -> Any:
        while True:
            waiter = self._inbox.waiter()
            try:
                await (checkpoint() if waiter is None else waiter.wait())
            except BaseException:
                if waiter is not None:
                    self._inbox.forget(waiter)
                raise
            message = self._take(0)
            if message is not NOTHING:
                return message

    async def send(self, item: Any) -> None:
        await checkpoint()
        channel = self.channel
        if channel._close_requested or channel._output_shut or not channel.is_writable:
            await self._wait_for_room()
        channel.write_and_flush(item)


class DatagramStream(MessageStream, UDPSocket):
    """A datagram channel's `messages()`, which has anyio's `sendto` as well."""


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


def _as_anyio_address(address: tuple[Any, ...]) -> tuple[str, int]:
    host, port, *ipv6 = address
    return (f"{host}%{ipv6[1]}" if ipv6 and ipv6[1] else host), port
