"""The one socket state machine. Channels and asyncio transports are receivers on it."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any, Protocol

from .. import _clock
from .._errors import PeerError, drop_tracebacks
from .._selectors.contract import READ, RECEIVE, WRITE, Addresses
from .._turn.callbacks import new_handle
from .._turn.poller import Watch, os_error
from .._turn.turn import Turn
from . import linger, sockets
from .file_region import FileRegion
from .outbound import as_bytes
from .ownership import Ownership
from .progress import Progress
from .reader import BY_BACKLOG, Reader
from .receiver import Receiver
from .states import INPUT_MOVES, OUTPUT_MOVES, Event, Input, Output
from .tls import truncation_error
from .writer import SPIN_LIMIT, Writer

# Compiled, these names are C functions, which an import could not assign to.
monotonic: Callable[[], float]
new_context: Callable[[], Context]
globals().update(monotonic=_clock.monotonic, new_context=Context)

_READING, _DISCARDING, _WRITING, _BROKEN = Input.OPEN, Input.DISCARDING, Output.OPEN, Output.BROKEN
_CLOSING, _CLOSED, _ABORTED = Output.CLOSING, Output.CLOSED, Output.ABORTED
_BYTES_AND_EOF = READ | RECEIVE
_NOBODY = Receiver()
_MOVES_BY_EVENT = {  # The tables again, with no tuple to make and hash for each move.
    event: {old: new for (old, by), new in (INPUT_MOVES | OUTPUT_MOVES).items() if by is event}
    for event in Event
}
_SMALL = 16 * 1024  # Of a reply or a read: its fixed costs outweigh those of its bytes.


class Timer(Protocol):
    def cancel(self) -> None: ...


class Connection(Watch):
    """Loop thread only. Other threads may read its states, numbers and `error`, as a snapshot.

    `sock`, `reader` and `writer` never change, so those may be read too.
    """

    def __init__(self, turn: Turn, sock: socket.socket, addresses: Addresses) -> None:
        Watch.__init__(self, sock.fileno(), sock)
        self.turn = turn
        self.receiver = _NOBODY
        self.reader = Reader()
        self.writer = Writer(sock)
        self.local_address, self.remote_address = addresses
        # Settings.
        self.low_water, self.high_water = 32 * 1024, 64 * 1024
        self.backlog_limit = 0
        self.sends_when_full = False
        self.allows_truncation = False  # Whether TLS may end without close_notify.
        self.ownership: Ownership | None = None  # Set once, by a transport. Channels have none.

        self.input: Input = _READING
        self.output: Output = _WRITING
        self.closing = self.closed = False  # Derived from `output`.
        self.writable = True
        self.lost_output = False  # Bytes that it had accepted.
        self.dropped_write = False  # One came after the output had ended.
        self.error: BaseException | None = None  # Set once, since other threads read it.
        self.progress: Progress | None = None  # With last_read, kept once idle_times() has asked.
        self.last_read = 0.0
        self.ending_timer: Timer | None = None  # Set by closing.py, and cancelled here.
        self._is_queued = self._is_send_queued = self._reports_drain = False
        turn.connections.add(self)

    def _move(self, event: Event) -> None:
        moves: dict[Any, Any] = _MOVES_BY_EVENT[event]
        self.input = moves.get(self.input, self.input)
        self.output = output = moves.get(self.output, self.output)
        self.closed = output is _CLOSED or output is _ABORTED
        self.closing = self.closed or output is _CLOSING or output is _BROKEN

    # ---- The turn ----

    def collect(self, event: Any) -> None:
        reader, writer = self.reader, self.writer
        if type(event) is not bytes:
            if event < 0:
                self._fail_input(os_error(-event))
            else:
                reader.is_readable |= event & READ != 0
                if event & WRITE:
                    writer.is_stalled = False
                    writer.has_progressed = True
        elif not event:
            self._move(Event.PEER_EOF)
            writer.has_progressed = True
        else:
            writer.sent_at = -inf
            reader.add(event, writer.tls is not None)
            if writer.tls is not None and writer.tls.is_established and len(event) <= _SMALL:
                self.turn.tls_gate.small_records += 1
        self.run_soon()

    def run_soon(self) -> None:
        if not self._is_queued:
            self._is_queued = True
            self.turn.callbacks.ready.append(self)

    def run(self) -> None:
        self._is_queued = False
        if self.writer.tls is not None and not self.closed:
            self._run_tls()
        if self.writer.has_progressed and not self.closed:
            self._follow_up_send()
        self.deliver()
        if self.output is _BROKEN:
            self._salvage_input()
        elif not self.closed:
            self.check_backlog()
            self._follow_demand()

    def _run_tls(self) -> None:
        reader, writer, tls = self.reader, self.writer, self.writer.tls
        assert tls is not None
        if reader.records is not None:
            size = writer.outbound.size
            reader.decrypt(tls)
            if tls.failure is not None and not (tls.has_ended() and self.closing):
                self._fail_input(tls.failure)
            elif tls.is_at_eof():
                self._move(Event.PEER_EOF)
            if writer.outbound.size != size or tls.held is not None or self.output is not _WRITING:
                writer.outbound.flush()
                writer.has_progressed = True
        if not tls.is_established and self.input is not _READING:
            self.abort(reader.error or truncation_error())
        elif tls.on_ready is not None and tls.is_established:
            writer.pump()
            writer.has_progressed = True
            tls.report_ready(None, is_closed=False)

    def wanted_interest(self) -> int:
        """What the selector should watch for. It follows from the states and the demand alone."""
        if self.output is _BROKEN:
            return 0
        interest = WRITE if self.writer.is_stalled else 0
        if self.input is not _READING:
            reads = self.input is _DISCARDING and self.may_drain()
        elif self.ownership is None or self.reader.is_wanted() or self.writer.tls is not None:
            reads = self.reader.has_room(self.interest & READ != 0, self.writer.tls)
        else:
            # Whoever takes over a paused transport's socket must find its input there. It stays
            # registered until some comes, so that a brief pause costs no system call.
            return interest if self.reader.is_readable else interest | self.interest & READ
        return interest | _BYTES_AND_EOF if reads else interest

    def may_drain(self) -> bool:
        """Whether a close that has to wait may drop input. asyncio's TLS does that too."""
        if self.ownership is None or self.writer.tls is not None:
            return True
        return self.ownership.seems_sole(self.sock)

    def _follow_demand(self) -> None:
        if (self.has_input() or self.output is _BROKEN) and self.reader.is_wanted():
            self.run_soon()
        interest = self.wanted_interest()
        if interest != self.interest and not self.closed:
            try:
                self.turn.poller.set_interest(self, interest)
            except OSError as error:
                self.abort(error)

    def lose(self, error: OSError) -> None:
        self.abort(error)

    # ---- Reading ----

    def set_paused(self, reason: int, is_paused: bool) -> None:
        was_wanted = self.reader.is_wanted()
        self.reader.set_paused(reason, is_paused)
        if not was_wanted:
            self._note_demand()
        elif is_paused and self.ownership is not None:
            self.reader.is_readable = False
            self._follow_demand()

    def request_read(self) -> None:
        """Deliver once even though the user has paused."""
        if not self.reader.is_wanted():
            self.reader.ask()
            self._note_demand()

    def _note_demand(self) -> None:
        if self.reader.is_wanted():
            if self.progress is not None:
                self.last_read = self.turn.now()  # The pause was not the peer's silence.
            self._follow_demand()

    def takes_input(self) -> bool:
        """False once input is being dropped."""
        state = self.input
        return state is _READING or not (state is _DISCARDING or state is Input.CLOSED)

    def has_input(self) -> bool:
        """Whether there is something for the receiver, be it only an ending."""
        if self.input is _READING or self.input is Input.ENDED:
            return self.reader.unread is not None or self.reader.is_held_above
        return self.takes_input()

    def deliver(self) -> None:
        reader = self.reader
        if not self.takes_input():
            reader.has_unused |= reader.unread is not None
            reader.unread = None
        elif self.has_input() and reader.claim():
            if reader.is_held_above:
                self.receiver.on_demand()
            elif reader.unread is not None:
                if self.progress is not None:
                    self.last_read = self.turn.now()
                self.receiver.on_data(reader.take())
            elif self.output is not _BROKEN:
                self._deliver_end()
            reader.settle()

    def _deliver_end(self) -> None:
        tls = self.writer.tls
        if self.input is Input.ERROR_HELD:
            self.abort(self.reader.error)
        elif tls is None or tls.has_eof or self.allows_truncation or tls.allows_truncation():
            if tls is not None and not tls.has_eof:
                # A peer that still has records to read needs to see where they end.
                tls.is_truncated = not self.writer.has_unsent()
            self._move(Event.EOF_DELIVERED)
            self.receiver.on_eof()
        else:
            self.abort(truncation_error())

    def _fail_input(self, error: BaseException) -> None:
        self.reader.error = self.reader.error or error
        if not self.takes_input():  # Nobody would ever be told.
            self._fail_output(error)
        self._move(Event.READ_FAILED)

    def _salvage_input(self) -> None:
        """A send has failed, but what the peer said before it left may be a whole reply."""
        reader = self.reader
        reader.set_paused(BY_BACKLOG, False)
        for _ in range(SPIN_LIMIT):
            if self.takes_input() and reader.fetch(self.sock, self.writer.tls):
                self.deliver()
        is_unread = reader.unread is not None or reader.is_held_above or sockets.peek(self.sock)
        if self.takes_input() and is_unread and self.receiver.on_broken():
            self._follow_demand()
        else:
            self.abort()

    def check_backlog(self) -> None:
        if limit := self.backlog_limit:
            if self.reader.pauses & BY_BACKLOG:
                limit = min(self.low_water, limit // 2)
            waiting = self.receiver.waiting_bytes()
            is_over = self.writer.buffered() + waiting > limit
            if is_over or self.reader.pauses & BY_BACKLOG:
                self.set_paused(BY_BACKLOG, is_over and (waiting > 0 or self.writer.has_unsent()))

    # ---- Writing ----

    def write(self, data: Any) -> None:
        if type(data) is not bytes:
            data = self.coerce(data)
        if self.output is not _WRITING:
            self.dropped_write |= bool(data)
            return
        self.writer.write(data)
        if self.writable and self.writer.buffered() > self.high_water:
            self._cross_high_water()

    def coerce(self, message: Any) -> Any:
        return as_bytes(message)

    def _cross_high_water(self) -> None:
        if self.sends_when_full:
            self.writer.outbound.flush()
            self.send_now()
        if self.writer.buffered() > self.high_water:
            self.writable = False
            self.receiver.on_writability()

    def flush(self) -> None:
        writer = self.writer
        writer.outbound.flush()
        if self.turn.poller.note_flush(self) and writer.outbound.size <= _SMALL:
            self.send_now()
        self._send_soon()
        if writer.tls is not None and (writer.tls.held is not None or writer.tls.failure):
            self.follow_up_soon()
        self.check_backlog()

    def _send_soon(self) -> None:
        if not self._is_send_queued and self.writer.can_send():
            self._is_send_queued = True
            self.turn.poller.send_soon(self)

    def next_payload(self) -> Any:
        self._is_send_queued = False
        sent = self.writer.sent
        payload = self.writer.next_payload()
        if self.writer.has_progressed:  # By sending from a file.
            self._note_progress(sent)
        return payload

    def awaits_send(self) -> bool:
        outbound = self.writer.outbound
        return self._is_queued or outbound.offered < outbound.flushed_size or self._is_watched()

    def _is_watched(self) -> bool:
        """Whether something hangs on the next send, even if that is complete."""
        if not self.writable or self.output is not _WRITING or self._reports_drain:
            return True
        return self.reader.pauses & BY_BACKLOG != 0 or self.writer.has_more_to_make()

    def note_sent(self, count: int) -> None:
        sent = self.writer.sent
        self.writer.note_sent(count)
        self._note_progress(sent)

    def send_now(self) -> None:
        """Send without waiting for the turn's batch. The receiver hears of it later."""
        if self.writer.can_send():
            sent = self.writer.sent
            self.writer.send_now(self.turn.poller.selector)
            self._note_progress(sent)

    def _note_progress(self, sent_before: int) -> None:
        writer = self.writer
        if writer.sent != sent_before:
            writer.sent_at = inf if self.closing else monotonic()  # noqa: F821
            if self.progress is not None:
                # What the kernel passes on at once must not count again at the next look.
                self.progress.count = writer.delivered() if writer.is_stalled else writer.sent
                self.progress.made_at = self.turn.now()
        if writer.error is not None:
            self._fail_output(writer.error)
        elif writer.needs_follow_up() or self.interest & WRITE or self._is_watched():
            self.follow_up_soon()

    def follow_up_soon(self) -> None:
        self.writer.has_progressed = True
        self.run_soon()

    def _follow_up_send(self) -> None:
        writer = self.writer
        writer.has_progressed = False
        writer.pump()
        failure = None if writer.tls is None or writer.tls.has_ended() else writer.tls.failure
        if failure is not None and failure is not self.reader.error:  # That waits behind its input.
            self._fail_output(failure)
        if self.output is _BROKEN:
            return
        self._send_soon()
        if not writer.has_unsent():
            self._finish_output()
        if not self.writable and writer.buffered() <= self.low_water and not self.closed:
            self.writable = True
            self.receiver.on_writability()

    def _finish_output(self) -> None:
        if self._reports_drain:
            self._reports_drain = False
            self.receiver.on_drained()
        if self.output is Output.FINISHING and not self.writer.has_unsent():
            self._move(Event.EMPTIED)
            self.writer.send_eof()
        elif self.output is Output.CLOSING and not self.writer.has_unsent():
            must_wait = self.input is _DISCARDING and self.writer.awaits_acceptance()
            if not must_wait:
                self.finish(Event.EMPTIED)

    def _fail_output(self, error: BaseException) -> None:
        if not self.closed:
            self.error = self.error or error
            self._move(Event.SEND_FAILED)
            self._discard_output()
            self.run_soon()

    def _discard_output(self) -> None:
        may_reset = self.writer.has_unsent() and self.may_drain()
        self.lost_output |= self.writer.discard(self.error, may_reset)

    def withdraw(self, region: FileRegion) -> None:
        """Send no more of it, and keep nothing of it."""
        region.end(None)
        if not self.closed:
            self.writer.remove_region(region)
            self.follow_up_soon()

    def set_water_marks(self, low: int, high: int) -> None:
        self.low_water, self.high_water = low, high
        if self.writable and self.writer.buffered() > high:
            self._cross_high_water()
        elif not self.writable:
            self.follow_up_soon()

    def report_drain(self) -> None:
        """Have the receiver told, in a later callback, once what is flushed has gone."""
        self._reports_drain = True
        self.follow_up_soon()

    # ---- Ending ----

    def shutdown_output(self) -> None:
        if self.output is _WRITING:
            self.end_output(Event.SHUTDOWN)

    def end_output(self, event: Event) -> None:
        self._move(event)
        self.lost_output |= self.writer.end()
        self.send_now()
        if not self.writer.has_unsent() and self.output is not _BROKEN:
            self._finish_output()
        if not self.closed:
            self.follow_up_soon()
            if self.ownership is not None:  # Before the next select, which would read.
                self._follow_demand()

    def abort(self, error: BaseException | None = None, may_linger: bool = False) -> None:
        """Close at once, after one more try at what was flushed.

        With `may_linger`, if the kernel took it all, the peer is not reset while it may be reading.
        """
        if self.closed:
            return
        self.error = self.error or error
        if may_linger:
            self._move(Event.CLOSE)
        self.writer.is_stalled = False
        self.send_now()
        is_sent = may_linger and self.output is Output.CLOSING and not self.writer.has_unsent()
        lingers = is_sent and linger.is_in_flight(self.sock, self.writer.sent_at)
        self.finish(Event.EMPTIED if lingers else Event.ABORT)

    def finish(self, event: Event) -> None:
        self._move(event)
        self.reader.has_unused |= bool(self.reader.take())
        self._discard_output()
        self.turn.poller.set_interest(self, 0)
        if self.ending_timer is not None:
            self.ending_timer.cancel()
            self.ending_timer = None
        self.turn.callbacks.ready.append(new_handle(self._report_closed, (), new_context()))  # noqa: F821

    def _report_closed(self) -> None:
        receiver, self.receiver = self.receiver, _NOBODY
        self.turn.connections.discard(self)
        try:
            receiver.on_closed(self.error)
        finally:
            self.release_socket()
            if self.writer.tls is not None:
                self.writer.tls.report_ready(self.error, is_closed=True)
            if self.error is not None and isinstance(self.error, PeerError):
                drop_tracebacks(self.error)  # Their frames lead back here.
            if self.turn.on_connection_gone is not None:
                self.turn.on_connection_gone()

    def release_socket(self) -> None:
        """Once closed. A receiver may call it, to have the socket gone before it spreads that."""
        if self.fd < 0:
            return
        sock, ownership, is_lingering = self.sock, self.ownership, self.input is _DISCARDING
        sockets.release(self.fd, sock)
        self.fd = -1
        has_finished = self.output is _CLOSED and not is_lingering
        if ownership is not None and not ownership.is_sole():
            if is_lingering:
                return linger.close_shared(self.turn, sock, ownership)
        elif is_lingering and self.writer.sent:
            sent_at, is_heard = self.writer.sent_at, self.reader.has_unused
            return linger.close_gracefully(self.turn, sock, sent_at, is_heard)
        elif not has_finished and not isinstance(self.reader.error, ConnectionResetError):
            sockets.drain(sock)
        sock.close()

    def detach(self) -> None:
        """Close, without closing the socket."""
        self.finish(Event.ABORT)
        sockets.release(self.fd, self.sock)
        self.fd = -1

    # ---- Changing loops ----

    def leave_loop(self) -> None:
        """Call it from a job: during a batch of callbacks, this may still be in the batch."""
        turn = self.turn
        turn.poller.set_interest(self, 0)
        turn.connections.discard(self)
        if self._is_queued:
            turn.callbacks.ready.remove(self)
        if self._is_send_queued:
            turn.poller.flushed.remove(self)
        self._is_queued = self._is_send_queued = False

    def join_loop(self, turn: Turn) -> None:
        if self.progress is not None:
            shift = turn.now() - self.turn.now()  # It may have another clock.
            self.last_read += shift
            self.progress.made_at += shift
        self.turn = turn
        turn.connections.add(self)
        self.follow_up_soon()

    # The names by which the tests of release 0.1, which must still pass, see the input.
    _unread = property(lambda self: self.reader.unread or sockets.peek(self.sock))
    _input_end = property(lambda self: self.input is not _READING or sockets.has_eof(self.sock))
