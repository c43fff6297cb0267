"""Giving a channel to another loop, or its socket back to the caller."""

from __future__ import annotations

import socket
from collections.abc import Callable
from threading import get_ident
from typing import TYPE_CHECKING, Any

import anyio
import outcome

from .._bridge.cancellation import Ending, wait_for
from .._bridge.waiter import Waiter
from .._errors import LoopClosedError
from .._turn.executor import EventExecutor, turn_of
from .._turn.turn import Turn
from .blame import closed_error
from .handler import ChannelHandler
from .inbox import NOTHING
from .streams import MessageStream

if TYPE_CHECKING:
    from .channel import Channel


class _Handover:
    """Steps on the loops that, once begun, are seen through."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._waiter = Waiter()
        self._ending: Ending = None  # Set by the last step, before it wakes the caller.

    def request_cancel(self) -> None:
        pass

    def take_ending(self) -> Ending:
        return self._ending

    def end(self, fn: Callable[..., object], *args: Any) -> None:
        self._ending = outcome.capture(fn, *args)
        self._waiter.wake()

    async def perform(self, first_step: Callable[[], None], discard: Any = None) -> Any:
        await anyio.lowlevel.checkpoint_if_cancelled()
        # Posted even from the loop itself, so that no handler is in mid-event.
        if not self._channel._post(first_step):
            raise closed_error(self._channel)
        return await wait_for(self, self._waiter, discard=discard)


def _require_open(channel: Channel) -> None:
    if not channel.is_open or channel._close_requested:
        raise closed_error(channel)


async def move(channel: Channel, loop: EventExecutor) -> None:
    if not isinstance(loop, EventExecutor):
        raise TypeError(f"move_to() takes an EventLoop, such as group.next(), not {loop!r}")
    target, handover = turn_of(loop), _Handover(channel)
    connection, pipeline = channel._connection, channel._pipeline

    def leave() -> None:
        source = connection.turn
        if target is source or not channel.is_open or channel._close_requested:
            return handover.end(_require_open, channel)
        pipeline._head.fire_channel_unregistered()
        try:
            _require_open(channel)  # A handler may just have closed it.
            # Under the target's lock, so that it cannot end between admitting the channel
            # and hearing of it.
            with channel._lock, target.jobs.lock:
                if not target.jobs.admit(awaited=True):
                    raise LoopClosedError(f"{target.name} is shutting down")
                connection.leave_loop()
                pipeline._thread_id = 0
                channel._turn = target
                target.jobs.post(arrive, target)
        except Exception as error:
            pipeline._head.fire_channel_registered()
            handover.end(outcome.Error(error).unwrap)

    def arrive(turn: Turn) -> None:
        pipeline._thread_id = get_ident()
        connection.join_loop(turn)
        pipeline._head.fire_channel_registered()
        handover.end(lambda: None)
        channel._catch_up()

    await handover.perform(leave)


async def detach(channel: Channel) -> tuple[socket.socket, bytes]:
    if channel._tls is not None:
        raise RuntimeError("a TLS channel cannot be detached: its keys cannot leave with it")
    while True:
        await channel.drain()
        if result := await _release(channel):
            return result


async def _release(channel: Channel) -> tuple[socket.socket, bytes] | None:
    """None if something has been written since the channel was drained."""
    handover = _Handover(channel)
    connection = channel._connection

    def release() -> None:
        if connection.closing or connection.outbound.size:
            return handover.end(_require_open, channel)
        # Frames have lost their delimiters, so they are no longer the peer's bytes.
        frames = take_all() if _is_framed(channel) else []
        unread = connection.detach()
        # Removing the decoders, as closing does, moves what they hold into the inbox.
        channel.close_future.add_done_callback(lambda _: handover.end(collect, frames, unread))

    def take_all() -> list[Any]:
        return list(iter(lambda: channel._open_inbox().take(0), NOTHING))

    def collect(frames: list[Any], unread: bytes | None) -> tuple[socket.socket, bytes]:
        raw: list[Any] = []
        for message in take_all():
            is_raw = isinstance(message, bytes | bytearray | memoryview)
            (raw if is_raw else frames).append(message)
        for frame in frames:
            channel._open_inbox().put(frame, 0)  # They stay with the stream.
        return connection.sock, b"".join([*raw, unread or b""])

    def discard(unwanted: tuple[socket.socket, bytes] | None) -> None:
        if unwanted is not None:
            unwanted[0].close()

    result: tuple[socket.socket, bytes] | None = await handover.perform(release, discard)
    return result


def _is_framed(channel: Channel) -> bool:
    return isinstance(channel._stream, MessageStream) or any(
        not handler.sharable and type(handler).channel_read is not ChannelHandler.channel_read
        for handler in channel.pipeline
    )
