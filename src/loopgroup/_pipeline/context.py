"""How events pass from handler to handler: each handler's context, and the chain of them."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVarTuple, runtime_checkable

from .._bridge.future import Future
from .._checks import require_number, require_plain_function
from .._errors import WrongThreadError
from .._socket.connection import Connection
from .._socket.receiver import Receiver
from .._socket.states import Output
from . import claims, order, timers
from .handler import ChannelHandler, overrides_of
from .timers import HandlerTimer

if TYPE_CHECKING:  # These public types name each other.
    from .._channel.channel import Channel
    from .pipeline import Pipeline

# Compiled, these names are C functions, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declarations, and still catches undefined names)
get_ident: Callable[[], int]
call_with_in: Callable[[Context, Any, Any], object]
globals().update(get_ident=threading.get_ident, call_with_in=Context.run)

Ts = TypeVarTuple("Ts")
# What a channel is asked to call. None stands for write_and_flush(), which is the most common.
Action: TypeAlias = Callable[[Any], object] | None

_WRITING, _STANDS_ALONE = Output.OPEN, order.STANDS_ALONE
_TLS_HANDSHAKE = 0x16  # The first byte of such a record.
_fork_count = 0  # Only fork() changes it.


@runtime_checkable
class Buffering(Protocol):
    """A handler that holds input back."""

    def take_buffered(self) -> bytes: ...


class HandlerContext:
    """A handler's place in a pipeline. Its calls start at that handler's neighbour.

    Any thread may make them, but for `claim_read` and `renew_read`. From another thread, they
    are carried to the channel's loop.
    """

    __slots__ = (
        *("_chain", "_completer", "_encodes", "_flusher", "_has_credit", "_is_catching", "_next"),
        *("_overrides", "_previous", "_reader", "_reads_raw", "_timers", "_writer"),
        *("channel", "handler", "is_removed", "name", "pipeline"),
    )

    def __init__(
        self, chain: Chain, pipeline: Pipeline, handler: ChannelHandler, name: str | None
    ) -> None:
        # Set once.
        kind: type = type(handler)
        self._overrides = overrides_of(kind)
        self._encodes = "write" in self._overrides
        self._chain = chain
        self.channel: Channel = pipeline.channel
        self.pipeline = pipeline
        self.handler = handler
        self.name = name
        # The channel's loop only, but any thread may read the flags.
        self._timers: set[HandlerTimer] | None = None
        self.is_removed = self._is_catching = self._reads_raw = False
        self._has_credit = False  # It has been given a message, so it may pass one on.
        # None is the chain's end. Once it is removed, `_next` is only what has replaced it.
        self._previous: HandlerContext | None = None
        self._next: HandlerContext | None = None
        # Where the four busy events go next, for as long as it is in the chain.
        self._reader: HandlerContext | None = None
        self._completer: HandlerContext | None = None
        self._writer: HandlerContext | None = None
        self._flusher: HandlerContext | None = None

    def fire_channel_read(self, message: Any) -> None:
        if self._chain.is_current():
            self._pass_read(message)
        else:
            is_buffer = not self._chain.is_owner() and isinstance(message, bytearray | memoryview)
            self._chain.run_anywhere(self._pass_read, bytes(message) if is_buffer else message)

    def fire_channel_read_complete(self) -> None:
        if self._chain.is_current() and not self.is_removed:
            self._chain._complete(self._completer)
        else:
            self._fire("channel_read_complete", ())

    def fire_channel_registered(self) -> None:
        self._fire("channel_registered", ())

    def fire_channel_active(self) -> None:
        self._fire("channel_active", ())

    def fire_channel_writability_changed(self) -> None:
        self._fire("channel_writability_changed", ())

    def fire_channel_input_shutdown(self) -> None:
        self._fire("channel_input_shutdown", ())

    def fire_user_event(self, event: object) -> None:
        self._fire("user_event", (event,))

    def fire_exception_caught(self, exception: BaseException) -> None:
        self._fire("exception_caught", (exception,))

    def fire_channel_inactive(self) -> None:
        self._fire("channel_inactive", ())

    def fire_channel_unregistered(self) -> None:
        self._fire("channel_unregistered", ())

    def write(self, message: Any) -> None:
        if self._may_write():
            self._pass_write(message)
        else:
            self._chain.ask(self._pass_write, message, self._write_order())

    def flush(self) -> None:
        if self._may_write():
            return self._pass_flush(None)
        if self._encodes or "flush" in self._overrides:  # It may be passing on a file's.
            self._chain.ask(self._pass_flush, None, order.CALL)
        if not self._encodes:  # Its own writes wait their turn.
            self._chain.ask(self._pass_flush, None, order.FLUSH)

    def write_and_flush(self, message: Any) -> None:
        if self._may_write():
            self._pass_write_and_flush(message)
        else:
            self._chain.ask(self._pass_write_and_flush, message, self._write_order())

    def close(self) -> Future[None]:
        """Close once flushed bytes are delivered. Gives the channel's `close_future`."""
        self._chain.ask(self._pass_close, None, order.CLOSE)
        return self._chain.close_future()

    def call_later(self, delay: float, fn: Callable[[*Ts], object], *args: *Ts) -> HandlerTimer:
        """Call `fn(*args)` on the channel's loop, wherever that has moved to by then.

        The timer is cancelled when this handler is removed, as it is after a close. What `fn`
        raises goes to this handler's `exception_caught`.
        """
        require_number(delay, "delay")
        require_plain_function(fn, "fn")
        timer = HandlerTimer(self._chain, delay, functools.partial(self._guard, fn, args))
        self._chain.ask(self._add_timer, timer, order.CALL)
        return timer

    def claim_read(self, upcoming: bytes | bytearray = b"") -> bool:
        """Whether a message may be passed on now. A decoder asks before it makes each one.

        If not, it keeps its `upcoming` bytes, and gets `channel_read(b"")` once they are wanted.
        """
        chain, reader = self._chain, self._chain.connection.reader
        chain.require_loop("ctx.claim_read()")
        if not chain.connection.takes_input():
            reader.has_unused = True
            return False
        has_credit, self._has_credit = self._has_credit, False
        if has_credit or reader.claim():
            chain.has_partial_frame = False
            if self._reads_raw and upcoming and upcoming[0] == _TLS_HANDSHAKE:
                chain.keep_raw(upcoming)
            return True
        if self not in chain._deferred:
            chain._deferred += (self,)
        reader.is_held_above = True
        return False

    def renew_read(self) -> None:
        """This read made no message. If `channel.read()` asked for it, that request stands."""
        self._chain.require_loop("ctx.renew_read()")
        self._chain.has_partial_frame = True
        self._chain.connection.reader.renew()

    # ---- On the channel's loop, and in its contextvars.Context ----

    def _may_write(self) -> bool:
        return self._chain.is_current() and (self._encodes or self._chain.is_outbox_empty())

    def _write_order(self) -> int:
        """What an encoder passes on is already in order, and may be a part of the file."""
        return order.ENCODED if self._encodes else order.WRITE

    def _fire(self, event: str, args: tuple[Any, ...]) -> None:
        self._chain.run_anywhere(self._chain._pass_on, (self, event, args))

    def _pass_read(self, message: Any) -> None:
        if not self.is_removed:
            return self._chain._read(self._reader, message)
        if type(message) is bytes and isinstance(self.handler, Buffering):
            self._chain.raw = message  # A removed decoder gives up what it had not decoded.
        self._chain._read(self._chain._after(self, "channel_read"), message)

    def _pass_write(self, message: Any) -> None:
        self._chain._write(self._before("write") if self.is_removed else self._writer, message)

    def _pass_flush(self, _nothing: None) -> None:
        self._chain._flush(self._before("flush") if self.is_removed else self._flusher)

    def _pass_write_and_flush(self, message: Any) -> None:
        self._pass_write(message)
        self._pass_flush(None)

    def _pass_close(self, _nothing: None) -> None:
        if not self._chain.holds_close(self._pass_close):
            self._chain._close(self._before("close"))

    def _before(self, event: str) -> HandlerContext | None:
        is_replaced = self.is_removed and self._next is not None
        return _backwards(self._next if is_replaced else self._previous, event)

    def _call(self, event: str, args: tuple[Any, ...]) -> None:
        self._guard(getattr(self.handler, event), (self, *args), None)

    def _guard(self, fn: Callable[..., object], args: tuple[Any, ...], _nothing: None) -> None:
        try:
            fn(*args)
        except BaseException as error:
            self._chain._catch(self, error)

    def _add_timer(self, timer: HandlerTimer) -> None:
        if self.is_removed:
            return timer.cancel()
        if self._timers is None:
            self._timers = set()
        timers.start(timer, self._timers)


def _backwards(ctx: HandlerContext | None, event: str) -> HandlerContext | None:
    while ctx is not None and (ctx.is_removed or event not in ctx._overrides):
        ctx = ctx._previous
    return ctx


class Chain(Receiver):
    """A channel's handlers. The channel, a subclass, takes the events that pass them all.

    Loop thread only, but for the methods that say otherwise. With no handlers it refers to no
    context, so once it has been emptied it is part of no cycle.
    """

    __slots__ = (
        *("_completer", "_deferred", "_first", "_flusher", "_forks", "_is_entered", "_last"),
        *("_reader", "_writer", "connection", "context", "has_partial_frame", "has_sender"),
        *("is_finished", "is_writing", "pipeline", "raw", "thread_id"),
    )

    def __init__(self, connection: Connection, context: Context) -> None:
        self.connection = connection
        self._forks = _fork_count
        # 0 while the channel moves. A thread only ever writes or erases its own id, so any
        # thread can tell, without a lock, whether it is the owner.
        self.thread_id = get_ident()
        self.context = context
        self.pipeline: Pipeline | None = None
        self.raw: Any = None  # The peer's own bytes, while they are on their way through.
        self.has_sender = False  # A failure to write is raised, since someone awaits it.
        self.is_writing = False  # A handler has an outbound event, and may be in mid-message.
        self.has_partial_frame = self.is_finished = self._is_entered = False
        self._deferred: tuple[HandlerContext, ...] = ()  # They hold input back, the furthest first.
        self._first: HandlerContext | None = None
        self._last: HandlerContext | None = None
        self._reroute()

    # ---- What the channel supplies. Any thread may call the first three. ----

    def ask(self, fn: Action, argument: Any, kind: int) -> bool:
        """Have the loop call `fn(argument)`, as order.py says. False if that loop has ended."""
        raise NotImplementedError

    def close_future(self) -> Future[None]:
        raise NotImplementedError

    def closed_error(self) -> Exception:
        raise NotImplementedError

    def is_outbox_empty(self) -> bool:
        raise NotImplementedError

    def keep(self, message: Any) -> None:
        raise NotImplementedError

    def keep_raw(self, upcoming: bytes | bytearray) -> None:
        """These bytes of the peer's are about to be decoded, and start_tls() may want them."""
        raise NotImplementedError

    def puts_off(self, failure: Callable[[], object]) -> bool:
        """Whether this failure to decode is held, since the bytes may be for start_tls()."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        raise NotImplementedError

    def holds_close(self, close: Callable[[None], object]) -> bool:
        """Whether it has to wait for a file, after which `close` is called again."""
        raise NotImplementedError

    def close_socket(self, _nothing: None) -> None:
        raise NotImplementedError

    # ---- Threads and contexts. Any thread may call all but run() and perform(). ----

    def is_forked(self) -> bool:
        return self._forks != _fork_count

    def is_owner(self) -> bool:
        caller = get_ident()
        return caller == self.thread_id and self._forks == _fork_count

    def require_loop(self, what: str) -> None:
        if not self.is_owner():
            raise WrongThreadError(
                f"{what} belongs on the channel's own loop, not on "
                f"{threading.current_thread().name}: hand it over with channel.loop.run()"
            )

    def is_current(self) -> bool:
        """Whether the caller is inside run()."""
        return self.is_owner() and self.connection.turn.current_channel is self

    def run(self, fn: Callable[[Any], object], argument: Any) -> None:
        """Call `fn(argument)` in the channel's own contextvars.Context."""
        turn, was_entered = self.connection.turn, self._is_entered
        outer = turn.current_channel
        if outer is self:
            fn(argument)
            return
        turn.current_channel, self._is_entered = self, True
        try:
            # Another channel's handler has called back, and a Context cannot be entered twice.
            call_with_in(self.context.copy() if was_entered else self.context, fn, argument)
        finally:
            turn.current_channel, self._is_entered = outer, was_entered

    def perform(self, fn: Action, argument: Any, kind: int) -> None:
        # A step may hand the channel to another thread, so it is not run in the channel's Context.
        if self._first is None or kind & _STANDS_ALONE:
            self._write_and_flush(argument) if fn is None else fn(argument)
        elif fn is None:
            self.run(self._write_and_flush, argument)
        else:
            self.run(fn, argument)

    def run_anywhere(self, fn: Callable[[Any], object], argument: Any) -> None:
        if self.is_owner():
            self.run(fn, argument)
        else:
            self.ask(functools.partial(self.run, fn), argument, order.STEP)

    # ---- Events. With handlers, all but fire() and read() are called inside run(). ----

    def fire(self, event: str, args: tuple[Any, ...] = ()) -> None:
        if event == "exception_caught" or self._after(None, event) is not None:
            self.run(self._pass_on, (None, event, args))

    def read(self, data: Any) -> None:
        if self._first is None:
            self._read_raw(data)
        else:
            self.run(self._read_raw, data)

    def _read_raw(self, data: Any) -> None:
        self.raw = data
        self._read(self._reader, data)
        self.raw = None
        self._complete(self._completer)

    def on_demand(self) -> None:
        self.run(self._resume_deferred, None)

    def _resume_deferred(self, _nothing: None) -> None:
        ctx, waiting, self._deferred = self._deferred[0], self._deferred[1:], ()
        self._read(ctx, b"")
        self._deferred += tuple([other for other in waiting if other not in self._deferred])
        self.connection.reader.is_held_above = bool(self._deferred)
        self.raw = None
        self._complete(ctx._completer)

    def write(self, message: Any) -> None:
        self._write(self._writer, message)

    def flush(self, _nothing: None) -> None:
        self._flush(self._flusher)

    def ask_for_flush(self) -> None:
        """From any thread."""
        self.ask(self.flush, None, order.FLUSH)

    def _write_and_flush(self, message: Any) -> None:
        self._write(self._writer, message)
        self._flush(self._flusher)

    def perform_send(self, message: Any) -> None:
        """Write and flush, inside run() or not. What an encoder raises is the caller's."""
        if self._first is None:
            self._send(message)
        else:
            self.run(self._send, message)

    def _send(self, message: Any) -> None:
        if self.connection.output is not _WRITING:  # It ended while this was on its way.
            self.connection.lost_output |= type(message) is not bytes or len(message) > 0
        had_sender, self.has_sender = self.has_sender, True
        try:
            self._write(self._writer, message)
        finally:
            self.has_sender = had_sender
        self._flush(self._flusher)

    def pass_close(self, _nothing: None) -> None:
        self._close(_backwards(self._last, "close"))

    def _catch(self, ctx: HandlerContext | None, error: BaseException) -> None:
        """Give it to the first that takes it, from `ctx` onwards. None is the socket."""
        if ctx is None:
            ctx = self._first
        elif self._puts_off(ctx, error):
            return
        # What fails while a handler deals with a failure goes past it. Otherwise one that
        # answers each error with a bad write would never stop.
        while ctx is not None and (ctx._is_catching or "exception_caught" not in ctx._overrides):
            ctx = self._after(ctx, "exception_caught")
        if ctx is None:
            return self.fail(error)
        ctx._is_catching = True
        try:
            ctx.handler.exception_caught(ctx, error)
        except BaseException as another:
            self._catch(ctx, another)
        finally:
            ctx._is_catching = False

    def _puts_off(self, ctx: HandlerContext | None, error: BaseException) -> bool:
        return not self.is_writing and self.puts_off(functools.partial(self._fail_at, ctx, error))

    def _fail_at(self, ctx: HandlerContext | None, error: BaseException) -> None:
        self.fail(error) if ctx is None else self._catch(ctx, error)

    def _after(self, ctx: HandlerContext | None, event: str) -> HandlerContext | None:
        while ctx is not None and ctx.is_removed:  # Go by its place, where others may be by now.
            ctx = ctx._previous
        ctx = self._first if ctx is None else ctx._next
        while ctx is not None and event not in ctx._overrides:
            ctx = ctx._next
        return ctx

    def _pass_on(self, passing: tuple[HandlerContext | None, str, tuple[Any, ...]]) -> None:
        ctx, event, args = passing
        target = self._after(ctx, event)
        if event != "exception_caught":
            if target is not None:
                target._call(event, args)
        elif target is not None:
            self._catch(target, args[0])
        elif ctx is None or not self._puts_off(None, args[0]):
            self.fail(args[0])

    def _read(self, target: HandlerContext | None, message: Any) -> None:
        if target is None:
            return self.keep(message)
        target._has_credit = True
        if self.raw is not None:
            target._reads_raw = message is self.raw
        try:
            target.handler.channel_read(target, message)
        except BaseException as error:
            self._catch(target, error)
        target._has_credit = False

    def _complete(self, target: HandlerContext | None) -> None:
        if target is not None:
            try:
                target.handler.channel_read_complete(target)
            except BaseException as error:
                self._catch(target, error)

    def _write(self, target: HandlerContext | None, message: Any) -> None:
        if self.connection.output is not _WRITING:  # Its encoders may be gone.
            self.connection.dropped_write |= type(message) is not bytes or len(message) > 0
            return
        was_writing = self.is_writing
        try:
            if target is None:
                self.connection.write(message)
            else:
                self.is_writing = True
                target.handler.write(target, message)
        except BaseException as error:
            if self.has_sender and isinstance(error, Exception):
                raise
            self._catch(target, error)
        finally:
            self.is_writing = was_writing

    def _flush(self, target: HandlerContext | None) -> None:
        if target is None:
            self.connection.flush()
        else:
            self._call_outbound(target, "flush")

    def _close(self, target: HandlerContext | None) -> None:
        if target is None:
            self.close_socket(None)
        else:
            self._call_outbound(target, "close")

    def _call_outbound(self, target: HandlerContext, event: str) -> None:
        was_writing, self.is_writing = self.is_writing, True
        target._call(event, ())
        self.is_writing = was_writing

    # ---- The handlers ----

    def is_empty(self) -> bool:
        return self._first is None

    def has_encoder(self) -> bool:
        return self._writer is not None

    def last(self) -> HandlerContext | None:
        return self._last

    def contexts(self) -> list[HandlerContext]:
        contexts, ctx = [], self._first
        while ctx is not None:
            contexts.append(ctx)
            ctx = ctx._next
        return contexts

    def timers(self) -> list[HandlerTimer]:
        timers: list[HandlerTimer] = []
        for ctx in self.contexts():
            timers.extend(ctx._timers or ())
        return timers

    def take_buffered(self) -> bytes:
        """What the handlers hold of the input, oldest first."""
        contexts = [ctx for ctx in self._deferred if ctx.is_removed] + self.contexts()[::-1]
        self._deferred = ()
        self.connection.reader.is_held_above = self.has_partial_frame = False
        holders = [ctx.handler for ctx in contexts if isinstance(ctx.handler, Buffering)]
        return b"".join([holder.take_buffered() for holder in holders])

    def insert(self, ctx: HandlerContext, after: HandlerContext | None) -> None:
        self._link(ctx, self._first if after is None else after._next)
        self._link(after, ctx)
        self._reroute()
        if "handler_added" in ctx._overrides:
            self.run(functools.partial(ctx._call, "handler_added"), ())
        if self.is_finished:
            self.finish()

    def replace(self, old: HandlerContext, new: HandlerContext) -> None:
        """Whatever the old handler still passes on, in either direction, goes to the new."""
        self._unlink(old)
        old._next = new
        self.insert(new, old._previous)
        self._dismiss(old)

    def remove(self, ctx: HandlerContext) -> None:
        self._unlink(ctx)
        self._dismiss(ctx)

    def finish(self) -> None:
        """The channel has closed. Remove every handler, now and from now on."""
        self.is_finished = True
        while self._last is not None:
            self.remove(self._last)
        self._deferred, self.pipeline, self.raw = (), None, None

    def _link(self, earlier: HandlerContext | None, later: HandlerContext | None) -> None:
        if earlier is None:
            self._first = later
        else:
            earlier._next = later
        if later is None:
            self._last = earlier
        else:
            later._previous = earlier

    def _unlink(self, ctx: HandlerContext) -> None:
        self._link(ctx._previous, ctx._next)
        ctx.is_removed = True
        ctx._next = ctx._reader = ctx._completer = ctx._writer = ctx._flusher = None
        self._reroute()

    def _dismiss(self, ctx: HandlerContext) -> None:
        if "handler_removed" in ctx._overrides:
            self.run(functools.partial(ctx._call, "handler_removed"), ())
        if ctx._timers is not None:
            for timer in list(ctx._timers):
                timer.cancel()
        if not ctx.handler.sharable:
            claims.release(ctx.handler)

    def _reroute(self) -> None:
        self._reader: HandlerContext | None = None
        self._completer: HandlerContext | None = None
        self._writer: HandlerContext | None = None
        self._flusher: HandlerContext | None = None
        ctx = self._last
        while ctx is not None:
            ctx._reader, ctx._completer = self._reader, self._completer
            if "channel_read" in ctx._overrides:
                self._reader = ctx
            if "channel_read_complete" in ctx._overrides:
                self._completer = ctx
            ctx = ctx._previous
        ctx = self._first
        while ctx is not None:
            ctx._writer, ctx._flusher = self._writer, self._flusher
            if "write" in ctx._overrides:
                self._writer = ctx
            if "flush" in ctx._overrides:
                self._flusher = ctx
            ctx = ctx._next


def _note_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(after_in_child=_note_fork)
