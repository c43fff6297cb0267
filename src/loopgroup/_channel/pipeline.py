"""A channel's handlers, and how events pass from one to the next."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from .._errors import WrongThreadError
from .._locks import global_lock
from .blame import closed_error
from .connection import Connection
from .handler import ChannelHandler

if TYPE_CHECKING:
    from .._bridge.future import Future
    from .channel import Channel

_METHODS = [name for name, member in vars(ChannelHandler).items() if inspect.isfunction(member)]

_unsharable_lock = global_lock()
# Any thread, holding _unsharable_lock: the channel of each unsharable handler, by the handler's
# id. Weak, because the id is free for reuse once a channel that never closed is collected.
_unsharable_in_use: WeakValueDictionary[int, Channel] = WeakValueDictionary()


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


class HandlerContext:
    """A handler's place in a pipeline. Its calls start at that handler's neighbour.

    Any thread may make them; from another thread, they are carried to the channel's loop.
    """

    __slots__ = (
        "_completer",
        "_flusher",
        "_is_catching",
        "_next",
        "_overrides",
        "_previous",
        "_reader",
        "_writer",
        "handler",
        "is_removed",
        "name",
        "pipeline",
    )

    def __init__(self, pipeline: Pipeline, handler: ChannelHandler, name: str | None) -> None:
        self.pipeline = pipeline
        self.handler = handler
        self.name = name
        kind: type = type(handler)
        self._overrides = _overrides(kind)
        # The channel's loop only.
        self.is_removed = False
        self._is_catching = False
        self._next = self._previous = self
        # Where the four busy events go next. None once removed, since only contexts in
        # the pipeline are kept up to date.
        self._reader: HandlerContext | None = None
        self._completer: HandlerContext | None = None
        self._writer: HandlerContext | None = None
        self._flusher: HandlerContext | None = None

    @property
    def channel(self) -> Channel:
        return self.pipeline.channel

    def _after(self, event: str) -> HandlerContext:
        context = self._next
        while context.is_removed or event not in context._overrides:
            context = context._next
        return context

    def _before(self, event: str) -> HandlerContext:
        context = self._previous
        while context.is_removed or event not in context._overrides:
            context = context._previous
        return context

    def _follows(self, kind: type) -> bool:
        context = self._previous
        while context is not self.pipeline._head and not isinstance(context.handler, kind):
            context = context._previous
        return context is not self.pipeline._head

    def _call(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exception_caught":
            return self._caught(args[0])
        try:
            getattr(self.handler, event)(self, *args)
        except BaseException as error:
            self._caught(error)

    def _caught(self, error: BaseException) -> None:
        # What fails while a handler deals with a failure goes past it. Otherwise one that
        # answers each error with a bad write would never stop.
        if self._is_catching or "exception_caught" not in self._overrides:
            return self.fire_exception_caught(error)
        self._is_catching = self is not self.pipeline._tail
        try:
            self.handler.exception_caught(self, error)
        except BaseException as another:
            if self is self.pipeline._tail:
                raise
            self.fire_exception_caught(another)
        finally:
            self._is_catching = False

    def _fire(self, event: str, *args: Any) -> None:
        if self.pipeline._is_owner():
            self._after(event)._call(event, args)
        else:
            self.pipeline.channel._post(self._fire, event, *args)

    def _pass_read(self, message: Any) -> None:
        target = self._reader
        if target is None:
            target = self._after("channel_read")
        try:
            target.handler.channel_read(target, message)
        except BaseException as error:
            target._caught(error)

    def _pass_read_complete(self) -> None:
        target = self._completer
        if target is None:
            target = self._after("channel_read_complete")
        if target is not self.pipeline._tail:
            try:
                target.handler.channel_read_complete(target)
            except BaseException as error:
                target._caught(error)

    def _pass_write(self, message: Any) -> None:
        target = self._writer
        if target is None:
            target = self._before("write")
        try:
            if target is not self.pipeline._head:
                target.handler.write(target, message)
            elif self.pipeline._sink is self.pipeline._connection:
                self.pipeline._connection.write(message)  # Compiled, this is a direct call.
            else:
                self.pipeline._sink.write(message)
        except BaseException as error:
            target._caught(error)

    def _pass_flush(self) -> None:
        target = self._flusher
        if target is None:
            target = self._before("flush")
        try:
            if target is self.pipeline._head:
                self.pipeline._connection.flush()  # TLS holds nothing back.
            else:
                target.handler.flush(target)
        except BaseException as error:
            target._caught(error)

    def fire_channel_read(self, message: Any) -> None:
        if self.pipeline._is_owner():
            self._pass_read(message)
        else:
            self.pipeline.channel._post(self.fire_channel_read, message)

    def fire_channel_read_complete(self) -> None:
        if self.pipeline._is_owner():
            self._pass_read_complete()
        else:
            self.pipeline.channel._post(self.fire_channel_read_complete)

    def fire_channel_registered(self) -> None:
        self._fire("channel_registered")

    def fire_channel_active(self) -> None:
        self._fire("channel_active")

    def fire_channel_writability_changed(self) -> None:
        self._fire("channel_writability_changed")

    def fire_channel_input_shutdown(self) -> None:
        self._fire("channel_input_shutdown")

    def fire_user_event(self, event: object) -> None:
        self._fire("user_event", event)

    def fire_exception_caught(self, exception: BaseException) -> None:
        self._fire("exception_caught", exception)

    def fire_channel_inactive(self) -> None:
        self._fire("channel_inactive")

    def fire_channel_unregistered(self) -> None:
        self._fire("channel_unregistered")

    def write(self, message: Any) -> None:
        if self.pipeline._is_owner():
            self._pass_write(message)
        else:
            self.pipeline.channel._post_write(self.write, message)

    def flush(self) -> None:
        if self.pipeline._is_owner():
            self._pass_flush()
        else:
            self.pipeline.channel._post(self.flush)

    def write_and_flush(self, message: Any) -> None:
        if self.pipeline._is_owner():
            self._pass_write(message)
            self._pass_flush()
        else:
            self.pipeline.channel._post_write(self.write_and_flush, message)

    def close(self) -> Future[None]:
        """Close once flushed bytes are delivered. Gives the channel's `close_future`."""
        self.pipeline.channel._on_loop(self._pass_close)
        return self.pipeline.channel.close_future

    def _pass_close(self) -> None:
        self._before("close")._call("close", ())


class Pipeline:
    """A channel's handlers, from the socket's end (first) to the application's (last).

    It belongs to the channel's loop, and may be changed at any time, even by a handler
    that is running. Name an existing handler by itself, its name or its class.
    """

    __slots__ = (
        "_connection",
        "_head",
        "_is_finished",
        "_sink",
        "_tail",
        "_thread_id",
        "_unkept_bytes",
        "channel",
    )

    def __init__(
        self, channel: Channel, sink: Any, head: ChannelHandler, tail: ChannelHandler
    ) -> None:
        self.channel = channel
        self._sink = sink
        self._connection: Connection = channel._connection
        # 0 while the channel moves. A thread only ever writes or erases its own id, so
        # any thread can tell, without a lock, whether it is the owner.
        self._thread_id = get_ident()
        # The channel's loop only.
        self._is_finished = False
        self._unkept_bytes = 0  # Read since a message last reached the tail.
        self._head = HandlerContext(self, head, None)
        self._tail = HandlerContext(self, tail, None)
        self._head._next = self._tail
        self._tail._previous = self._head
        self._reroute()

    def add_first(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers next to the socket, in the order given."""
        for context in reversed(self._admit("add_first", handlers, name)):
            self._insert(context, self._head)

    def add_last(self, *handlers: ChannelHandler, name: str | None = None) -> None:
        """Add handlers at the application's end, in the order given."""
        for context in self._admit("add_last", handlers, name):
            self._insert(context, self._tail._previous)

    def add_before(self, existing: Any, handler: ChannelHandler, name: str | None = None) -> None:
        place = self._require("add_before", existing)._previous
        self._insert(self._admit("add_before", (handler,), name)[0], place)

    def add_after(self, existing: Any, handler: ChannelHandler, name: str | None = None) -> None:
        place = self._require("add_after", existing)
        self._insert(self._admit("add_after", (handler,), name)[0], place)

    def replace(
        self, existing: Any, handler: ChannelHandler, name: str | None = None
    ) -> ChannelHandler:
        """Add `handler` in the place of another, then remove and return that one."""
        old = self._require("replace", existing)
        new = self._admit("replace", (handler,), name, replaces=old)[0]
        self._unlink(old)
        place = old._previous
        # Whatever the old handler still passes on goes to its successor.
        old._next = old._previous = new
        self._insert(new, place)
        self._dismiss(old)
        return old.handler

    def remove(self, existing: Any) -> ChannelHandler:
        """Remove and return a handler. Its context still passes events on."""
        context = self._require("remove", existing)
        self._unlink(context)
        self._dismiss(context)
        return context.handler

    def get(self, existing: Any) -> Any:
        """The first handler with this name or of this class, or None."""
        self._require_loop("pipeline.get()")
        context = self._find(existing)
        return None if context is None else context.handler

    def __iter__(self) -> Iterator[ChannelHandler]:
        self._require_loop("iterating over a pipeline")
        return iter([context.handler for context in self._contexts()])

    def _is_owner(self) -> bool:
        caller = get_ident()
        return caller == self._thread_id

    def _require_loop(self, what: str) -> None:
        if not self._is_owner():
            raise WrongThreadError(
                f"{what} belongs on the channel's own loop, not on "
                f"{threading.current_thread().name}: hand it over with channel.loop.run()"
            )

    def _is_empty(self) -> bool:
        return self._head._next is self._tail

    def _finish(self) -> None:
        self._is_finished = True
        while not self._is_empty():
            context = self._tail._previous
            self._unlink(context)
            self._dismiss(context)

    def _contexts(self) -> list[HandlerContext]:
        contexts = []
        context = self._head._next
        while context is not self._tail:
            contexts.append(context)
            context = context._next
        return contexts

    def _find(self, key: Any) -> HandlerContext | None:
        for context in self._contexts():
            if (
                context.handler is key
                or (isinstance(key, str) and context.name == key)
                or (isinstance(key, type) and isinstance(context.handler, key))
            ):
                return context
        return None

    def _require(self, method: str, key: Any) -> HandlerContext:
        self._require_loop(f"pipeline.{method}()")
        context = self._find(key)
        if context is None:
            if self._is_finished:  # Closing emptied it, perhaps at the peer's wish.
                raise closed_error(self.channel)
            raise KeyError(f"{key!r} is not in this pipeline: check with pipeline.get() first")
        return context

    def _admit(
        self,
        method: str,
        handlers: tuple[ChannelHandler, ...],
        name: str | None,
        replaces: HandlerContext | None = None,
    ) -> list[HandlerContext]:
        """Check them all before any is added."""
        self._require_loop(f"pipeline.{method}()")
        if name is not None and (len(handlers) != 1 or self._find(name) not in (None, replaces)):
            raise ValueError(f"the name {name!r} would stand for two handlers: give each its own")
        contexts = [HandlerContext(self, handler, name) for handler in handlers]
        claims = [id(handler) for handler in handlers if not handler.sharable]
        if claims:
            with _unsharable_lock:
                if len({key for key in claims if key not in _unsharable_in_use}) < len(claims):
                    raise ValueError(
                        "this handler holds one channel's state and is already in a "
                        "pipeline: make a new one for each channel, inside the initializer"
                    )
                for key in claims:
                    _unsharable_in_use[key] = self.channel
        return contexts

    def _insert(self, context: HandlerContext, after: HandlerContext) -> None:
        context._previous = after
        context._next = after._next
        after._next._previous = context
        after._next = context
        self._reroute()
        if "handler_added" in context._overrides:
            context._call("handler_added", ())
        if self._is_finished:
            self._finish()

    def _unlink(self, context: HandlerContext) -> None:
        context._previous._next = context._next
        context._next._previous = context._previous
        context.is_removed = True
        context._reader = context._completer = context._writer = context._flusher = None
        self._reroute()

    def _dismiss(self, context: HandlerContext) -> None:
        if "handler_removed" in context._overrides:
            context._call("handler_removed", ())
        if not context.handler.sharable:
            with _unsharable_lock:
                _unsharable_in_use.pop(id(context.handler), None)

    def _reroute(self) -> None:
        reader = completer = context = self._tail
        while context is not self._head:
            context = context._previous
            context._reader = reader
            context._completer = completer
            if "channel_read" in context._overrides:
                reader = context
            if "channel_read_complete" in context._overrides:
                completer = context
        writer = flusher = self._head
        while context is not self._tail:
            context = context._next
            context._writer = writer
            context._flusher = flusher
            if "write" in context._overrides:
                writer = context
            if "flush" in context._overrides:
                flusher = context
