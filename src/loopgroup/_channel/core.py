"""A channel's life: what lies between its connection, its handlers and other threads."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from contextvars import Context
from functools import partial
from logging import DEBUG
from math import inf
from typing import Any, Protocol

from .. import _clock
from .._bridge.future import Future
from .._bridge.lag import Lag, mark_feeder
from .._bridge.parking_lot import ParkingLot
from .._errors import PeerError, logger
from .._interrupts import protected
from .._locks import Lock, is_interpreted
from .._pipeline.context import Action, Chain
from .._pipeline.order import CALL, CLOSE, FLUSH, FOLLOWS, OUTPUT, SEND
from .._pipeline.timers import HandlerTimer
from .._socket import closing, sockets
from .._socket.closing import Limit
from .._socket.connection import Connection
from .._socket.progress import Progress
from .._socket.reader import BY_FULL_INBOX, BY_SETUP
from .._socket.states import Ending, Input, Output
from .._turn.turn import Turn
from . import errors, files
from .early_hello import EarlyHello, may_be_hello
from .events import ServerDraining
from .holds import Holds
from .inbox import Decoded, Inbox
from .outbox import Outbox, Request
from .send_errors import SendErrors, current_sender
from .watchers import Watchers
from .weights import size_of

# Compiled, this name is a C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
monotonic: Callable[[], float]
globals()["monotonic"] = _clock.monotonic

_NOTE = "loopgroup: while serving"
_WRITING, _INPUT_ENDED = Output.OPEN, Input.ENDED
_NOT_ENDING, _EOF, _CLOSE, _STREAM_CLOSE = map(int, Ending)
_IS_INTERPRETED = is_interpreted(lambda: None)
_serials = itertools.count(1)  # Any thread: next() is atomic, with or without the GIL.


class Service(Protocol):
    """Whoever accepted a channel, and answers for its errors."""

    def report(self, error: BaseException) -> None: ...

    def connection_ended(self) -> None: ...


class Core(Chain):
    """Any thread may read its numbers and flags, as a snapshot, and the parts that are set once.

    A part is made before the lock is taken, and what is dropped is kept until it is released:
    either can run a finalizer.
    """

    __slots__ = (
        *("_drain", "_drains", "_has_deadline", "_has_failed", "_hello"),
        *("_lock", "_stream", "_turn", "_unkept", "_was_writable", "_watchers"),
        *("close_timeout", "downstream", "drained", "ending", "half_closure", "handle"),
        *("has_stream", "inbox", "is_closed", "is_draining", "is_receiving", "is_sending"),
        *("outbox", "saw_eof", "send_errors", "serial", "service", "told_of_loss"),
        *("was_interrupted", "__weakref__", "bytes_read", "_holds", "is_marked", "is_held"),
    )

    _lock: Lock

    def __init__(self, connection: Connection, context: Context) -> None:
        Chain.__init__(self, connection, context)
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self.serial = next(_serials)
        # Set once, when first needed.
        self.inbox: Inbox | None = None
        self.outbox: Outbox | None = None
        self.send_errors: SendErrors | None = None
        self._watchers: Watchers | None = None
        self._holds: Holds | None = None
        self.is_held = False  # Its Holds sets it.
        # Any thread, holding _lock.
        self._turn = connection.turn
        self.ending = _NOT_ENDING
        self._drains = 0
        self.has_stream = self.is_closed = False
        self._stream: object = None  # It refers to this, so once closed, a weak reference.
        # Any thread may set these. The streams' flags only serve to tell callers of a mistake.
        self.close_timeout = closing.CLOSE_TIMEOUT
        self.is_receiving = self.is_sending = self.told_of_loss = self.was_interrupted = False
        # The channel's loop only.
        self.handle: object = None  # The Channel, which an open connection keeps alive.
        self.service: Service | None = None
        self.half_closure: bool | None = None  # None leaves it to whether there is a stream.
        self.downstream: Progress | None = None  # Of the peer that its input is relayed to.
        self._hello: EarlyHello | None = None
        self.bytes_read = 0
        self.is_marked = False  # Its Context names it as the feeder of what its handlers publish.
        self._unkept = 0  # Bytes read since a message last passed every handler.
        self._drain = self.drained = 0  # The latest to have reached the loop, and to have ended.
        self.saw_eof = self.is_draining = self._has_deadline = self._has_failed = False
        self._was_writable = True  # As the handlers last heard.

    def __repr__(self) -> str:
        local, remote = self.connection.local_address, self.connection.remote_address
        return f"<Channel {self.serial} {local!r} to {remote!r}>"

    def start(self, initializer: Callable[[Any], object] | None, channel: object) -> None:
        self.connection.receiver, self.handle = self, channel
        if initializer is not None:
            self.run(initializer, channel)
            self.fire("channel_registered")
            self.fire("channel_active")
        self.connection.set_paused(BY_SETUP, False)

    # ---- Asking, from any thread ----

    def turn(self) -> Turn:
        if self.is_forked():
            return self._turn  # The lock may have been held at the fork.
        with self._lock:
            return self._turn

    def leave_for(self, turn: Turn) -> None:
        """On the loop, which from now on is another."""
        self.thread_id = 0
        with self._lock:
            self._turn = turn

    def refuse_if_forked(self) -> None:
        if self.is_forked():
            self._turn.jobs.refuse_if_forked()

    def ask(self, fn: Action, argument: Any, kind: int) -> bool:
        outbox = self.outbox
        if not self.is_owner() or (outbox is not None and not outbox.catch_up(self, kind)):
            return self.post(fn, argument, kind)
        if outbox is not None and outbox.blocks(kind):
            outbox.hold(self, Request(fn, argument, kind))
        else:
            self.perform(fn, argument, kind)
        return True

    def post(self, fn: Action, argument: Any, kind: int) -> bool:
        """Like ask(), but never at once."""
        self.refuse_if_forked()
        if kind == FLUSH and self._same_request(fn) is not None:
            return True
        is_posted: bool = _post(self, Request(fn, argument, kind))
        return is_posted

    def _same_request(self, fn: Action) -> Request | None:
        """One that will do for another, so that cancelled waits do not pile up behind a busy loop.

        Nothing may have come after it, not even a job, since that may write.
        """
        last = None if self.outbox is None or self.is_closed else self.outbox.last()
        is_same = last is not None and last.fn == fn and last.asked_at > self.turn().jobs.newest_at
        return last if is_same else None

    def run_outbox(self, until: float) -> None:
        if self.outbox is not None:
            self.outbox.run_until(self, until, False)

    def abandon(self, turn: Turn) -> bool:
        """`turn` has ended. Return whether the channel ended with it."""
        if turn is not self.turn():
            return False
        self.open_outbox().abandon()
        return True

    def is_outbox_empty(self) -> bool:
        return self.outbox is None or self.outbox.is_empty()

    def open_outbox(self) -> Outbox:
        if self.outbox is None:
            fresh = Outbox(self.connection)
            with self._lock:
                self.outbox = fresh if self.outbox is None else self.outbox
        return self.outbox

    def open_inbox(self) -> Inbox:
        if self.inbox is None:
            fresh = Inbox()
            with self._lock:
                self.inbox = fresh if self.inbox is None else self.inbox
        return self.inbox

    def watchers(self) -> Watchers:
        """Its tasks wait for `drained`, `is_draining`, `is_closed` or a broken output."""
        self.refuse_if_forked()
        if self._watchers is None:
            fresh = Watchers()
            with self._lock:
                fresh.is_closed = self.is_closed
                self._watchers = fresh if self._watchers is None else self._watchers
        return self._watchers

    def close_future(self) -> Future[None]:
        return self.watchers().future(self._refuse_deadlock)

    def _refuse_deadlock(self, call: str) -> None:
        self.turn().jobs.refuse_deadlock(call)

    def stream(self, fresh: object = None) -> object:
        """The channel's one stream, if any. `fresh` becomes that if there is none."""
        weak = None if fresh is None else weakref.ref(fresh)
        while True:
            with self._lock:
                known = self._stream
            stream = known() if type(known) is weakref.ref else known
            if stream is not None or fresh is None:
                return stream
            with self._lock:
                if self._stream is known:
                    self._stream, self.has_stream = weak if self.is_closed else fresh, True
                    return fresh

    def _wake(self, lot: ParkingLot | None) -> None:
        if lot is not None:
            lot.unpark_all(self.thread_id if self.is_owner() else 0)

    def wake_receivers(self) -> None:
        with self._lock:  # So that whoever makes the inbox later sees what has changed.
            inbox = self.inbox
        self._wake(None if inbox is None else inbox.receivers)

    def _wake_watchers(self) -> None:
        with self._lock:
            watchers = self._watchers
        self._wake(None if watchers is None else watchers.tasks)

    def wake_senders(self) -> None:
        """Only the first in line, who wakes the next in turn: one message may use up the room."""
        with self._lock:
            outbox = self.outbox
        if outbox is None:
            pass
        elif self.is_output_over():
            outbox.senders.unpark_all()
        elif self.is_writable():
            outbox.senders.unpark(1, 0)

    # ---- Input ----

    def on_data(self, data: Any) -> None:
        if not self.is_marked and not self.is_empty():
            self.is_marked = True
            self.run(mark_feeder, self)
        if type(data) is bytes:
            self.bytes_read += len(data)
            self._unkept += len(data)
            if self._hello is not None:
                self._hello.raw += data
                self._check_hello()
        self.read(data)

    def keep(self, message: Any) -> None:
        raw, unkept, self._unkept = self.raw, self._unkept, 0
        is_raw = type(message) is bytes and (
            message is raw or self.is_finished or (type(raw) is bytes and message == raw)
        )
        inbox = self.open_inbox()
        if inbox.put(message if is_raw else Decoded(message, size_of(message, unkept))):
            self.connection.set_paused(BY_FULL_INBOX, True)
        if inbox.receivers.unpark(1, self.thread_id):
            self.connection.turn.expect_reply()

    def follow_inbox(self, _nothing: None) -> None:
        self.connection.set_paused(BY_FULL_INBOX, self.open_inbox().is_full)

    def hold(self, lag: Lag) -> None:
        """Any thread, as is the next."""
        fresh = Holds()
        with self._lock:
            self._holds = fresh if self._holds is None else self._holds
        self._holds.follow(self, lag)

    def follow_holds(self) -> None:
        if self._holds is not None:
            self._holds.follow(self)

    def is_input_over(self) -> bool:
        """Any thread. Nothing reaches the inbox afterwards that could be received."""
        return self.saw_eof or self.is_closed or self.ending == _STREAM_CLOSE

    def is_delivering(self) -> bool:
        """Any thread."""
        return self.raw is not None

    def has_unreceived(self) -> bool:
        """Any thread. Or whether some is still due, for a receive that gave up."""
        reader = self.connection.reader
        is_held = self.has_partial_frame or reader.is_held_above or reader.unread is not None
        return is_held or self.was_interrupted or (self.inbox is not None and self.inbox.weight > 0)

    def allows_half_closure(self) -> bool:
        return self.has_stream if self.half_closure is None else self.half_closure

    def on_eof(self) -> None:
        if self.allows_half_closure():
            self.fire("channel_input_shutdown")
        self.saw_eof = True
        self.close_if_input_ended()
        self.wake_receivers()

    def close_if_input_ended(self) -> None:
        # With no handler and no service, the channel can only be meant for a stream that its
        # owner has yet to ask for. The EOF is kept for that.
        is_bare = self.half_closure is None and self.service is None and self.is_empty()
        if self.connection.input is _INPUT_ENDED and not (is_bare or self.allows_half_closure()):
            self.close(None)

    def keep_raw(self, upcoming: bytes | bytearray) -> None:
        if self._check_hello() is None and may_be_hello(upcoming):
            self._hello = EarlyHello(self, upcoming, self.open_inbox().made)

    def puts_off(self, failure: Callable[[], object]) -> bool:
        hello = self._check_hello()
        if hello is None or not hello.place or self.connection.closing:
            return False
        if len(self.open_inbox().receivers):  # So nobody is about to call start_tls().
            return False
        hello.hold(failure, self.forget_hello)
        return True

    def _check_hello(self) -> EarlyHello | None:
        if self._hello is not None and not self._hello.is_possible(self.open_inbox().received):
            self.run(self.forget_hello, None)
        return self._hello

    def forget_hello(self, _nothing: None) -> None:
        hello, self._hello = self._hello, None
        if hello is not None:
            hello.end(False)

    def timers(self) -> list[HandlerTimer]:
        timer = None if self._hello is None else self._hello.timer
        return Chain.timers(self) + ([] if timer is None else [timer])

    def take_input(self) -> bytes | None:
        """All that was read and not received, for TLS. None if some of it is plaintext."""
        hello, inbox = self._check_hello(), self.open_inbox()
        raw, has_decoded = inbox.take_raw(False)
        is_unused = has_decoded or self.has_partial_frame
        raw += self.take_buffered()
        self.follow_inbox(None)
        self._hello = None
        if hello is not None and (is_unused or hello.is_likely()):
            hello.end(True)
            return bytes(hello.raw) if hello.place == inbox.received else None
        return None if has_decoded else raw

    # ---- Output ----

    def is_writable(self) -> bool:
        """Any thread, as are the next three."""
        connection, outbox = self.connection, self.outbox
        is_congested = outbox is not None and outbox.is_congested
        return connection.writable and connection.output is _WRITING and not is_congested

    def is_output_over(self) -> bool:
        return self.ending != _NOT_ENDING or self.connection.output is not _WRITING

    def pending_bytes(self) -> int:
        if self.outbox is None:
            return self.connection.writer.buffered()
        return self.outbox.pending_bytes(self.is_owner())

    def waiting_bytes(self) -> int:
        return 0 if self.outbox is None else self.outbox.weight

    def may_send_now(self) -> bool:
        outbox = self.outbox
        return self.is_owner() and (
            outbox is None or (outbox.catch_up(self, SEND) and not outbox.blocks(SEND))
        )

    def send(self, message: Any) -> None:
        """From any thread. The calling task gets any error, in place of the handlers."""
        if self.may_send_now():
            self.perform_send(message)
        else:
            self.ask(partial(self._send_for, current_sender()), message, SEND)

    def _send_for(self, sender: object, message: Any) -> None:
        try:
            self.perform_send(message)
        except Exception as error:
            if self.send_errors is None:
                self.send_errors = SendErrors()
            if self.send_errors.add(sender, error):
                self.wake_receivers()  # One may be waiting for the answer to that message.
            else:
                self.fire("exception_caught", (error,))

    def _after_file(self, fn: Callable[[Any], object], argument: Any, kind: int) -> bool:
        """Return whether it has to wait."""
        if self.outbox is None or self.outbox.file is None:
            return False
        self.outbox.hold(self, Request(fn, argument, kind))
        return True

    def on_writability(self) -> None:
        is_congested = self.outbox is not None and self.outbox.is_congested
        is_writable = self.connection.writable and not is_congested
        was_writable, self._was_writable = self._was_writable, is_writable
        if is_writable:
            self.wake_senders()
        if is_writable != was_writable and self.connection.output is _WRITING:
            # What a handler writes in answer is its own affair, not a waiting sender's.
            had_sender, self.has_sender = self.has_sender, False
            try:
                self.fire("channel_writability_changed")
            finally:
                self.has_sender = had_sender

    def ask_for_drain(self) -> int:
        """From any thread. Return the number that `drained` will reach."""
        self.refuse_if_forked()
        if (same := self._same_request(self._begin_drain)) is not None:
            return int(same.argument)
        with self._lock:
            self._drains = number = self._drains + 1
        return number if self.ask(self._begin_drain, number, FOLLOWS) else 0

    def _begin_drain(self, number: int) -> None:
        self._drain = max(self._drain, number)
        self.flush_in_turn()
        if self.is_closed or self.connection.output is Output.BROKEN:
            self.on_drained()
        else:
            self.connection.report_drain()

    def flush_in_turn(self) -> None:
        if self.outbox is None or not self._after_file(self._flush_later, None, FLUSH):
            self.flush(None)

    def _flush_later(self, _nothing: None) -> None:
        self.flush(None)

    def on_drained(self) -> None:
        if self.outbox is None or self.outbox.file is None:
            self.drained = self._drain
            self._wake_watchers()
        else:
            self._encode_file()
            self.connection.report_drain()

    def _encode_file(self) -> None:
        self.run(partial(files.encode_next, self), self.outbox)

    # ---- Ending. Any thread may call the first four. ----

    def shutdown_output(self, flushes: bool) -> None:
        self._advance(_EOF)
        self.ask(self._send_eof, flushes, OUTPUT)

    def close(self, timeout: float | None) -> None:
        """Through the handlers. `timeout` is absolute, and the default counts from progress."""
        self._advance(_CLOSE)
        self.ask(self._close_within, timeout, CLOSE)

    def flush_and_close(self, is_by_stream: bool) -> None:
        self._advance(_STREAM_CLOSE if is_by_stream else _CLOSE)
        if is_by_stream:
            self.wake_receivers()
        self.ask(self._flush_and_close, None, CLOSE)

    def abort(self, reset: bool) -> None:
        self._advance(_CLOSE)
        self.ask(self._abort, reset, CLOSE)

    def _advance(self, ending: int) -> None:
        if ending > self.ending:
            self.refuse_if_forked()
            with self._lock:
                self.ending = max(self.ending, ending)
            self.wake_senders()

    def _send_eof(self, flushes: bool) -> None:
        if flushes:
            self.flush(None)
        self.connection.shutdown_output()

    def _flush_and_close(self, _nothing: None) -> None:
        if not self.connection.closed:
            self.flush_in_turn()
            self._close_within(None)
        elif self.is_closed:
            self._drop_input()

    def _close_within(self, timeout: float | None) -> None:
        connection = self.connection
        self._has_deadline |= timeout is not None
        if connection.closing:
            self.close_socket(None)
        elif not self.holds_close(self._close_within):
            self.pass_close(None)
            if not connection.closing:  # A handler is holding it back, perhaps to say goodbye.
                closing.set_limit(connection, Limit.HANDLER, self._stall_limit())
        if timeout is not None:
            closing.set_limit(connection, Limit.TOTAL, timeout)

    def holds_close(self, close: Callable[[None], object]) -> bool:
        if self.connection.closing or not self._after_file(close, None, CLOSE):
            return False
        self._advance(_CLOSE)
        closing.set_limit(self.connection, Limit.STALL, self._stall_limit())
        return True

    def _stall_limit(self) -> float:
        return inf if self._has_deadline else self.close_timeout

    def close_socket(self, _nothing: None) -> None:
        self._advance(_CLOSE)
        if not self.holds_close(self.close_socket):
            closing.close(self.connection, self._stall_limit())

    def on_loop_closing(self) -> bool:
        self.close(None)
        return self.ask(self.close_socket, None, CLOSE)  # Even if a handler held that back.

    def _abort(self, reset: bool) -> None:
        if reset and not self.connection.closed:
            sockets.reset_on_close(self.connection.sock)
        self.connection.abort()

    def drop(self, error: PeerError) -> None:
        """Abort a channel that has missed a message, so that its peer sees no clean end."""
        if not self.connection.closed:
            sockets.reset_on_close(self.connection.sock)
            self.connection.lost_output = True
            self.connection.abort(error)

    def on_broken(self) -> bool:
        if self.ending >= _CLOSE:
            return False
        if self.downstream is None:  # A relay has its own limit.
            closing.set_limit(self.connection, Limit.READER, self.close_timeout)
        self.wake_senders()
        self.on_drained()
        return True

    def announce_draining(self, _nothing: None) -> None:
        if not self.is_draining:
            self.is_draining = True
            self._wake_watchers()
            if not self.connection.closing:
                self.fire("user_event", (ServerDraining(),))

    def on_closed(self, error: BaseException | None) -> None:
        connection = self.connection
        if self.outbox is not None and self.outbox.file is not None:
            self._encode_file()
        connection.reader.has_unused |= self.inbox is not None and self.inbox.weight > 0
        connection.release_socket()
        self.perform(self._tell_of_close, error, CALL)
        if self.send_errors is not None and self.ending != _STREAM_CLOSE:
            for unseen in self.send_errors.take_all():
                self.report(unseen)
        if self.service is not None:
            self.service.connection_ended()
        self._release()

    def _tell_of_close(self, error: BaseException | None) -> None:
        if self._hello is not None:
            self.forget_hello(None)
        if not self.is_empty():
            if error is not None and not self._has_failed:
                self.fire("exception_caught", (error,))
            self.fire("channel_inactive")
            self.fire("channel_unregistered")
        self.finish()

    def close_unserved(self) -> None:
        """Its connection had another receiver, and has closed."""
        self.finish()
        self._release()

    def _release(self) -> None:
        """Cut every reference that leads back here, and tell those who wait."""
        self.handle = self.service = self.downstream = None
        self.drained = self._drain
        self.context = Context() if self.context else self.context
        with self._lock:
            self.is_closed = True
            stream, watchers = self._stream, self._watchers
        if stream is not None:
            weak = weakref.ref(stream)
            with self._lock:
                self._stream = weak
        self._drop_input()
        if watchers is not None:
            watchers.close(self, self.thread_id)
        self.wake_receivers()
        self.wake_senders()

    def _drop_input(self) -> None:
        if self.ending == _STREAM_CLOSE and self.inbox is not None and self.inbox.weight:
            self.inbox.take_raw(False)

    # ---- Errors ----

    def closed_error(self) -> Exception:
        return errors.closed_error(self)

    def fail(self, error: BaseException) -> None:
        """An exception has passed every handler."""
        self._has_failed = True
        self.report(error)
        self.connection.abort(error, True)

    def report(self, error: BaseException) -> None:
        """The one way out for an error that no caller and no handler has taken."""
        if error is self.connection.error or isinstance(error, PeerError):
            if logger.isEnabledFor(DEBUG):
                logger.debug("%r ended by its peer: %r", self, error)
        elif self.service is not None:
            self.service.report(error)
        else:
            self.add_note(error)
            context = {"message": f"Exception in {self!r}", "exception": error}
            self.connection.turn.jobs.report(context)

    def add_note(self, error: BaseException) -> None:
        # Only the first: one instance may be raised for any number of connections.
        if _NOTE not in str(getattr(error, "__notes__", "")):
            error.add_note(f"{_NOTE} {self!r}, on {self.turn().name}")


@protected
def _post(core: Core, request: Request) -> bool:
    return _enqueue(core, request)


def _enqueue(core: Core, request: Request) -> bool:
    outbox = core.open_outbox()
    outbox.add(request)
    if core.is_owner():
        outbox.note_own(request.kind)
    turn = core.turn()  # Only now, so that either this loop or a move's arrival sees it.
    return turn.jobs.post(core.run_outbox, monotonic()) or not core.abandon(turn)
