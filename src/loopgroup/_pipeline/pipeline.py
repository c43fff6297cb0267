"""A channel's handlers, as a list that can be changed."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, overload

from . import claims
from .context import Chain, HandlerContext
from .handler import ChannelHandler

if TYPE_CHECKING:  # These public types name each other.
    from .._channel.channel import Channel

H = TypeVar("H", bound=ChannelHandler)
Key: TypeAlias = "ChannelHandler | type[ChannelHandler] | str"  # Quoted for Cython 3.2.2.


class Pipeline:
    """A channel's handlers, from the socket's end (first) to the application's (last).

    It belongs to the channel's loop, and may be changed at any time, even by a handler
    that is running. Name an existing handler by itself, its name or its class.
    """

    __slots__ = ("_chain", "channel")

    def __init__(self, chain: Chain, channel: Channel) -> None:
        self._chain = chain
        self.channel = channel

    def add_first(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers next to the socket, in the order given."""
        for ctx in reversed(_admit(self, self._chain, "add_first", handlers, name, None)):
            self._chain.insert(ctx, None)

    def add_last(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers at the application's end, in the order given."""
        for ctx in _admit(self, self._chain, "add_last", handlers, name, None):
            self._chain.insert(ctx, self._chain.last())

    def add_before(self, existing: Key, handler: ChannelHandler, name: str | None = None) -> None:
        later = self._require("add_before", existing)
        contexts = [None, *self._chain.contexts()]
        [ctx] = _admit(self, self._chain, "add_before", (handler,), name, None)
        self._chain.insert(ctx, contexts[contexts.index(later) - 1])

    def add_after(self, existing: Key, handler: ChannelHandler, name: str | None = None) -> None:
        earlier = self._require("add_after", existing)
        [ctx] = _admit(self, self._chain, "add_after", (handler,), name, None)
        self._chain.insert(ctx, earlier)

    def replace(
        self, existing: Key, handler: ChannelHandler, name: str | None = None
    ) -> ChannelHandler:
        """Add `handler` in the place of another, then remove and return that one."""
        old = self._require("replace", existing)
        [new] = _admit(self, self._chain, "replace", (handler,), name, old)
        self._chain.replace(old, new)
        return old.handler

    @overload
    def remove(self, existing: type[H] | H) -> H: ...
    @overload
    def remove(self, existing: str) -> ChannelHandler: ...
    def remove(self, existing: Key) -> Any:
        """Remove and return a handler. Its context still passes events on."""
        ctx = self._require("remove", existing)
        self._chain.remove(ctx)
        return ctx.handler

    @overload
    def get(self, existing: type[H] | H) -> H | None: ...
    @overload
    def get(self, existing: str) -> ChannelHandler | None: ...
    def get(self, existing: Key) -> Any:
        """The first handler with this name or of this class, or None."""
        self._chain.require_loop("pipeline.get()")
        ctx = _find(self._chain, existing)
        return None if ctx is None else ctx.handler

    def __iter__(self) -> Iterator[ChannelHandler]:
        self._chain.require_loop("iterating over a pipeline")
        return iter([ctx.handler for ctx in self._chain.contexts()])

    def _require(self, method: str, key: Key) -> HandlerContext:
        self._chain.require_loop(f"pipeline.{method}()")
        ctx = _find(self._chain, key)
        if ctx is None:
            if self._chain.is_finished:  # Closing emptied it, perhaps at the peer's wish.
                raise self._chain.closed_error()
            raise KeyError(f"{key!r} is not in this pipeline: check with pipeline.get() first")
        return ctx


def _find(chain: Chain, key: Key) -> HandlerContext | None:
    for ctx in chain.contexts():
        if (
            ctx.handler is key
            or (isinstance(key, str) and ctx.name == key)
            or (isinstance(key, type) and isinstance(ctx.handler, key))
        ):
            return ctx
    return None


def _admit(
    pipeline: Pipeline,
    chain: Chain,
    method: str,
    handlers: tuple[ChannelHandler, ...],
    name: str | None,
    replaces: HandlerContext | None,
) -> list[HandlerContext]:
    """Check them all before any is added."""
    if not chain.is_owner():
        chain.require_loop(f"pipeline.{method}()")
    if name is not None and (len(handlers) != 1 or _find(chain, name) not in (None, replaces)):
        raise ValueError(f"the name {name!r} would stand for two handlers: give each its own")
    contexts = [HandlerContext(chain, pipeline, handler, name) for handler in handlers]
    if unsharable := [handler for handler in handlers if not handler.sharable]:
        claims.claim(unsharable, pipeline.channel)
    return contexts
