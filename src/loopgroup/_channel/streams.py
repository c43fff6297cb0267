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
from . import operations, stream_io
from .core import Core
from .errors import broken_error
from .inbox import NOTHING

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

    def __init__(self, channel: Channel, core: Core) -> None:
        self.channel = channel
        """The channel under this stream."""
        self._core = core

    @protected
    async def send_eof(self) -> None:
        """Send EOF (close_notify, over TLS) after what was sent. Receiving goes on."""
        await checkpoint()
        stream_io.require_stream(self._core)
        stream_io.raise_send_error(self._core, True)
        self._core.shutdown_output(True)

    @protected
    async def send_file(self, file: BinaryFile, offset: int = 0, count: int | None = None) -> int:
        """Send `count` bytes of a binary file from `offset`, or up to its end. Return how many.

        It keeps its place among other writes, and leaves the file after the last byte sent.
        If it is cancelled after any byte has gone, the channel is aborted.
        """
        core = self._core
        stream_io.begin_sending(core, isinstance(self, ByteStream))
        try:
            stream_io.require_output(core)
            stream_io.raise_send_error(core, True)
            return await operations.send_file(core, file, offset, count)
        finally:
            stream_io.end_sending(core, False)

    @protected
    async def aclose(self) -> None:
        """Close once the kernel has taken what was sent.

        Raises `BrokenResourceError` if that fails, or if the peer takes nothing for the
        channel's `close_timeout`. If cancelled, it tries one write and aborts.
        """
        core = self._core
        watchers = core.watchers().tasks
        self._begin_closing()
        try:
            await checkpoint()
            await wait_until(watchers, lambda: core.is_closed)
        except interruptions():
            self.channel.abort()
            with anyio.move_on_after(_ABORT_GRACE, shield=True):
                await wait_until(watchers, lambda: core.is_closed)
            raise
        if core.waiting_bytes():  # Sends that came after the close, which the loop has yet to drop.
            await operations.wait_drained(core)
        if core.send_errors is not None and (errors := core.send_errors.take_all()):
            raise errors.pop(0)
        if core.connection.lost_output and not core.told_of_loss:
            core.told_of_loss = True
            text = "the connection ended with bytes still unsent"
            raise broken_error(core, core.connection.error, text)

    @protected
    def _begin_closing(self) -> None:
        self._core.flush_and_close(True)

    @property
    def _raw_socket(self) -> socket.socket:
        sock: socket.socket = self._core.connection.sock
        return sock

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return {**attributes_of(self._core.connection), CHANNEL: lambda: self.channel}


class ByteStream(_Stream, SocketStream):
    """What `channel.stream()` gives. One task may receive, and one send, at a time."""

    @protected
    async def receive(self, max_bytes: int = 65536) -> bytes:
        if max_bytes < 1:
            raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
        data: bytes = await stream_io.receive(self._core, max_bytes, False)
        return data

    @protected
    async def __anext__(self) -> bytes:
        # Not the compiled coroutine itself: as a task's own, it breaks `python -m asyncio ps`.
        data: bytes = await stream_io.receive(self._core, 65536, True)
        return data

    @protected
    async def send(self, item: bytes | bytearray | memoryview) -> None:
        await stream_io.send(self._core, item, True)

    @protected
    async def wait_writable(self) -> None:
        """Wait as `send` would, and raise what it would, without sending."""
        await stream_io.send(self._core, NOTHING, True)


class MessageStream(_Stream, ObjectStream[T]):
    """What `channel.messages()` gives. Any number of tasks may share it."""

    @protected
    async def receive(self) -> T:
        message: T = await stream_io.receive(self._core, 0, False)
        return message

    @protected
    async def __anext__(self) -> T:
        message: T = await stream_io.receive(self._core, 0, True)
        return message

    @protected
    async def send(self, item: T) -> None:
        """If an encoder refuses it, this raises; from another thread, the task's next call does."""
        await stream_io.send(self._core, item, False)


class DatagramStream(MessageStream[Any], UDPSocket):
    """A datagram channel's `messages()`, which has anyio's `sendto` as well."""

    @protected
    async def send_file(self, file: BinaryFile, offset: int = 0, count: int | None = None) -> int:
        raise TypeError("a file needs a stream socket, and this channel has a datagram socket")
