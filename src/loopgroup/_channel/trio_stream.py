"""A channel as a trio stream, for libraries that take one."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

import anyio
import trio

from .._errors import PeerError
from .._interrupts import protected
from .streams import ByteStream


class TrioStream(trio.abc.HalfCloseableStream):
    """What `channel.trio_stream()` gives: `channel.stream()`, with trio's names and exceptions."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.channel = stream.channel
        """The channel under this stream."""
        self._is_sending = False  # Only to tell callers of their mistake, as the stream's own.
        self._has_sent_eof = False  # Whoever is sending.

    @protected
    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        size = 65536 if max_bytes is None else operator.index(max_bytes)
        with _trio_exceptions():
            try:
                return await self._stream.receive(size)
            except anyio.EndOfStream:
                return b""

    @protected
    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        with self._sending():
            await self._stream.send(data)

    @protected
    async def wait_send_all_might_not_block(self) -> None:
        with self._sending():
            await self._stream.wait_writable()

    @protected
    async def send_eof(self) -> None:
        with self._sending():
            if not self.channel.is_open and not self._has_sent_eof:
                await self._stream.wait_writable()  # Raises why. anyio's send_eof keeps quiet.
            await self._stream.send_eof()
            self._has_sent_eof = True

    @protected
    async def aclose(self) -> None:
        with _trio_exceptions():
            await self._stream.aclose()

    @contextlib.contextmanager
    def _sending(self) -> Iterator[None]:
        if self._is_sending:
            raise trio.BusyResourceError("another task is already sending on this stream")
        self._is_sending = True
        try:
            with _trio_exceptions():
                yield
        finally:
            self._is_sending = False


@contextlib.contextmanager
def _trio_exceptions() -> Iterator[None]:
    try:
        yield
    except (anyio.BrokenResourceError, PeerError) as error:
        raise trio.BrokenResourceError(*error.args) from error
    except anyio.ClosedResourceError as error:
        raise trio.ClosedResourceError(*error.args) from error
    except anyio.BusyResourceError as error:
        raise trio.BusyResourceError(*error.args) from error
