"""Joining two streams, as a proxy does."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio
import anyio.abc

from .._bridge.parking_lot import wait_until
from .._channel.channel import channel_under, core_of
from .._channel.core import Core
from .._channel.errors import output_error
from .._errors import PeerError, drop_tracebacks
from .._pipeline.order import CALL
from .._socket import sockets
from .._socket.closing import Limit, set_limit
from .._socket.progress import Progress
from .._socket.states import Output

_CHUNK = 1024 * 1024  # More than a channel reads in a turn, so that none is cut and copied.
# Once one end has gone, how long the other may go without taking any of its last bytes.
_PATIENCE = 10.0
_LOOK_INTERVAL = 0.01
_BROKEN = Output.BROKEN
_UNSEEN = -1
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
    TRUNCATED = "the source failed, and the sink has been given what came before that"
    BROKEN = "the sink failed"
    DELIVERED = "the sink has been closed in good order"


@dataclass
class _Direction:
    source: anyio.abc.ByteStream
    sink: anyio.abc.ByteStream
    flow: _Flow = _Flow.OPEN
    count: int = 0
    progress: Progress | None = None  # The source's loop changes it, if idle_times() is called.

    def link(self) -> None:
        """While the sink's peer holds the source back, its progress stands for the source's."""
        source, sink = _core_under(self.source), _core_under(self.sink)
        if source is not None and sink is not None:
            self.progress = Progress(sink.connection.writer.delivered, 0.0)
            self.progress.count = _UNSEEN  # So that the first look counts as progress.
            source.ask(functools.partial(setattr, source, "downstream"), self.progress, CALL)

    def is_seen_stalled(self) -> bool:
        progress = self.progress
        return progress is not None and progress.count == progress.measure()


class _Relay:
    """The calling task's thread only."""

    def __init__(self, one: anyio.abc.ByteStream, other: anyio.abc.ByteStream) -> None:
        self._directions = _Direction(one, other), _Direction(other, one)
        # One for each task. A task that ended as cancelled would leave its frames in a cycle.
        self._scopes = [anyio.CancelScope() for _ in range(4)]
        self._failure: Exception | None = None

    async def run(self) -> tuple[int, int]:
        try:
            for direction in self._directions:
                direction.link()
            async with anyio.create_task_group() as tasks:
                steps = itertools.product((self._copy, self._watch_sink), self._directions)
                for scope, (step, direction) in zip(self._scopes, steps, strict=True):
                    tasks.start_soon(_run_in, scope, step, direction, name=step.__qualname__)
            for direction in self._directions:
                if direction.flow is _Flow.ENDED:
                    await self._deliver(direction)
                elif direction.flow is _Flow.TRUNCATED and (sink := _core_under(direction.sink)):
                    await _wait_until_received(sink)
        finally:
            await _reset(
                [each.sink for each in self._directions if each.flow is not _Flow.DELIVERED]
            )
        if self._failure is not None:
            drop_tracebacks(self._failure)  # They have frames of this relay, which keeps it.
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
                    self._stop(each, _Flow.TRUNCATED if each is direction else _Flow.BROKEN, error)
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
        if (sink := _core_under(direction.sink)) is not None:
            gone, lot = sink.connection, sink.watchers().tasks
            await wait_until(lot, lambda: sink.is_closed or gone.output is _BROKEN)
            opposite = next(each for each in self._directions if each is not direction)
            # If an idle timeout has given up on a stalled peer, that peer gets no more time.
            gives_up = not isinstance(gone.error, OSError) and opposite.is_seen_stalled()
            for each in self._directions if gives_up else (direction,):
                self._stop(each, _Flow.BROKEN, output_error(sink))

    def _stop(self, direction: _Direction, flow: _Flow, error: Exception) -> None:
        if direction.flow is _Flow.OPEN:
            direction.flow = flow
            self._failure = self._failure or error
            self._set_deadline()
            for each in self._directions:
                if each.flow in (_Flow.OPEN, _Flow.TRUNCATED) and (sink := _core_under(each.sink)):
                    sink.ask(_limit_stall, sink, CALL)

    def _set_deadline(self) -> None:
        sinks = [each.sink for each in self._directions if each.flow is _Flow.OPEN]
        if not sinks:
            for scope in self._scopes:
                scope.cancel()
        elif self._failure is not None and _core_under(sinks[0]) is None:
            # Of another library's stream, all that we see is that it takes a chunk.
            for scope in self._scopes:
                scope.deadline = anyio.current_time() + _PATIENCE

    async def _deliver(self, direction: _Direction) -> None:
        try:
            await direction.sink.aclose()
        except _FAILURES as error:
            self._failure = self._failure or error
        else:
            direction.flow = _Flow.DELIVERED


async def _run_in(
    scope: anyio.CancelScope, step: Callable[[_Direction], Awaitable[None]], direction: _Direction
) -> None:
    with scope:
        await step(direction)


def _core_under(stream: anyio.abc.ByteStream) -> Core | None:
    channel = channel_under(stream)
    return None if channel is None else core_of(channel)


def _limit_stall(sink: Core) -> None:
    set_limit(sink.connection, Limit.STALL, _PATIENCE)


async def _wait_until_received(sink: Core) -> None:
    """A reset drops what is on its way, which may be the end of a complete reply.

    No event says that the kernel's queue has shrunk, so this looks from time to time.
    """
    connection = sink.connection
    while not connection.closing and sink.pending_bytes() + sockets.unacknowledged(connection.sock):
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
