"""What a handler is given with each event."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVarTuple

from .._bridge.future import Future
from .._checks import require_number, require_plain_function
from .blame import require_loop
from .chain import Node
from .timers import HandlerTimer
from .weights import size_of, snapshot

if TYPE_CHECKING:  # These public types name each other.
    from .channel import Channel
    from .handler import ChannelHandler
    from .pipeline import Pipeline

Ts = TypeVarTuple("Ts")


class HandlerContext:
    """A handler's place in a pipeline. Its calls start at that handler's neighbour.

    Any thread may make them, but for `claim_read` and `renew_read`. From another thread, they
    are carried to the channel's loop.
    """

    __slots__ = ("_mailbox", "_node", "channel", "pipeline")

    def __init__(self, node: Node, channel: Channel, pipeline: Pipeline) -> None:
        self._node = node
        self._mailbox = node.chain.mailbox
        self.channel = channel
        self.pipeline = pipeline

    @property
    def handler(self) -> ChannelHandler:
        handler: ChannelHandler = self._node.handler
        return handler

    @property
    def name(self) -> str | None:
        return self._node.name

    @property
    def is_removed(self) -> bool:
        return self._node.is_removed

    def fire_channel_read(self, message: Any) -> None:
        if self._mailbox.is_owner():
            self._node.pass_read(message)
        else:
            self._mailbox.post(self.fire_channel_read, (snapshot(message),))

    def fire_channel_read_complete(self) -> None:
        if self._mailbox.is_owner():
            self._node.pass_read_complete()
        else:
            self._mailbox.post(self.fire_channel_read_complete, ())

    def fire_channel_registered(self) -> None:
        self._mailbox.call(self._node.fire, "channel_registered")

    def fire_channel_active(self) -> None:
        self._mailbox.call(self._node.fire, "channel_active")

    def fire_channel_writability_changed(self) -> None:
        self._mailbox.call(self._node.fire, "channel_writability_changed")

    def fire_channel_input_shutdown(self) -> None:
        self._mailbox.call(self._node.fire, "channel_input_shutdown")

    def fire_user_event(self, event: object) -> None:
        self._mailbox.call(self._node.fire, "user_event", event)

    def fire_exception_caught(self, exception: BaseException) -> None:
        self._mailbox.call(self._node.fire, "exception_caught", exception)

    def fire_channel_inactive(self) -> None:
        self._mailbox.call(self._node.fire, "channel_inactive")

    def fire_channel_unregistered(self) -> None:
        self._mailbox.call(self._node.fire, "channel_unregistered")

    def write(self, message: Any) -> None:
        if self._mailbox.is_owner():
            self._node.write(message)
        else:
            self._mailbox.post(self.write, (snapshot(message),), size_of(message, 0))

    def flush(self) -> None:
        if self._mailbox.is_owner():
            self._node.pass_flush()
        else:
            self._mailbox.post(self.flush, ())

    def write_and_flush(self, message: Any) -> None:
        if self._mailbox.is_owner():
            self._node.write(message)
            self._node.pass_flush()
        else:
            self._mailbox.post(self.write_and_flush, (snapshot(message),), size_of(message, 0))

    def close(self) -> Future[None]:
        """Close once flushed bytes are delivered. Gives the channel's `close_future`."""
        if self._mailbox.is_owner():
            self._node.pass_close()
        else:
            self._mailbox.post(self.close, ())
        return self._mailbox.close_future()

    def call_later(self, delay: float, fn: Callable[[*Ts], object], *args: *Ts) -> HandlerTimer:
        """Call `fn(*args)` on the channel's loop, wherever that has moved to by then.

        The timer is cancelled when this handler is removed, as it is after a close. What `fn`
        raises goes to this handler's `exception_caught`.
        """
        require_number(delay, "delay")
        require_plain_function(fn, "fn")
        return HandlerTimer(self._node, delay, fn, args)

    def claim_read(self, upcoming: bytes | bytearray = b"") -> bool:
        """Whether a message may be passed on now. A decoder asks before it makes each one.

        If not, it keeps its `upcoming` bytes, and gets `channel_read(b"")` once they are wanted.
        """
        if not self._mailbox.is_owner():
            require_loop(self._mailbox, "ctx.claim_read()")
        return self._node.claim_read(upcoming)

    def renew_read(self) -> None:
        """This read made no message. If `channel.read()` asked for it, that request stands."""
        require_loop(self._mailbox, "ctx.renew_read()")
        self._mailbox.connection.reader.renew()
