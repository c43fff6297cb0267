"""A channel as anyio streams."""

from __future__ import annotations

import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import anyio
from anyio.abc import ObjectStream, SocketStream, UDPSocket

from .._bridge.cancellation import interruptions
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import checkpoint
from .._interrupts import protected
from .._socket.attributes import attributes_of
from .._socket.file_region import BinaryFile
from . import operations
from .blame import broken_error
from .core import Core
from .inbox import NOTHING
from .stream_io import StreamIO

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from .channel import Channel  # These public types name each other.

    T = TypeVar("T", default=Any)
else:
    from typing import TypeVar

    T = TypeVar("T")

# The extra attribute that leads to the channel, even through anyio's wrappers.
CHANNEL = object()

# How long a cancelled aclose() gives the loop to release the descriptor.
_ABORT_GRACE = 0.25


class _Stream:
    """What both kinds do."""

    def __init__(self, core: Core, is_exclusive: bool = False) -> None:
        self.channel: Channel = core.channel
        """The channel under this stream."""
        self._core = core
        self._io = StreamIO(core, is_exclusive)

    @protected
    async def send_eof(self) -> None:
        """Send EOF (close_notify, over TLS) after what was sent. Receiving goes on."""
        await checkpoint()
        if self._core.mailbox.is_stream_closed:
            raise anyio.ClosedResourceError("this stream was closed")
        self._io.raise_refusal(True)
        if self._core.mailbox.is_owner():
            self._core.mailbox.run_posted()
        self.channel.flush()
        self.channel.shutdown_output()

    @protected
    async def send_file(self, file: BinaryFile, offset: int = 0, count: int | None = None) -> int:
        """Send `count` bytes of a binary file from `offset`, or up to its end. Return how many.

        It keeps its place among other writes, and leaves the file after the last byte sent.
        If it is cancelled after any byte has gone, the channel is aborted.
        """
        self._io.begin_sending()
        try:
            self._io.require_output()
            self._io.raise_refusal(True)
            return await operations.send_file(self._core, file, offset, count)
        finally:
            self._io.is_sending = False

    @protected
    async def aclose(self) -> None:
        """Close once the kernel has taken what was sent.

        Raises `BrokenResourceError` if that fails, or if the peer takes nothing for the
        channel's `close_timeout`. If cancelled, it tries one write and aborts.
        """
        core, mailbox = self._core, self._core.mailbox
        watchers = mailbox.watchers()
        self._begin_closing()
        try:
            await checkpoint()
            await wait_until(watchers, lambda: mailbox.is_closed)
        except interruptions():
            self.channel.abort()
            with anyio.move_on_after(_ABORT_GRACE, shield=True):
                await wait_until(watchers, lambda: mailbox.is_closed)
            raise
        if mailbox.has_backlog(0):  # Sends that the close overtook, which the loop has yet to drop.
            await operations.wait_drained(core)
        if mailbox.refusals and core.refusals is not None:
            for refusal in core.refusals.take_all():
                raise refusal
        if core.connection.lost_output and not self._io.told_of_loss:
            self._io.told_of_loss = True
            text = "the connection ended with bytes still unsent"
            raise broken_error(mailbox, core.connection.error, text)

    @protected
    def _begin_closing(self) -> None:
        mailbox = self._core.mailbox
        mailbox.is_stream_closed = mailbox.is_closing = True
        mailbox.end_input()
        mailbox.wake_senders()
        mailbox.call(self._core.flush_and_close)

    @property
    def _raw_socket(self) -> socket.socket:
        sock: socket.socket = self._core.connection.sock
        return sock

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {**attributes_of(self._core.connection), CHANNEL: lambda: self.channel}


class ByteStream(_Stream, SocketStream):
    """What `channel.stream()` gives. One task may receive, and one send, at a time."""

    def __init__(self, core: Core) -> None:
        super().__init__(core, True)

    @protected
    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
        data: bytes = await self._io.receive(max_bytes, False)
        return data

    @protected
    async def __anext__(self) -> bytes:
        # Not the compiled coroutine itself: as a task's own, it breaks `python -m asyncio ps`.
        data: bytes = await self._io.receive(65536, True)
        return data

    @protected
    async def send(self, item: bytes | bytearray | memoryview) -> None:
        await self._io.send(item)

    @protected
    async def wait_writable(self) -> None:
        """Wait as `send` would, and raise what it would, without sending."""
        await self._io.send(NOTHING)


class MessageStream(_Stream, ObjectStream[T]):
    """What `channel.messages()` gives. Any number of tasks may share it."""

    @protected
    async def receive(self) -> T:
        message: T = await self._io.receive(0, False)
        return message

    @protected
    async def __anext__(self) -> T:
        message: T = await self._io.receive(0, True)
        return message

    @protected
    async def send(self, item: T) -> None:
        """If an encoder refuses it, this raises; from another thread, the task's next call does."""
        await self._io.send(item)


class DatagramStream(MessageStream[Any], UDPSocket):
    """A datagram channel's `messages()`, which has anyio's `sendto` as well."""

    @protected
    async def send_file(self, file: BinaryFile, offset: int = 0, count: int | None = None) -> int:
        raise TypeError("a file needs a stream socket, and this channel has a datagram socket")
