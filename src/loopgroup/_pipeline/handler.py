"""The base class of everything in a pipeline."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:  # These public types name each other.
    from .context import HandlerContext


class ChannelHandler:
    """One stage of a pipeline. Override only what you need: the rest costs nothing.

    Every method is a plain function, called on the channel's loop. An override keeps the
    event unless it passes it on, with `ctx.fire_<name>` or, going out, `ctx.<name>`.
    """

    __slots__ = ()

    sharable: ClassVar[bool] = True
    """Set it false if an instance holds one channel's state, so that reuse is refused."""

    def handler_added(self, ctx: HandlerContext) -> None:
        """This handler has joined a pipeline."""

    def channel_registered(self, ctx: HandlerContext) -> None:
        """The channel has joined a loop: at first, and after each move."""
        ctx.fire_channel_registered()

    def channel_active(self, ctx: HandlerContext) -> None:
        """The channel is connected, and past any TLS handshake."""
        ctx.fire_channel_active()

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        """Bytes from the socket, or what the handler before made of them."""
        ctx.fire_channel_read(message)

    def channel_read_complete(self, ctx: HandlerContext) -> None:
        """This turn's reading is over: a good time to flush."""
        ctx.fire_channel_read_complete()

    def channel_writability_changed(self, ctx: HandlerContext) -> None:
        """The outbound buffer crossed a water mark. See `ctx.channel.is_writable`."""
        ctx.fire_channel_writability_changed()

    def channel_input_shutdown(self, ctx: HandlerContext) -> None:
        """The peer sent EOF, and the channel stays open because it allows half-closure."""
        ctx.fire_channel_input_shutdown()

    def user_event(self, ctx: HandlerContext, event: object) -> None:
        """Any other event, such as `ServerDraining` or `handlers.Idle`."""
        ctx.fire_user_event(event)

    def exception_caught(self, ctx: HandlerContext, exception: BaseException) -> None:
        """This handler, an earlier one or the socket failed. Passed on, it ends the channel."""
        ctx.fire_exception_caught(exception)

    def channel_inactive(self, ctx: HandlerContext) -> None:
        """The channel has closed."""
        ctx.fire_channel_inactive()

    def channel_unregistered(self, ctx: HandlerContext) -> None:
        """The channel has left its loop: before each move, and after closing."""
        ctx.fire_channel_unregistered()

    def handler_removed(self, ctx: HandlerContext) -> None:
        """This handler has left the pipeline."""

    def write(self, ctx: HandlerContext, message: Any) -> None:
        """A message on its way to the outbound buffer."""
        ctx.write(message)

    def flush(self, ctx: HandlerContext) -> None:
        """A request to send what has been written."""
        ctx.flush()

    def close(self, ctx: HandlerContext) -> None:
        """A request to close."""
        ctx.close()


_METHODS = [name for name, member in vars(ChannelHandler).items() if inspect.isfunction(member)]


@functools.lru_cache(maxsize=1024)
def overrides_of(kind: type) -> frozenset[str]:
    if not issubclass(kind, ChannelHandler):
        raise TypeError(
            f"a pipeline takes instances of loopgroup.ChannelHandler, not of {kind.__name__}"
        )
    for name in _METHODS:
        if inspect.iscoroutinefunction(getattr(kind, name)):
            raise TypeError(
                f"{kind.__name__}.{name} must be a plain function, not `async def`: start "
                "async work with ctx.channel.loop.execute(), or read channel.messages()"
            )
    return frozenset(n for n in _METHODS if getattr(kind, n) is not getattr(ChannelHandler, n))
