"""All of a channel that other threads touch: calls for its loop, messages from it, and waiters."""

from __future__ import annotations

import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

from .._bridge.future import Future, Promise
from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import Host, Waiter, new_waiter
from .._interrupts import protected
from .._locks import Lock, global_lock, is_interpreted
from .._socket.connection import Connection
from .._socket.reader import BY_FULL_INBOX
from .._socket.states import Output
from .._turn.turn import Turn
from .calls import STEP, Call, Calls
from .inbox import NOTHING, Decoded, Inbox, split

# Compiled, this name is the C function, which an import could not assign to.
# ruff: noqa: F821 (mypy sees the declaration, and still catches undefined names)
get_ident: Callable[[], int]
globals()["get_ident"] = threading.get_ident

# What a message on its way from another thread counts for at least.
_LEAST_WEIGHT = 256
_WRITING = Output.OPEN
_fork_count = 0  # Only fork() changes it.
_serial_lock = global_lock()
_serials = itertools.count(1)  # Any thread, holding _serial_lock.
_IS_INTERPRETED = is_interpreted(lambda: None)


class Mailbox:
    """Any thread, holding _lock. Numbers and flags may be read without it, as a snapshot.

    So may the parts that are made when first needed, since each is set once. A part is made before
    the lock is taken, and what is dropped is kept until it is released: either can run a finalizer.
    """

    __slots__ = (
        *("_calls", "_close_future", "_forks", "_inbox", "_listeners", "_lock", "_posted_weight"),
        *("_senders", "_stream", "_turn", "_watchers", "connection", "drained"),
        *("drains", "has_stream", "is_closed", "is_closing", "is_draining", "is_eof_asked"),
        *("is_input_over", "owner", "_posted_size", "refusals", "saw_eof", "thread_id"),
        *("is_stream_closed", "is_used", "serial", "is_congested", "_running", "_buffered_before"),
        "_call_count",
    )

    _lock: Lock

    def __init__(self, connection: Connection, owner: Any) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self.connection = connection
        self.owner = owner
        with _serial_lock:
            self.serial = next(_serials)
        self._forks = _fork_count
        self._turn = connection.turn
        # 0 while the channel moves. A thread only ever writes or erases its own id, so any
        # thread can tell, without the lock, whether it is the owner.
        self.thread_id = get_ident()
        self._calls: Calls | None = None
        self._call_count = 0
        self._running: list[Call] | None = None  # Only the loop sets it.
        self._posted_size = self._posted_weight = self._buffered_before = 0
        # Messages on their way took the backlog past the high water mark. Only the loop clears it.
        self.is_congested = False
        self._inbox: Inbox | None = None  # Like the lots, made when it is first needed.
        self._stream: Any = None
        self._senders: ParkingLot | None = None
        self._watchers: ParkingLot | None = None  # Of `drained`, `is_draining` and `is_closed`.
        self._close_future: Promise | None = None
        self._listeners: set[Callable[[Any], None]] | None = None
        self.drains = self.drained = self.refusals = 0
        # Each is only ever set to true, which needs no lock.
        self.has_stream = self.is_input_over = self.saw_eof = self.is_eof_asked = False
        self.is_used = False  # A message has reached the inbox.
        self.is_draining = self.is_closing = self.is_closed = self.is_stream_closed = False

    # ---- Calls ----

    def turn(self) -> Turn:
        if self._forks != _fork_count:
            return self._turn  # The lock may have been held at the fork.
        with self._lock:
            return self._turn

    def is_owner(self) -> bool:
        caller = get_ident()
        return caller == self.thread_id and self._forks == _fork_count

    def known_host(self) -> Host | None:
        """The calling task's, if the channel's loop can tell."""
        return self.connection.turn.host if self.is_owner() else None

    def refuse_if_forked(self) -> None:
        if self._forks != _fork_count:
            self._turn.jobs.refuse_if_forked()

    def call(self, fn: Callable[..., object], *args: Any) -> bool:
        """Call `fn` on the loop: now, if this is it. False if that loop has ended."""
        if not self.is_owner():
            return self.post(fn, args)
        fn(*args)
        return True

    def post(self, fn: Callable[..., object], args: tuple[Any, ...], size: int = -1) -> bool:
        """Calls wait here and the loop gets a reminder of each, so a move cannot reorder them."""
        is_posted: bool = _post(self, (fn, args, size))
        return is_posted

    def _open_calls(self) -> Calls:
        if self._calls is None:
            fresh = Calls()
            with self._lock:
                self._calls = fresh if self._calls is None else self._calls
        return self._calls

    def enqueue(self, call: Call) -> Turn:
        """The caller must have the loop that this returns call run_next(), or else abandon()."""
        self.refuse_if_forked()
        size, calls = call[2], self._open_calls()
        with self._lock:
            calls.append(call)
            self._call_count += 1
            self._count(size, 1)
            return self._turn

    def abandon(self, turn: Turn) -> bool:
        """`turn` has ended. Return whether the channel ended with it, and its calls are dropped."""
        calls = self._open_calls()
        dropped: list[Call] = []
        with self._lock:
            if turn is not self._turn:
                return False
            self.connection.lost_output |= self._posted_size > 0
            calls.clear_into(dropped)
            self._call_count = self._posted_size = self._posted_weight = 0
        return True

    def run_next(self, count: int = 1) -> None:
        # If the channel has moved, it catches up there.
        while count > 0 and self.is_owner():
            calls: list[Call] = []
            with self._lock:
                if self._calls is None or not self._call_count:
                    return
                self._calls.take(count, calls)
                self._call_count -= len(calls)
                self._running = calls
                self._buffered_before = self.connection.writer.buffered()
            count -= len(calls)
            fn, args, size = calls[0]
            try:
                if fn is None:
                    self.owner.write_broadcasts(calls)
                else:
                    fn(*args)
            finally:
                with self._lock:
                    if self._running is calls:  # Or else it moved the channel, which is busy there.
                        self._running = None
                    for call in calls:  # Last, so that the bytes are never counted nowhere.
                        self._count(call[2], -1)
            if size >= 0 and self.is_congested:
                self._follow_congestion()

    def _waiting(self) -> list[Call]:
        calls: list[Call] = []
        with self._lock:
            if self._calls is not None:
                self._calls.copy_to(calls)
        return calls

    def run_posted(self) -> None:
        """On the loop, before a call that must not overtake what other threads have written."""
        # Read without the lock: a post that came before this call is seen all the same.
        if not self._call_count or self._running is not None or self.owner.chain.has_sender:
            return
        for call in self._waiting():
            if call[2] == STEP:
                break
            self.run_next()  # Its reminder will run a later call, or none.

    def count_held(self, size: int, sign: int) -> None:
        """Count a message that has been written and has not reached the connection, or stop."""
        with self._lock:
            self._count(size, sign)
        if self.is_congested:
            self._follow_congestion()

    def _count(self, size: int, sign: int) -> None:
        if size >= 0:
            self._posted_size += sign * size
            self._posted_weight += sign * max(size, _LEAST_WEIGHT)
            if sign > 0 and not self.is_congested and self._backlog() > self.connection.high_water:
                self.is_congested = True

    def _follow_congestion(self) -> None:
        self.owner.on_writability()  # First, or whoever saw it full might never hear of room.
        with self._lock:
            has_room = not self._posted_weight or self._backlog() <= self.connection.low_water
            self.is_congested = not has_room
        if has_room:
            self.owner.on_writability()

    def leave_for(self, turn: Turn) -> None:
        self.thread_id = 0
        with self._lock:
            self._turn = turn

    def arrive(self) -> None:
        self.thread_id = get_ident()

    def catch_up(self) -> None:
        """After a move: the reminders went to the old loop, and nothing may overtake them."""
        for _ in self._waiting():
            self.run_next()

    # ---- Sending ----

    def has_backlog(self, limit: int) -> bool:
        """Whether the unsent messages take more memory than `limit`."""
        if self._posted_weight + self.connection.writer.buffered() <= limit:
            return False
        with self._lock:
            return self._backlog() > limit

    def _backlog(self) -> int:
        if self._running is None:
            return self._posted_weight + self.connection.writer.buffered()
        return self._posted_weight + self._buffered_before  # Or its message would count twice.

    def pending_bytes(self) -> int:
        with self._lock:
            if self._running is None:
                return self._posted_size + self.connection.writer.buffered()
            if not self.is_owner():
                return self._posted_size + self._buffered_before
            size = self._posted_size + self.connection.writer.buffered()
            for call in self._running:  # The connection has taken these over.
                size -= max(call[2], 0)
            return size

    def is_writable(self) -> bool:
        connection = self.connection
        return connection.writable and connection.output is _WRITING and not self.is_congested

    def is_output_over(self) -> bool:
        return self.is_closing or self.is_eof_asked or self.connection.output is not _WRITING

    def senders(self) -> ParkingLot:
        if self._senders is None:
            fresh = ParkingLot()
            with self._lock:
                self._senders = fresh if self._senders is None else self._senders
        return self._senders

    def wake_senders(self) -> None:
        """Only the first in line, who wakes the next in turn: one message may use up the room."""
        with self._lock:
            senders = self._senders
        if senders is None:
            pass
        elif self.is_output_over():
            senders.unpark_all()
        elif self.is_writable():
            senders.unpark(1, 0)

    # ---- Receiving ----

    def stream(self, make: Callable[[], Any] | None = None) -> Any:
        stream = None if make is None or self.has_stream else make()
        with self._lock:
            if self._stream is None and stream is not None:
                self._stream = stream
                self.has_stream = True
            return self._stream

    def _open_inbox(self) -> Inbox:
        if self._inbox is None:
            fresh = Inbox()
            with self._lock:
                self._inbox = fresh if self._inbox is None else self._inbox
        return self._inbox

    def put(self, entry: Any) -> None:
        """On the loop."""
        inbox = self._open_inbox()
        with self._lock:
            inbox.put(entry)
            self.is_used = True
            is_full = inbox.is_full
        if is_full:
            self.connection.set_paused(BY_FULL_INBOX, True)
        if inbox.receivers.unpark(1, self.thread_id):
            self.connection.turn.expect_reply()

    def enter_receiver(self, refusals: int) -> Waiter | None:
        """Put the calling task in line, unless there is no need for it to wait."""
        self.refuse_if_forked()
        inbox = self._open_inbox()
        if inbox.weight:
            return None
        waiter = new_waiter(self.known_host())
        with self._lock:
            if inbox.weight or self.is_input_over or refusals != self.refusals:
                return None
            inbox.receivers.append(waiter)
            must_resume, inbox.is_full = inbox.is_full, False
        if must_resume:
            self.call(self.update_pause)
        return waiter

    def leave_receiver(self, waiter: Waiter) -> None:
        self._open_inbox().receivers.leave(waiter)

    def take(self, max_bytes: int) -> Any:
        """The oldest message, or NOTHING. Unless `max_bytes` is 0, it is cut to that many bytes."""
        inbox = self._open_inbox()
        with self._lock:
            entry, was_full = inbox.peek(), inbox.is_full
            if entry is NOTHING:
                return NOTHING
            is_whole = inbox.first_fits(max_bytes)
            if is_whole:
                inbox.pop(None)
        if is_whole:
            message = entry.message if type(entry) is Decoded else entry
        else:
            message, rest = split(entry, max_bytes)
            with self._lock:
                if inbox.peek() is not entry:  # start_tls() or detach() has taken it meanwhile.
                    return NOTHING
                was_full = inbox.is_full
                inbox.pop(rest)
        if was_full and not inbox.is_full:
            self.call(self.update_pause)
        return message

    def has_messages(self) -> bool:
        with self._lock:
            return self._inbox is not None and not self._inbox.is_empty()

    def update_pause(self) -> None:
        """On the loop."""
        self.connection.set_paused(BY_FULL_INBOX, self._open_inbox().is_full)

    def pause_unless_awaited(self) -> bool:
        """On the loop. Count as full, unless a receiver has had everything and waits for more."""
        inbox = self._open_inbox()
        with self._lock:
            if inbox.is_empty() and len(inbox.receivers):
                return False
            inbox.is_full = True
        self.update_pause()
        return True

    def take_raw(self, drop_decoded: bool) -> tuple[bytes, bool]:
        """On the loop. The peer's own bytes, and whether there was anything else."""
        inbox = self._open_inbox()
        entries: list[Any] = []
        with self._lock:
            inbox.empty_into(entries, not drop_decoded)
        self.update_pause()
        raw = [entry for entry in entries if type(entry) is not Decoded]
        return b"".join(raw), len(raw) < len(entries)

    def end_input(self) -> None:
        with self._lock:
            self.is_input_over = True
            inbox = self._inbox
        if inbox is not None:
            inbox.receivers.unpark_all(self.thread_id if self.is_owner() else 0)

    def note_refusal(self) -> None:
        """On the loop. A receiver may be waiting for the answer to a message that never went."""
        with self._lock:
            self.refusals += 1
        self._open_inbox().receivers.unpark_all(self.thread_id)

    # ---- Waiting for the rest ----

    def ask_for_drain(self) -> int:
        """Return the number that `drained` will reach."""
        self.refuse_if_forked()
        with self._lock:
            last = None if self._calls is None else self._calls.last()
            self.drains = number = self.drains + 1
        if last is not None and last[0] == self.owner.drain:
            return int(last[1][0])  # Or cancelled waits would pile up behind a busy loop.
        return number if self.post(self.owner.drain, (number,)) else 0

    def watchers(self) -> ParkingLot:
        self.refuse_if_forked()
        if self._watchers is None:
            fresh = ParkingLot()
            with self._lock:
                self._watchers = fresh if self._watchers is None else self._watchers
        return self._watchers

    def wake_watchers(self) -> None:
        """On the loop."""
        with self._lock:
            watchers = self._watchers
        if watchers is not None:
            watchers.unpark_all(self.thread_id)

    def close_future(self) -> Future[None]:
        self.refuse_if_forked()
        return (self._close_future or self._open_promise()).future

    @protected
    def _open_promise(self) -> Promise:
        fresh = Promise(self._refuse_deadlock)
        with self._lock:
            if self._close_future is not None:
                return self._close_future
            self._close_future, is_late = fresh, self.is_closed
        if is_late:
            fresh.succeed()
        return fresh

    def _refuse_deadlock(self, call: str) -> None:
        self.turn().jobs.refuse_deadlock(call)

    def add_listener(self, listener: Callable[[Any], None]) -> bool:
        """To be called as the channel closes. False if it already has."""
        fresh: set[Callable[[Any], None]] = set()
        with self._lock:
            if not self.is_closed:
                if self._listeners is None:
                    self._listeners = fresh
                self._listeners.add(listener)
            return not self.is_closed

    def remove_listener(self, listener: Callable[[Any], None]) -> None:
        with self._lock:
            if self._listeners is not None:
                self._listeners.discard(listener)
                self._listeners = self._listeners or None

    def close(self, channel: Any) -> None:
        """On the loop."""
        with self._lock:
            self.is_closed = True
            listeners, self._listeners = self._listeners, None
            promise = self._close_future
        for listener in listeners or ():
            listener(channel)
        self.end_input()
        self.wake_senders()
        self.wake_watchers()
        if promise is not None:
            promise.succeed()


@protected
def _post(mailbox: Mailbox, call: Call) -> bool:
    turn = mailbox.enqueue(call)
    return turn.jobs.post(mailbox.run_next) or not mailbox.abandon(turn)


def _note_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(after_in_child=_note_fork)
