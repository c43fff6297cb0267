"""The one socket state machine: reading, the outbound buffer, water marks and closing."""

from __future__ import annotations

import socket
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._selectors.contract import READ, READ_LIMIT, RECEIVE, WRITE
from .._selectors.portable import receive_once, send_once
from .._turn.callbacks import TimerHandle, new_handle
from .._turn.poller import Watch, os_error
from .._turn.turn import Turn
from .face import Face
from .outbound import Outbound, as_bytes

# Why reading is paused. Each reason is lifted on its own.
BY_USER = 1
BY_FULL_INBOX = 2
BY_BACKLOG = 4
BY_SETUP = 8

# A paused connection stays registered until it holds this much, which makes a brief pause
# free of system calls.
PAUSED_READ_AHEAD = 64 * 1024
# How many reads or writes one call makes before it lets other connections have a turn.
SPIN_LIMIT = 16

_BYTES_AND_EOF = READ | RECEIVE
_NO_FACE = Face()


class Connection(Watch):
    """Loop thread only. Other threads may read its flags and `error`, as a snapshot."""

    def __init__(self, turn: Turn, sock: socket.socket) -> None:
        Watch.__init__(self, sock.fileno(), sock)
        self.turn = turn
        self.face = _NO_FACE
        self._queued = False

        self.pauses = BY_SETUP
        self._read_requested = False
        self._unread: Any = None
        self._input_end: bool | OSError = False  # True for EOF, once the kernel has said so.
        self.input_closed = False  # The face has been told.

        self.outbound = Outbound()
        self.low_water = 32 * 1024
        self.high_water = 64 * 1024
        self.sends_when_full = False
        self.writable = True
        self.output_closed = False
        self._send_queued = False
        self._blocked = False
        self._progressed = False
        self._fin_pending = False
        self._when_drained: list[Callable[[], None]] | None = None

        self._notes_activity = False
        self.last_read = self.last_send = 0.0

        self.closing = False
        self.closed = False
        self.error: BaseException | None = None
        self._earlier_error: BaseException | None = None  # Another thread may be reading it.
        self.lost_output = False
        self._close_timer: TimerHandle | None = None
        turn.connections.add(self)

    def note_activity_from_now(self) -> None:
        """Keep `last_read` and `last_send`, at the price of a look at the clock for each."""
        if not self._notes_activity:
            self._notes_activity = True
            self.last_read = self.last_send = self.turn.now()

    # ---- Reading ----

    def pause(self, reason: int) -> None:
        self.pauses |= reason

    def resume(self, reason: int) -> None:
        self.pauses &= ~reason
        self._reconsider_input()

    def request_read(self) -> None:
        """Deliver one read even though the user has paused."""
        self._read_requested = True
        self._reconsider_input()

    def unread(self, data: bytes) -> None:
        """Put bytes back, ahead of any that have not been delivered."""
        if data:
            self._unread = data if self._unread is None else data + self._unread
            self._queue()

    def end_input(self) -> None:
        """Act as if the kernel had reported EOF."""
        self._input_end = True
        self._queue()

    def is_deaf(self) -> bool:
        """Whether input is no longer wanted. After a failed send, the last of it still is."""
        return self.closed or (self.closing and self.error is None)

    def _wants_input(self) -> bool:
        return not self.pauses or (self._read_requested and self.pauses == BY_USER)

    def _reconsider_input(self) -> None:
        if self._unread is not None or self._input_end is not False:
            self._queue()
        elif not self.interest & READ:
            self._update_interest()

    def collect(self, finding: Any) -> None:
        if type(finding) is bytes:
            if not finding:
                self._input_end = True
            elif self._unread is None:
                self._unread = finding
            else:
                self._unread += finding
        elif finding < 0:
            self._input_end = os_error(-finding)
        else:
            self._blocked = False
            self._progressed = True
        self._queue()

    def _queue(self) -> None:
        if not self._queued:
            self._queued = True
            self.turn.callbacks.ready.append(self)

    def run(self) -> None:
        self._queued = False
        if self.closed:
            return
        if self._progressed:
            self._follow_up_send()
        self._deliver()
        if self.error is not None:
            self._salvage_input()
            self.fail(self.error)
        elif self._unread is not None or self._input_end is not False or not self.interest:
            self._update_interest()

    def _deliver(self) -> None:
        if self.is_deaf():
            self._unread = None  # Keep reading, or a peer that writes first never would.
            if isinstance(self._input_end, OSError):
                self.fail(self._input_end)
        elif not self._wants_input():
            pass
        elif self._unread is not None:
            data = self._unread
            self._unread = None
            self._read_requested = False
            if self._input_end is not False:
                self._queue()
            if self._notes_activity:
                self.last_read = self.turn.now()
            self.face.on_data(data)
        elif isinstance(self._input_end, OSError):
            self.fail(self._input_end)
        elif self._input_end and not self.input_closed and self.error is None:
            self.input_closed = True
            self.face.on_eof()

    def _salvage_input(self) -> None:
        """A send has failed, but what the peer said before it left may explain why."""
        for _ in range(SPIN_LIMIT):
            if self.closed or not self._wants_input():
                return
            if self._unread is None:
                data = receive_once(self.sock, READ_LIMIT)
                if not data or isinstance(data, int):
                    return
                self._unread = data
            self._deliver()

    def _update_interest(self) -> None:
        if self.closed:
            return
        interest = WRITE if self._blocked else 0
        if self._input_end is False and (
            self._wants_input()
            or self.closing
            or (self.interest & READ and len(self._unread or b"") < PAUSED_READ_AHEAD)
        ):
            interest |= _BYTES_AND_EOF
        self._watch(interest)

    def _watch(self, interest: int) -> None:
        if interest == self.interest:
            return
        try:
            if interest and self.sock.fileno() != self.fd:
                raise OSError("the socket was closed while its channel was open")
            self.turn.poller.set_interest(self, interest)
        except OSError as error:
            self.fail(error)

    def lose(self, error: OSError) -> None:
        self.fail(error)

    # ---- Writing ----

    def write(self, data: Any) -> None:
        if type(data) is not bytes:
            data = as_bytes(data)
        if self.output_closed:
            self.lost_output |= bool(data)
        elif data:
            self.outbound.add(data)
            if self.writable and self.outbound.size > self.high_water:
                self._cross_high_water()

    def _cross_high_water(self) -> None:
        if self.sends_when_full:
            self.outbound.flush()
            self.send_now()
        if self.outbound.size > self.high_water:
            self.writable = False
            self.face.on_writability()

    def flush(self) -> None:
        self.outbound.flush()
        self._send_soon()

    def _send_soon(self) -> None:
        if self.outbound.flushed_size and not self._send_queued and not self._blocked:
            self._send_queued = True
            self.turn.poller.send_soon(self)

    def next_payload(self) -> Any:
        self._send_queued = False
        return self.outbound.front() if self.outbound.flushed_size else None

    def awaits_send(self, size: int) -> bool:
        return size < self.outbound.flushed_size or self._watches_progress()

    def is_stalled(self) -> bool:
        """Whether the kernel has refused bytes, and has not asked for more since."""
        return self._blocked

    def _watches_progress(self) -> bool:
        return not self.writable or self.output_closed or self._when_drained is not None

    def note_sent(self, count: int, size: int) -> None:
        if count < 0:
            self.error = os_error(-count)
            self.closing = True
            self._discard_output()
            self._queue()
            return
        if count:
            self.outbound.consume(count)
            if self._notes_activity:
                self.last_send = self.turn.now()
        self._blocked = count < size
        if self.outbound.flushed_size or self.interest & WRITE or self._watches_progress():
            self._progressed = True
            self._queue()

    def send_now(self) -> None:
        """Send without waiting for the turn's batch. The face hears of it later."""
        for _ in range(SPIN_LIMIT):
            if self._blocked or not self.outbound.flushed_size:
                return
            payload = self.outbound.front()
            self.note_sent(send_once(self.sock, payload), len(payload))

    def _follow_up_send(self) -> None:
        self._progressed = False
        self._send_soon()
        if self._blocked or not self.outbound.flushed_size:
            self._update_interest()
        if not self.outbound.flushed_size and self.error is None:
            self._finish_output()
        self._check_low_water()

    def _finish_output(self) -> None:
        if self._fin_pending:
            self._fin_pending = False
            try:
                self.sock.shutdown(socket.SHUT_WR)
            except OSError:
                pass  # The peer has gone, which reading will report.
        self._announce_drained()
        if self.closing:
            self._finish(None)

    def _check_low_water(self) -> None:
        if not self.writable and self.outbound.size <= self.low_water and not self.closed:
            self.writable = True
            self.face.on_writability()

    def set_water_marks(self, low: int, high: int) -> None:
        self.low_water = low
        self.high_water = high
        if self.writable and self.outbound.size > high:
            self._cross_high_water()
        elif not self.writable:
            self._progressed = True
            self._queue()

    def when_drained(self, callback: Callable[[], None]) -> None:
        """Call back once the flushed bytes have gone, or never will."""
        if not self.outbound.flushed_size:
            callback()
        elif self._when_drained is None:
            self._when_drained = [callback]
        else:
            self._when_drained.append(callback)

    def _announce_drained(self) -> None:
        callbacks, self._when_drained = self._when_drained, None
        for callback in callbacks or ():
            callback()

    def _discard_output(self) -> None:
        self.output_closed = True
        self.lost_output |= self.outbound.flushed_size > 0
        self.outbound.clear()

    # ---- Ending ----

    def shutdown_output(self) -> None:
        if not self.output_closed:
            self._fin_pending = True
            self._end_output()

    def close(self, timeout: float) -> None:
        """Close once the flushed bytes have gone, or after `timeout` without them."""
        if self.closed:
            return
        if not self.closing:
            self.closing = True
            self._end_output()
        self.give_up_after(timeout)

    def give_up_after(self, timeout: float) -> None:
        if self.closed or timeout == inf:
            return
        deadline = self.turn.now() + timeout
        if self._close_timer is not None:
            if self._close_timer.deadline <= deadline:
                return
            self._close_timer.cancel()
        self._close_timer = self.turn.callbacks.call_at(
            deadline, self._give_up, timeout, context=Context()
        )

    def _end_output(self) -> None:
        self.output_closed = True
        self.lost_output |= self.outbound.size > self.outbound.flushed_size
        self.outbound.drop_unflushed()
        self.send_now()
        if self.outbound.flushed_size:
            self._update_interest()
        elif self.error is None:
            self._finish_output()

    def _give_up(self, timeout: float) -> None:
        self.fail(TimeoutError(f"the peer did not take the last bytes within {timeout:g} s"))

    def abort(self) -> None:
        """Close at once, after one more try at what was flushed."""
        self.fail(None)

    def fail(self, error: BaseException | None) -> None:
        if not self.closed:
            self._blocked = False
            self.send_now()
            self._finish(error or self.error)

    def _finish(self, error: BaseException | None) -> None:
        if self.closed:
            return
        self.closing = self.closed = True
        self._earlier_error, self.error = self.error, error
        self._unread = None
        self._discard_output()
        self.turn.poller.set_interest(self, 0)
        if self._close_timer is not None:
            self._close_timer.cancel()
        self.turn.callbacks.ready.append(new_handle(self._report_closed, (), Context()))

    def _report_closed(self) -> None:
        face, self.face = self.face, _NO_FACE
        try:
            self._announce_drained()
            face.on_closed(self.error)
        finally:
            self.turn.connections.discard(self)
            if not self.is_detached():
                self.sock.close()
            if self.turn.on_connection_gone is not None:
                self.turn.on_connection_gone()

    def detach(self) -> Any:
        """Close without closing the socket. Return what was read and not delivered."""
        unread = self._unread
        self._finish(None)
        self.fd = -1
        return unread

    def is_detached(self) -> bool:
        return self.fd < 0

    # ---- Changing hands ----

    def step_aside(self) -> None:
        """Leave the descriptor to others, until reading resumes or there is more to send."""
        self._watch(0)

    def leave_loop(self) -> None:
        """Call it from a job: during a batch of callbacks, this may still be in the batch."""
        turn = self.turn
        turn.poller.set_interest(self, 0)
        turn.connections.discard(self)
        if self._queued:
            turn.callbacks.ready.remove(self)
        if self._send_queued:
            turn.poller.flushed.remove(self)
        self._queued = self._send_queued = False

    def join_loop(self, turn: Turn) -> None:
        if turn.now != self.turn.now:  # Another group's clock.
            shift = turn.now() - self.turn.now()
            self.last_read += shift
            self.last_send += shift
        self.turn = turn
        turn.connections.add(self)
        self._progressed = True
        self._queue()
