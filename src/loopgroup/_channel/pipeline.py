"""A channel's handlers, as a list that can be changed."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias, TypeVar, overload

from . import claims
from .blame import closed_error, require_loop
from .chain import Chain, Node
from .context import HandlerContext
from .handler import ChannelHandler

H = TypeVar("H", bound=ChannelHandler)
Key: TypeAlias = ChannelHandler | type[ChannelHandler] | str

_METHODS = [name for name, member in vars(ChannelHandler).items() if inspect.isfunction(member)]


@functools.lru_cache(maxsize=1024)
def _overrides(kind: type) -> frozenset[str]:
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


class Pipeline:
    """A channel's handlers, from the socket's end (first) to the application's (last).

    It belongs to the channel's loop, and may be changed at any time, even by a handler
    that is running. Name an existing handler by itself, its name or its class.
    """

    __slots__ = ("_chain", "channel")

    def __init__(self, chain: Chain, channel: Any) -> None:
        self._chain = chain
        self.channel = channel

    def add_first(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers next to the socket, in the order given."""
        for node in reversed(self._admit("add_first", handlers, name)):
            self._chain.insert(node, self._chain.head)

    def add_last(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers at the application's end, in the order given."""
        for node in self._admit("add_last", handlers, name):
            self._chain.insert(node, self._chain.tail.previous)

    def add_before(self, existing: Key, handler: ChannelHandler, name: str | None = None) -> None:
        place = self._require("add_before", existing).previous
        self._chain.insert(self._admit("add_before", (handler,), name)[0], place)

    def add_after(self, existing: Key, handler: ChannelHandler, name: str | None = None) -> None:
        place = self._require("add_after", existing)
        self._chain.insert(self._admit("add_after", (handler,), name)[0], place)

    def replace(
        self, existing: Key, handler: ChannelHandler, name: str | None = None
    ) -> ChannelHandler:
        """Add `handler` in the place of another, then remove and return that one."""
        old = self._require("replace", existing)
        self._chain.replace(old, self._admit("replace", (handler,), name, replaces=old)[0])
        replaced: ChannelHandler = old.handler
        return replaced

    @overload
    def remove(self, existing: type[H] | H) -> H: ...
    @overload
    def remove(self, existing: str) -> ChannelHandler: ...
    def remove(self, existing: Key) -> Any:
        """Remove and return a handler. Its context still passes events on."""
        node = self._require("remove", existing)
        self._chain.unlink(node)
        self._chain.dismiss(node)
        return node.handler

    @overload
    def get(self, existing: type[H] | H) -> H | None: ...
    @overload
    def get(self, existing: str) -> ChannelHandler | None: ...
    def get(self, existing: Key) -> Any:
        """The first handler with this name or of this class, or None."""
        require_loop(self._chain.mailbox, "pipeline.get()")
        node = self._find(existing)
        return None if node is None else node.handler

    def __iter__(self) -> Iterator[ChannelHandler]:
        require_loop(self._chain.mailbox, "iterating over a pipeline")
        return iter([node.handler for node in self._chain.nodes()])

    def _find(self, key: Key) -> Node | None:
        for node in self._chain.nodes():
            if (
                node.handler is key
                or (isinstance(key, str) and node.name == key)
                or (isinstance(key, type) and isinstance(node.handler, key))
            ):
                return node
        return None

    def _require(self, method: str, key: Key) -> Node:
        require_loop(self._chain.mailbox, f"pipeline.{method}()")
        node = self._find(key)
        if node is None:
            if self._chain.is_finished:  # Closing emptied it, perhaps at the peer's wish.
                raise closed_error(self._chain.mailbox)
            raise KeyError(f"{key!r} is not in this pipeline: check with pipeline.get() first")
        return node

    def _admit(
        self,
        method: str,
        handlers: tuple[ChannelHandler, ...],
        name: str | None,
        replaces: Node | None = None,
    ) -> list[Node]:
        """Check them all before any is added."""
        require_loop(self._chain.mailbox, f"pipeline.{method}()")
        if name is not None and (len(handlers) != 1 or self._find(name) not in (None, replaces)):
            raise ValueError(f"the name {name!r} would stand for two handlers: give each its own")
        nodes = []
        for handler in handlers:
            kind: type = type(handler)
            node = Node(self._chain, handler, name, _overrides(kind))
            node.context = HandlerContext(node, self.channel, self)
            nodes.append(node)
        claims.claim_handlers(handlers, self.channel)
        return nodes
