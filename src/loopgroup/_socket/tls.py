"""One TLS session, as a codec between plaintext and records. `ssl` does the records."""

from __future__ import annotations

import contextlib
import enum
import ssl
from collections.abc import Callable
from ssl import SSLError, SSLWantReadError, SSLZeroReturnError
from typing import Any

from .file_region import FileRegion
from .outbound import Outbound
from .sockets import interned

# A memory BIO never shrinks, so each is given little more than one record at a time.
_RECORD_SIZE = 16 * 1024
_SEALED_RECORD_SIZE = _RECORD_SIZE + 512
# A file is encrypted only this far ahead of the socket.
_FILE_AHEAD = 256 * 1024
_IGNORE_UNEXPECTED_EOF = getattr(ssl, "OP_IGNORE_UNEXPECTED_EOF", 0)  # Since OpenSSL 3.


class _Output(enum.Enum):
    OPEN = "takes plaintext"
    ENDING = "close_notify follows what is held"
    ENDED = "makes no more records"


_OPEN, _ENDING, _ENDED = _Output


class Tls:
    """Loop thread only. It knows no socket: records come as arguments, and go to `outbound`.

    It raises nothing. Its connection looks at `failure` and `has_eof` after each call.
    """

    def __init__(
        self, context: ssl.SSLContext, server_side: bool, hostname: str | None, outbound: Outbound
    ) -> None:
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._outbound = outbound
        self.session = context.wrap_bio(self._incoming, self._outgoing, server_side, hostname)
        self.below: Tls | None = None  # The session that carries this one, as to a proxy.
        self.ahead = b""  # Its first records, read before it began.
        self.on_ready: Callable[[BaseException | None], None] | None = None
        # Plaintext that waits for a handshake to finish, or behind a file.
        self.held: Outbound | None = None
        self.failure: BaseException | None = None
        self.is_established = False
        self.has_eof = False  # The peer's close_notify has come.
        self.has_written = self.has_heard = False  # Since the handshake.
        # A TLS 1.3 client's handshake ends before the server has judged it.
        self.awaits_acceptance = False
        # What was agreed, for any thread: one must not call into a session that the loop is using.
        self.details: dict[str, Any] = {}
        self._awaits_certificate = False  # A server may ask for one after the handshake.
        self._output: _Output = _OPEN
        self.is_truncated = False  # The peer left without close_notify, and would not expect ours.

    def decrypt(self, records: bytes) -> bytes:
        """All of it at once: OpenSSL rejects records that still wait when close_notify is sent."""
        if self.below is not None:
            records = self.below.decrypt(records)
        if self.ahead:
            records, self.ahead = self.ahead + records, b""
        self.awaits_acceptance, self.has_heard = False, self.is_established
        plaintext: list[bytes] = []
        try:
            if not self.has_eof and self.failure is None:
                self._read_records(records, plaintext)
        except SSLZeroReturnError:
            self.has_eof = True
        except Exception as error:  # A context's own verification may raise anything.
            self.failure = _without_frames(error)
        if self._outgoing.pending:
            self._emit()
        if self._awaits_certificate:
            self._note_details()
        if self.below is not None:
            self.failure = self.failure or self.below.failure
        return plaintext[0] if len(plaintext) == 1 else b"".join(plaintext)

    def _note_details(self) -> None:
        session = self.session
        with contextlib.suppress(ValueError):  # In the middle of a later handshake.
            certificate = session.getpeercert(True)
            if self.details and not certificate:
                return
            offered = session.shared_ciphers()
            self.details.update(
                peer_certificate=session.getpeercert(),
                peer_certificate_binary=certificate,
                alpn_protocol=interned(session.selected_alpn_protocol()),
                channel_binding_tls_unique=session.get_channel_binding(),
                cipher=interned(session.cipher()),
                shared_ciphers=offered and interned(tuple(offered)),
                tls_version=interned(session.version()),
            )
            self._awaits_certificate = not certificate and session.context.post_handshake_auth

    def allows_truncation(self) -> bool:
        """Whether the context was told to. Before Python 3.11.5, every context has that option."""
        stock = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).options
        return bool(self.session.context.options & ~stock & _IGNORE_UNEXPECTED_EOF)

    def _read_records(self, records: bytes, plaintext: list[bytes]) -> None:
        incoming = self._incoming
        fed = pending = 0
        size = len(records)
        while True:
            if fed < size and pending < _SEALED_RECORD_SIZE:
                is_small = size <= _SEALED_RECORD_SIZE
                fed += incoming.write(
                    records if is_small else memoryview(records)[fed : fed + _SEALED_RECORD_SIZE]
                )
            try:
                if not self.is_established:
                    self.session.do_handshake()
                    self.is_established = True
                    self._note_details()
                elif chunk := self.session.read(_RECORD_SIZE):
                    plaintext.append(chunk)
                else:
                    self.has_eof = True
                    return
            except SSLWantReadError:
                if fed == size:
                    return
            pending = incoming.pending
            if fed == size and not pending:
                return

    def write(self, data: bytes) -> None:
        self.has_written = True
        if self.held is None:
            taken = self._encrypt(data) if self.is_established else 0
            if taken == len(data):
                return
            data = data[taken:]
            self.held = Outbound()
        self.held.add(data)

    def add_region(self, region: FileRegion) -> None:
        if self.held is None:
            self.held = Outbound()
        self.held.add_region(region)

    def _encrypt(self, data: Any) -> int:
        """Count what was taken. The rest must be offered again, once the peer has spoken."""
        taken = 0
        size = len(data)
        try:
            while taken < size:
                is_small = size <= _RECORD_SIZE and not taken
                taken += self.session.write(
                    data if is_small else memoryview(data)[taken : taken + _RECORD_SIZE]
                )
                self._emit()
        except SSLWantReadError:
            self._emit()
        except SSLError as error:
            self.failure = self.failure or _without_frames(error)
        return taken

    def _emit(self) -> None:
        records = self._outgoing.read()
        if not records or self._output is _ENDED:
            pass
        elif self.below is None:
            self._outbound.add(records)
        else:
            self.below.write(records)

    def end(self) -> None:
        """Send close_notify after what is held, without waiting for the peer's."""
        if self._output is _OPEN:
            self._output = _ENDING
        self.pump()

    def pump(self) -> None:
        """Encrypt whatever is held and can go now."""
        if self.below is not None:
            self.below.pump()
        if not self.is_established:
            return
        while self.held is not None:
            if not self._pump_first(self.held):
                return
        if self._output is _ENDING:
            try:
                if not self.is_truncated:
                    self.session.unwrap()
            except SSLError:
                pass  # It wants to read the answer.
            self._emit()
            self._output = _ENDED
            if self.below is not None:
                self.below.end()

    def _pump_first(self, held: Outbound) -> bool:
        held.flush()
        if not held.has_flushed():
            self.held = None
            return True
        first = held.first()
        if type(first) is not FileRegion:
            size = len(first)
            taken = self._encrypt(first)
            held.consume(taken)
            return taken == size
        if self._outbound.size >= _FILE_AHEAD or (self.below and self.below.held is not None):
            return False
        data = first.read()
        taken = self._encrypt(data)
        first.advance(taken)
        if first.failure is not None and first.sent:
            self.failure = self.failure or first.failure
            return False
        if first.is_done:
            held.remove_region(first)
        return taken == len(data)

    def is_holding(self) -> bool:
        """Whether something has yet to become records, perhaps for want of the peer's."""
        if self.held is not None or not self.is_established:
            return True
        return self.below is not None and self.below.is_holding()

    def held_size(self) -> int:
        size = 0 if self.held is None else self.held.size
        return size if self.below is None else size + self.below.held_size()

    def has_ended(self) -> bool:
        return self._output is _ENDED

    def is_at_eof(self) -> bool:
        return self.has_eof or (self.below is not None and self.below.is_at_eof())

    def discard(self, error: BaseException | None) -> bool:
        """Drop what is held, and say whether there was any."""
        held, self.held = self.held, None
        if held is not None:
            held.clear(error)
        self._output = _ENDED
        return (self.below is not None and self.below.discard(error)) or held is not None

    def report_ready(self, error: BaseException | None, *, is_closed: bool) -> None:
        on_ready, self.on_ready = self.on_ready, None
        if on_ready is not None:
            if is_closed and error is None:
                error = ConnectionAbortedError("closed during the TLS handshake")
            on_ready(error)


def _without_frames(error: Exception) -> Exception:
    """They lead to the connection, which keeps the error. An SSLError's frames say nothing."""
    return error.with_traceback(None) if isinstance(error, SSLError) else error


def truncation_error() -> ssl.SSLError:
    reason = "the stream was cut short: it ended without close_notify"
    return ssl.SSLEOFError(ssl.SSL_ERROR_EOF, reason)
