"""Joining two streams, as a proxy does."""

from __future__ import annotations

import contextlib
import enum
from dataclasses import dataclass
from math import inf

import anyio
import anyio.abc

from .._channel.blame import output_error
from .._channel.channel import Channel, channel_under, core_of
from .._errors import PeerError
from .._socket import sockets

_CHUNK = 1024 * 1024  # More than a channel reads in a turn, so that none is cut and copied.
# Once one end has gone, how long the other may go without taking any of its last bytes.
_PATIENCE = 10.0
_LOOK_INTERVAL = 0.01
_FAILURES = (anyio.BrokenResourceError, anyio.ClosedResourceError, PeerError, OSError)


class RelayError(PeerError, anyio.BrokenResourceError):
    """One of the connections in a `relay` failed. `__cause__` says how.

    It is a `PeerError`, so in a service it costs that connection only, whichever end failed.
    """


async def relay(one: anyio.abc.ByteStream, other: anyio.abc.ByteStream) -> tuple[int, int]:
    """Copy bytes both ways until each side has sent EOF, and close both streams.

    Returns how many came from `one`, and how many from `other`. A slow reader slows its
    writer, and an EOF is passed on while the other direction continues.

    If a connection fails, this raises `RelayError`. Then, and if it is cancelled, a peer
    that has not been given everything is reset, so that it cannot take a part for the whole.
    """
    for stream in (one, other):
        if not isinstance(stream, anyio.abc.ByteStream):
            raise TypeError(
                f"relay() takes two byte streams, such as channel.stream(), not {stream!r}"
            )
    if one is other:
        raise ValueError("relay() was given one stream twice: pass both ends")
    return await _Relay(one, other).run()


class _Flow(enum.Enum):
    OPEN = "more may come"
    ENDED = "the sink has been given everything, and EOF"
    CUT = "the source failed, and the sink has been given what came before that"
    BROKEN = "the sink failed"
    DELIVERED = "the sink has been closed in good order"


@dataclass
class _Direction:
    source: anyio.abc.ByteStream
    sink: anyio.abc.ByteStream
    flow: _Flow = _Flow.OPEN
    count: int = 0


class _Relay:
    """The calling task's thread only."""

    def __init__(self, one: anyio.abc.ByteStream, other: anyio.abc.ByteStream) -> None:
        self._directions = _Direction(one, other), _Direction(other, one)
        self._tasks = anyio.create_task_group()
        self._failure: Exception | None = None

    async def run(self) -> tuple[int, int]:
        try:
            async with self._tasks:
                for direction in self._directions:
                    self._tasks.start_soon(self._copy, direction)
                    self._tasks.start_soon(self._watch_sink, direction)
            for direction in self._directions:
                if direction.flow is _Flow.ENDED:
                    await self._deliver(direction)
                elif direction.flow is _Flow.CUT and (channel := channel_under(direction.sink)):
                    await _wait_until_received(channel)
        finally:
            await _reset(
                [each.sink for each in self._directions if each.flow is not _Flow.DELIVERED]
            )
        if self._failure is not None:
            raise RelayError(f"a relayed connection failed: {self._failure!r}") from self._failure
        return self._directions[0].count, self._directions[1].count

    async def _copy(self, direction: _Direction) -> None:
        # It reads on when the sink has gone. A client that is refused in mid-upload may not
        # look at the refusal until it has sent the rest.
        while True:
            try:
                chunk = await direction.source.receive(_CHUNK)
            except anyio.EndOfStream:
                return await self._pass_on(direction, None)
            except _FAILURES as error:
                for each in self._directions:
                    self._stop(each, _Flow.CUT if each is direction else _Flow.BROKEN, error)
                return
            await self._pass_on(direction, chunk)

    async def _pass_on(self, direction: _Direction, chunk: bytes | None) -> None:
        if direction.flow is not _Flow.OPEN:
            return
        try:
            await (direction.sink.send_eof() if chunk is None else direction.sink.send(chunk))
        except _FAILURES as error:
            return self._stop(direction, _Flow.BROKEN, error)
        if chunk is None:
            direction.flow = _Flow.ENDED
        else:
            direction.count += len(chunk)
        if chunk is None or self._failure is not None:
            self._set_deadline()

    async def _watch_sink(self, direction: _Direction) -> None:
        """Neither copy would notice this close if both were waiting for the other peer."""
        if (channel := channel_under(direction.sink)) is not None:
            await channel.close_future.wait()
            self._stop(direction, _Flow.BROKEN, output_error(core_of(channel).mailbox))

    def _stop(self, direction: _Direction, flow: _Flow, error: Exception) -> None:
        if direction.flow is _Flow.OPEN:
            direction.flow = flow
            self._failure = self._failure or error
            self._set_deadline()

    def _set_deadline(self) -> None:
        if all(direction.flow is not _Flow.OPEN for direction in self._directions):
            self._tasks.cancel_scope.cancel()
        elif self._failure is not None:
            self._tasks.cancel_scope.deadline = anyio.current_time() + _PATIENCE

    async def _deliver(self, direction: _Direction) -> None:
        try:
            await direction.sink.aclose()
        except _FAILURES as error:
            self._failure = self._failure or error
        else:
            direction.flow = _Flow.DELIVERED


async def _wait_until_received(channel: Channel) -> None:
    """A reset drops what is on its way, which may be the end of a complete reply.

    No event says that the kernel's queue has shrunk, so this looks from time to time.
    """
    sock, least = channel.extra(anyio.abc.SocketAttribute.raw_socket), inf
    with anyio.CancelScope() as patience:
        while channel.is_open and (left := channel.pending_bytes + sockets.unacknowledged(sock)):
            if left < least:
                least, patience.deadline = left, anyio.current_time() + _PATIENCE
            await anyio.sleep(_LOOK_INTERVAL)


async def _reset(streams: list[anyio.abc.ByteStream]) -> None:
    # All before the first wait, which a Task.cancel() could end.
    channels = [channel_under(stream) for stream in streams]
    for ours in filter(None, channels):
        ours.abort(reset=True)
    # Ours are awaited to their end, so that an owner's `async with` has no loss left to report.
    for stream, channel in zip(streams, channels, strict=True):
        grace = 0 if channel is None else _PATIENCE
        with contextlib.suppress(*_FAILURES), anyio.move_on_after(grace, shield=True):
            await stream.aclose()
