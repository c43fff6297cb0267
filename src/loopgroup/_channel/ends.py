"""Both ends of a pipeline: where the connection's news enters it, and what falls off it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .connection import BY_BACKLOG, BY_FULL_INBOX, Connection
from .face import Face, Sink
from .handler import ChannelHandler
from .inbox import Inbox
from .pipeline import HandlerContext, Pipeline

if TYPE_CHECKING:
    from .channel import Channel

# A served pipeline that keeps answering a peer that never reads stops reading here.
BACKLOG_LIMIT = 16 * 1024 * 1024


class PipelineFace(Face):
    __slots__ = ("_connection", "_head", "_inbox", "_pipeline", "limits_backlog")

    def __init__(self, connection: Connection, pipeline: Pipeline) -> None:
        self._connection = connection
        self._pipeline = pipeline
        self._head = pipeline._head
        self.limits_backlog = False
        # Where the tail would put what no handler reads, if that is known yet.
        self._inbox: Inbox | None = None

    def on_data(self, data: Any) -> None:
        pipeline = self._pipeline
        if self._head._reader is not pipeline._tail:
            if type(data) is bytes:
                pipeline._unkept_bytes += len(data)
            self._head._pass_read(data)
        elif self._inbox is None:
            self._head._pass_read(data)
            self._inbox = pipeline.channel._inbox
        elif self._inbox.put(data, pipeline._thread_id):
            self._connection.pause(BY_FULL_INBOX)
        self._head._pass_read_complete()
        if self.limits_backlog and self._connection.outbound.flushed_size > BACKLOG_LIMIT:
            self._connection.pause(BY_BACKLOG)

    def on_eof(self) -> None:
        self._pipeline.channel._input_ended()

    def on_writability(self) -> None:
        connection = self._connection
        if connection.writable:
            connection.resume(BY_BACKLOG)
            self._pipeline.channel._wake_senders()
        if not connection.output_closed:
            self._head.fire_channel_writability_changed()

    def on_loop_closing(self, sink: Sink) -> None:
        channel = self._pipeline.channel
        channel._request_close()
        sink.close(channel.close_timeout)  # Even if a handler held the request back.

    def on_closed(self, error: BaseException | None) -> None:
        self._pipeline.channel._closed(error)


class Head(ChannelHandler):
    """Stops the search for an outbound handler. Contexts write to the sink directly."""

    def write(self, ctx: HandlerContext, message: Any) -> None:
        ctx.pipeline._sink.write(message)

    def flush(self, ctx: HandlerContext) -> None:
        ctx.pipeline._sink.flush()

    def close(self, ctx: HandlerContext) -> None:
        channel = ctx.channel
        timeout = channel._time_to_close
        ctx.pipeline._sink.close(channel.close_timeout if timeout is None else timeout)


class Tail(ChannelHandler):
    """Keeps messages for the stream, reports exceptions, and drops other events."""

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        channel: Channel = ctx.pipeline.channel
        channel._keep(message)

    def exception_caught(self, ctx: HandlerContext, exception: BaseException) -> None:
        ctx.channel._fell_off(exception)

    def _drop(self, ctx: HandlerContext, event: object = None) -> None:
        pass

    channel_registered = channel_active = channel_read_complete = _drop
    channel_writability_changed = channel_input_shutdown = user_event = _drop
    channel_inactive = channel_unregistered = _drop


HEAD = Head()
TAIL = Tail()
