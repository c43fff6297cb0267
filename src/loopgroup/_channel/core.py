"""A channel's life on its loop: what lies between its connection and its handlers."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any, Protocol

from .._errors import PeerError, logger
from .._socket import closing, sockets
from .._socket.connection import Connection
from .._socket.file_region import FileRegion
from .._socket.reader import BY_SETUP
from .._socket.states import Input, Output
from . import claims
from .calls import Call
from .chain import Chain, Ends
from .events import ServerDraining
from .file_writer import FileWriter
from .inbox import Decoded
from .mailbox import Mailbox
from .refusals import Refusals, current_sender
from .weights import size_of

_NOTE = "loopgroup: while serving"
_WRITING = Output.OPEN


class Service(Protocol):
    """Whoever accepted a channel, and answers for its errors."""

    def blame(self, error: BaseException) -> None: ...

    def connection_ended(self) -> None: ...


class Core(Ends):
    """The channel's loop only. Other threads come through `mailbox`, or read `close_timeout`."""

    __slots__ = (
        *("_close_within", "_drain", "_fd", "_has_failed", "_hold_timer", "_unkept"),
        *("chain", "channel", "close_timeout", "connection", "half_closure", "mailbox"),
        *("_was_writable", "refusals", "service"),
    )

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.mailbox = Mailbox(connection, self)
        self.chain = Chain(self.mailbox, self)
        self.channel: Any = None
        self.service: Service | None = None
        self.close_timeout = closing.CLOSE_TIMEOUT
        self.half_closure: bool | None = None  # None leaves it to whether there is a stream.
        self.refusals: Refusals | None = None  # Set once, before the mailbox counts one.
        self._fd = connection.fd
        self._close_within = inf
        self._hold_timer: Any = None
        self._has_failed = False  # An exception has passed every handler.
        self._unkept = 0  # Bytes read since a message last passed every handler.
        self._drain = 0  # The latest that has reached the loop.
        self._was_writable = True  # As the handlers last heard.

    def start(self, initializer: Callable[[Any], object] | None) -> None:
        self.connection.receiver = self
        if initializer is not None:
            initializer(self.channel)
        if not self.chain.is_empty():
            self.chain.head.fire("channel_registered")
            self.chain.head.fire("channel_active")
        self.connection.set_paused(BY_SETUP, False)

    # ---- Input ----

    def on_data(self, data: Any) -> None:
        chain = self.chain
        if type(data) is bytes:
            self._unkept += len(data)
        chain.raw = data
        chain.head.pass_read(data)
        chain.raw = None
        chain.head.pass_read_complete()

    def on_demand(self) -> None:
        self.chain.resume_deferred()
        self.chain.raw = None

    def keep(self, message: Any) -> None:
        raw, unkept, self._unkept = self.chain.raw, self._unkept, 0
        if type(message) is bytes and (
            message is raw or self.chain.is_finished or (type(raw) is bytes and message == raw)
        ):
            self.mailbox.put(message)
        else:
            self.mailbox.put(Decoded(message, size_of(message, unkept)))

    def allows_half_closure(self) -> bool:
        return self.mailbox.has_stream if self.half_closure is None else self.half_closure

    def on_eof(self) -> None:
        self.mailbox.saw_eof = True
        if self.allows_half_closure():
            self.chain.head.fire("channel_input_shutdown")
        self.close_if_input_ended()
        self.mailbox.end_input()

    def close_if_input_ended(self) -> None:
        # With no handler and no service, the channel can only be meant for a stream that its
        # owner has yet to ask for. The EOF is kept for that.
        is_bare = self.half_closure is None and self.service is None and self.chain.is_empty()
        if self.connection.input is Input.ENDED and not (is_bare or self.allows_half_closure()):
            self.close(None)

    # ---- Output ----

    def write(self, message: Any) -> None:
        if self.chain.file_writer is None:
            self.chain.tail.pass_write(message)
        else:
            self.chain.file_writer.hold_write(self.write, message)

    def flush(self) -> None:
        if self.chain.file_writer is None:
            self.chain.tail.pass_flush()
        else:
            self.chain.file_writer.hold(self.flush)

    def write_and_flush(self, message: Any) -> None:
        self.write(message)
        self.flush()

    def write_broadcasts(self, calls: list[Call]) -> None:
        for call in calls:
            self.write_and_flush(call[1])

    def send(self, message: Any) -> None:
        """Write and flush, for a task that gets any error in place of the handlers."""
        if self.chain.file_writer is None:
            self._send_now(message)
        else:
            self.send_for(message, current_sender())

    def _send_now(self, message: Any) -> None:
        chain = self.chain
        if self.connection.output is not _WRITING:  # It ended while this was on its way.
            self.connection.lost_output |= type(message) is not bytes or len(message) > 0
        had_sender, chain.has_sender = chain.has_sender, True
        try:
            chain.tail.pass_write(message)
        finally:
            chain.has_sender = had_sender
        chain.tail.pass_flush()

    def send_for(self, message: Any, sender: Any) -> None:
        """The same for a task that has not waited: it is on another thread, or behind a file."""
        if self.chain.file_writer is not None:
            return self.chain.file_writer.hold_write(self.send_for, message, sender)
        try:
            self._send_now(message)
        except Exception as error:
            self.refusals = self.refusals or Refusals()
            if self.refusals.add(sender, error):
                self.mailbox.note_refusal()
            else:
                self.chain.head.fire("exception_caught", error)

    def send_file(self, region: FileRegion) -> None:
        connection = self.connection
        if self.chain.file_writer is not None:
            return self.chain.file_writer.hold(self.send_file, region)
        self.chain.tail.pass_flush()
        if connection.output is not Output.OPEN:
            region.end(connection.error or ConnectionAbortedError("the output was closed"))
        elif self.chain.tail.writer is self.chain.head:
            connection.writer.add_region(region)
            connection.follow_up_soon()
        else:
            self.chain.file_writer = FileWriter(self.mailbox, region, self._send_now)
            connection.report_drain()

    def withdraw_file(self, region: FileRegion) -> None:
        region.end(None)
        if region.sent:
            self.abort(True)
        elif self.chain.file_writer is not None and self.chain.file_writer.region is region:
            self._release_file_writer()

    def _release_file_writer(self) -> None:
        writer, self.chain.file_writer = self.chain.file_writer, None
        if writer is not None:
            writer.release()

    def on_writability(self) -> None:
        is_writable = self.connection.writable and not self.mailbox.is_congested
        was_writable, self._was_writable = self._was_writable, is_writable
        if is_writable:
            self.mailbox.wake_senders()
        if is_writable != was_writable and self.connection.output is _WRITING:
            # What a handler writes in answer is its own affair, not a waiting sender's.
            had_sender, self.chain.has_sender = self.chain.has_sender, False
            try:
                self.chain.head.fire("channel_writability_changed")
            finally:
                self.chain.has_sender = had_sender

    def drain(self, number: int) -> None:
        self._drain = max(self._drain, number)
        self.flush()
        if self.mailbox.is_closed:
            self.on_drained()
        else:
            self.connection.report_drain()

    def on_drained(self) -> None:
        writer = self.chain.file_writer
        if writer is None:
            self.mailbox.drained = self._drain
            return self.mailbox.wake_watchers()
        if self.connection.output is Output.OPEN:
            writer.write_chunk()
        else:
            self._cut_file_short(writer)
        if writer.region.is_done:
            self._release_file_writer()
        self.connection.report_drain()

    def _cut_file_short(self, writer: FileWriter) -> None:
        connection = self.connection
        if not writer.region.is_done:
            connection.lost_output = True
            sockets.reset_on_close(connection.sock)
            writer.region.end(connection.error or ConnectionAbortedError("the channel was closed"))
            connection.abort()

    # ---- Ending ----

    def shutdown_output(self) -> None:
        self.mailbox.run_posted()
        if self.chain.file_writer is None:
            self.connection.shutdown_output()
        else:
            self.chain.file_writer.hold(self.shutdown_output)
        self.mailbox.wake_senders()

    def close(self, timeout: float | None) -> None:
        """Through the handlers. `timeout` is absolute, and the default counts from progress."""
        connection = self.connection
        self.mailbox.is_closing = True
        self.mailbox.run_posted()
        if timeout is not None:
            self._close_within = min(self._close_within, timeout)
        if self.chain.file_writer is not None:
            self.chain.file_writer.hold(self.close, timeout)
        elif not connection.closing:
            self.chain.tail.pass_close()
        if timeout is not None:
            closing.give_up_after(connection, timeout, inf)
        elif connection.closing or self.chain.file_writer is not None:
            closing.give_up_after(connection, inf, self._stall_limit())
        elif self._hold_timer is None:  # A handler is holding it back, perhaps to say goodbye.
            self._hold_timer = connection.turn.callbacks.call_later(
                self.close_timeout, self._end_hold, context=Context()
            )
        self.mailbox.wake_senders()

    def flush_and_close(self) -> None:
        self.mailbox.run_posted()
        self.flush()
        self.close(None)

    def _stall_limit(self) -> float:
        return self.close_timeout if self._close_within == inf else inf

    def _end_hold(self) -> None:
        if not self.connection.closing:
            reason = f"a handler held the close back for {self.close_timeout:g} s"
            self.connection.abort(TimeoutError(reason))

    def close_socket(self) -> None:
        self.mailbox.is_closing = True
        if self.chain.file_writer is not None:
            self.chain.file_writer.hold(self.close_socket)
            closing.give_up_after(self.connection, inf, self._stall_limit())
        else:
            closing.close(self.connection, self._stall_limit())
        self.mailbox.wake_senders()

    def is_settled(self) -> bool:
        """Whether nothing is under way that is tied to this loop."""
        tls = self.connection.writer.tls
        return tls is None or tls.on_ready is None

    def is_sending_file(self) -> bool:
        return self.chain.file_writer is not None

    def is_ending(self) -> bool:
        return self.connection.closing or self.mailbox.is_closing

    def on_loop_closing(self) -> None:
        self.close(None)
        self.close_socket()  # Even if a handler held the request back.

    def abort(self, reset: bool) -> None:
        self.mailbox.run_posted()
        if reset and not self.connection.closed:
            sockets.reset_on_close(self.connection.sock)
        self.connection.abort()

    def drop(self, error: PeerError) -> None:
        """Abort a channel that has missed a message, so that its peer sees no clean end."""
        if not self.connection.closed:
            sockets.reset_on_close(self.connection.sock)
            self.connection.lost_output = True
            self.connection.abort(error)

    def announce_draining(self) -> None:
        if not self.mailbox.is_draining:
            self.mailbox.is_draining = True
            self.mailbox.wake_watchers()
            if not self.connection.closing:
                self.chain.head.fire("user_event", ServerDraining())

    def fail(self, error: BaseException) -> None:
        """An exception has passed every handler."""
        self._has_failed = True
        self.report(error)
        self.connection.abort(error, may_linger=True)

    def report(self, error: BaseException) -> None:
        """The one way out for an error that no caller and no handler has taken."""
        if error is self.connection.error or isinstance(error, PeerError):
            logger.debug("%r ended by its peer: %r", self.channel, error)
        elif self.service is not None:
            self.service.blame(error)
        else:
            self.add_note(error)
            message = f"Exception in {self.channel!r}"
            self.connection.turn.jobs.report({"message": message, "exception": error})

    def add_note(self, error: BaseException) -> None:
        # Only the first: one instance may be raised for any number of connections.
        if not any(str(note).startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            error.add_note(f"{_NOTE} {self.channel!r}, on {self.mailbox.turn().name}")

    def on_closed(self, error: BaseException | None) -> None:
        connection, chain = self.connection, self.chain
        if self._hold_timer is not None:
            self._hold_timer.cancel()
        if self.chain.file_writer is not None:
            self._cut_file_short(self.chain.file_writer)
            self._release_file_writer()
        claims.release(self._fd, connection.sock)
        connection.reader.has_unused |= self.mailbox.has_messages()
        connection.release_socket()
        if error is not None and not self._has_failed:
            chain.head.fire("exception_caught", error)
        if not chain.is_empty():
            chain.head.fire("channel_inactive")
            chain.head.fire("channel_unregistered")
        chain.finish()
        if self.refusals is not None and not self.mailbox.is_stream_closed:
            for refusal in self.refusals.take_all():
                self.report(refusal)
        service, self.service = self.service, None
        if service is not None:
            service.connection_ended()
        self.mailbox.drained = self._drain
        self.mailbox.close(self.channel)
