"""Ready-made handlers: idle timeouts and logging."""

from __future__ import annotations

import enum
import logging
from dataclasses import dataclass
from typing import Any

from ._checks import require_seconds
from ._errors import PeerError, logger
from ._pipeline.context import HandlerContext
from ._pipeline.handler import ChannelHandler

__all__ = ["Idle", "IdleState", "IdleStateHandler", "IdleTimeoutError", "LoggingHandler"]

_ROUNDING = 1e-6  # Seconds by which a timer that is on time may seem early.


class IdleState(enum.Enum):
    """What has not happened for too long."""

    READ = "nothing was received"
    WRITE = "nothing was sent"
    BOTH = "nothing was received or sent"


@dataclass(frozen=True)
class Idle:
    """The user event of an `IdleStateHandler`. It repeats for as long as the silence lasts."""

    state: IdleState
    first: bool


class IdleTimeoutError(PeerError):
    """An `IdleStateHandler` with `close=True` ended the connection."""


class IdleStateHandler(ChannelHandler):
    """Fires `Idle` after that many seconds without a read, a write, or either.

    A write counts for as long as the peer takes bytes, and a read is not missed while we
    ourselves have paused reading. With `close`, it raises `IdleTimeoutError` instead, which ends
    the connection. Traffic only notes the time; the timers look at that when they expire.
    """

    sharable = False

    def __init__(
        self,
        read: float | None = None,
        write: float | None = None,
        both: float | None = None,
        *,
        close: bool = False,
    ) -> None:
        limits = {IdleState.READ: read, IdleState.WRITE: write, IdleState.BOTH: both}
        for state, limit in limits.items():
            if limit is not None:
                require_seconds(limit, state.name.lower())
        self._limits = {state: max(limit, 0.001) for state, limit in limits.items() if limit}
        self._closes = close
        # The channel's loop only.
        self._reported: dict[IdleState, float] = {}  # How long the silence had lasted by then.

    def handler_added(self, ctx: HandlerContext) -> None:
        ctx.channel.idle_times()  # From now on, the channel keeps them.
        self._reported.clear()
        for state, limit in self._limits.items():
            ctx.call_later(limit, self._check, ctx, state)

    def _check(self, ctx: HandlerContext, state: IdleState) -> None:
        limit, idle = self._limits[state], _idle_time(ctx, state)
        if idle < limit - _ROUNDING:
            self._reported.pop(state, None)
            ctx.call_later(limit - idle, self._check, ctx, state)
            return
        ctx.call_later(limit, self._check, ctx, state)
        # The same silence would have grown by a whole limit.
        is_first = state not in self._reported or idle < self._reported[state] + limit / 2
        self._reported[state] = idle
        if self._closes:
            ctx.fire_exception_caught(IdleTimeoutError(f"{state.value} for {limit:g} s"))
        else:
            ctx.fire_user_event(Idle(state, is_first))


def _idle_time(ctx: HandlerContext, state: IdleState) -> float:
    channel = ctx.channel
    reading, writing = channel.idle_times()
    if state is IdleState.READ:
        return reading
    # A pause excuses the peer's silence, but not its leaving our bytes untaken.
    if state is IdleState.WRITE or (channel.pending_bytes and not channel.is_reading):
        return writing
    return min(reading, writing)


class LoggingHandler(ChannelHandler):
    """Logs each event that passes it, in both directions, under "loopgroup".

    Messages are shown by `repr`, cut to `max_length` characters, so a peer cannot forge a
    line of the log or flood it.
    """

    def __init__(self, level: int = logging.DEBUG, *, max_length: int = 200) -> None:
        self._level = level
        self._max_length = max_length

    def _log(self, ctx: HandlerContext, event: str, *details: Any) -> None:
        if not logger.isEnabledFor(self._level):
            return
        shown = ""
        for detail in details:
            is_sliceable = isinstance(detail, bytes | bytearray | str)
            text = repr(detail[: self._max_length] if is_sliceable else detail)
            if not text.isprintable():  # An object's own repr may quote the peer unescaped.
                text = repr(text)
            shown = f" {text[: self._max_length]}{'...' * (len(text) > self._max_length)}"
        logger.log(self._level, "%r %s%s", ctx.channel, event, shown)

    def channel_registered(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_registered")
        ctx.fire_channel_registered()

    def channel_active(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_active")
        ctx.fire_channel_active()

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        self._log(ctx, "channel_read", message)
        ctx.fire_channel_read(message)

    def channel_read_complete(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_read_complete")
        ctx.fire_channel_read_complete()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_writability_changed", ctx.channel.is_writable)
        ctx.fire_channel_writability_changed()

    def channel_input_shutdown(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_input_shutdown")
        ctx.fire_channel_input_shutdown()

    def user_event(self, ctx: HandlerContext, event: object) -> None:
        self._log(ctx, "user_event", event)
        ctx.fire_user_event(event)

    def exception_caught(self, ctx: HandlerContext, exception: BaseException) -> None:
        self._log(ctx, "exception_caught", exception)
        ctx.fire_exception_caught(exception)

    def channel_inactive(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_inactive")
        ctx.fire_channel_inactive()

    def channel_unregistered(self, ctx: HandlerContext) -> None:
        self._log(ctx, "channel_unregistered")
        ctx.fire_channel_unregistered()

    def write(self, ctx: HandlerContext, message: Any) -> None:
        self._log(ctx, "write", message)
        ctx.write(message)

    def flush(self, ctx: HandlerContext) -> None:
        self._log(ctx, "flush")
        ctx.flush()

    def close(self, ctx: HandlerContext) -> None:
        self._log(ctx, "close")
        ctx.close()
