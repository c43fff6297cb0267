"""TLS between a connection and its face. `ssl` does the records."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextvars import Context
from math import inf
from typing import Any

from .._turn.callbacks import TimerHandle
from .connection import BY_SETUP, BY_USER, Connection
from .face import Face, Sink
from .outbound import as_bytes
from .sockets import close_quietly

_RECORD_SIZE = 16 * 1024
# A TLS 1.3 server sends session tickets just after the handshake. If they find the socket
# closed, the kernel resets it and drops what it has yet to send. So a client that has
# written, and heard nothing since the handshake, waits this long for them before it closes.
_TICKET_WAIT = 0.5


class TlsLayer(Face):
    """Loop thread only, except that any thread may read `is_closing`.

    It shakes hands, then pauses the connection and calls `on_ready(None)`. If that fails,
    the connection closes, and `on_ready` is given the reason.
    """

    def __init__(
        self,
        connection: Connection,
        context: ssl.SSLContext,
        server_hostname: str | None,
        *,
        server_side: bool,
        on_ready: Callable[[BaseException | None], None],
    ) -> None:
        self._connection = connection
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self.session = context.wrap_bio(
            self._incoming, self._outgoing, server_side, server_hostname
        )
        self.face = Face()
        self._on_ready: Callable[[BaseException | None], None] | None = on_ready
        self._input_closed = False
        self._timer: TimerHandle | None = None  # For the handshake, and later for the tickets.
        self._expects_tickets = False
        self._has_written = False
        self.is_closing = False
        self._close_by = inf

    def shake_hands(self, timeout: float) -> None:
        connection = self._connection
        late = TimeoutError(f"the TLS handshake took more than {timeout:g} s")
        self._timer = connection.turn.callbacks.call_later(
            timeout, connection.fail, late, context=Context()
        )
        connection.face = self
        connection.resume(BY_SETUP)
        self._continue_handshake()

    def _continue_handshake(self) -> None:
        try:
            self.session.do_handshake()
        except ssl.SSLWantReadError:
            self._send_records()
        except ssl.SSLError as error:
            self._fail(error)
        else:
            self._send_records()
            # What followed the handshake waits, under the connection's flow control, for
            # the face that is about to be attached.
            self._connection.pause(BY_SETUP)
            session = self.session
            self._expects_tickets = not session.server_side and session.version() == "TLSv1.3"
            self._connection.unread(self._incoming.read())
            self._report_ready(None)

    def _report_ready(self, error: BaseException | None) -> None:
        on_ready, self._on_ready = self._on_ready, None
        assert on_ready is not None
        self._cancel_timer()
        on_ready(error)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _send_records(self) -> None:
        if self._outgoing.pending and not self._connection.output_closed:
            self._connection.write(self._outgoing.read())
            self._connection.flush()

    def _fail(self, error: ssl.SSLError) -> None:
        self._send_records()  # The alert that tells the peer why.
        self._connection.fail(error)

    # ---- From the connection ----

    def on_data(self, data: Any) -> None:
        self._expects_tickets = False
        if self.is_closing:
            return self._close_now()
        if self._input_closed:
            return
        self._incoming.write(data)
        if self._on_ready is not None:
            self._continue_handshake()
            return
        # Decrypt all of it before any is delivered: the face may answer with
        # close_notify, and OpenSSL then rejects records that are still waiting.
        plaintext = []
        failure = None
        try:
            while chunk := self.session.read(_RECORD_SIZE):
                plaintext.append(chunk)
                if not self._incoming.pending:
                    break
            else:
                self._input_closed = True
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLZeroReturnError:
            self._input_closed = True
        except ssl.SSLError as error:
            failure = error
        self._send_records()
        if plaintext:
            self.face.on_data(b"".join(plaintext))
        elif self._connection.pauses:
            self._connection.request_read()  # The read that was asked for gave nothing.
        if failure is not None:
            self._fail(failure)
        elif self._input_closed:
            self._connection.end_input()

    def on_eof(self) -> None:
        if self.is_closing:
            self._close_now()
        elif self._input_closed:
            self.face.on_eof()
        else:
            self._connection.fail(
                ssl.SSLEOFError(
                    ssl.SSL_ERROR_EOF, "the stream was cut short: it ended without close_notify"
                )
            )

    def on_writability(self) -> None:
        self.face.on_writability()

    def on_loop_closing(self, sink: Sink) -> None:
        self.face.on_loop_closing(self)

    def on_closed(self, error: BaseException | None) -> None:
        face, self.face = self.face, Face()
        self._cancel_timer()
        if self._on_ready is None:
            face.on_closed(error)
        else:
            close_quietly(self._connection.sock)
            self._report_ready(error or ConnectionAbortedError("closed during the TLS handshake"))

    # ---- From the face ----

    def write(self, data: Any) -> None:
        if type(data) is not bytes:
            data = as_bytes(data)
        if data and not self._connection.output_closed:
            self._has_written = True
            try:
                self.session.write(data)
                data = self._outgoing.read()
            except ssl.SSLError as error:  # The peer's doing, such as a renegotiation.
                self._fail(error)
        self._connection.write(data)  # Which, once closed, only notes the loss.

    def flush(self) -> None:
        self._connection.flush()

    def shutdown_output(self) -> None:
        self._say_goodbye()
        self._connection.output_closed = True

    def close(self, timeout: float) -> None:
        connection = self._connection
        self.shutdown_output()
        self.is_closing = True
        now = connection.turn.now()
        self._close_by = min(self._close_by, now + timeout)
        waits = self._expects_tickets and self._has_written and timeout > _TICKET_WAIT
        if not waits or connection.closing:
            self._close_now()
        elif self._timer is None:
            connection.resume(BY_USER)
            self._timer = connection.turn.callbacks.call_at(
                now + _TICKET_WAIT, self._close_now, context=Context()
            )

    def _close_now(self) -> None:
        self._connection.close(max(self._close_by - self._connection.turn.now(), 0))

    def _say_goodbye(self) -> None:
        """Send close_notify, without waiting for the peer's. Earlier records go first."""
        if not self._connection.output_closed:
            try:
                self.session.unwrap()
            except ssl.SSLError:
                pass  # It wants to read the answer.
            self._send_records()
