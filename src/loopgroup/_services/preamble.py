"""What is read from a connection before TLS begins: a PROXY header, and the server name."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextvars import Context

from .._errors import PeerError
from .._socket.connection import Connection
from .._socket.reader import BY_SETUP
from .._socket.receiver import Receiver
from .options import ServeOptions
from .parsing import Parser
from .proxy_header import read_header
from .server_names import (
    UNRECOGNIZED_NAME_ALERT,
    Certificates,
    UnknownServerNameError,
    read_server_name,
)


class Preamble(Receiver):
    """Stands in for a new connection's receiver. Loop thread only.

    `on_done` gets the TLS context to use, and what is left of the handshake's time. After
    bad input the connection closes instead, and its own receiver hears of that.
    """

    def __init__(
        self,
        connection: Connection,
        options: ServeOptions,
        on_done: Callable[[ssl.SSLContext | None, float], None],
    ) -> None:
        self._connection = connection
        self._on_done = on_done
        self._buffer = bytearray()
        self._position = 0
        self._awaited = "PROXY header"
        self._parser = self._parse(options)
        self._needed = next(self._parser)
        timeout = options.handshake_timeout
        self._timer = connection.turn.callbacks.call_later(
            timeout, self._refuse, f"{timeout:g} s passed", context=Context()
        )
        self._successor = connection.receiver

    def start(self) -> None:
        self._connection.receiver = self
        self._connection.set_paused(BY_SETUP, False)

    def _parse(self, options: ServeOptions) -> Parser[ssl.SSLContext | None]:
        if options.proxy_protocol:
            if (addresses := (yield from read_header())) is not None:
                self._connection.remote_address, self._connection.local_address = addresses
            del self._buffer[: self._position]  # What follows is only looked at, and put back.
            self._position = 0
        if not isinstance(options.tls, Certificates):
            return options.tls
        self._awaited = "TLS ClientHello"
        return options.tls.choose((yield from read_server_name()))

    def on_data(self, data: bytes) -> None:
        self._buffer += data
        try:
            while (end := self._position + self._needed) <= len(self._buffer):
                field, self._position = bytes(self._buffer[self._position : end]), end
                self._needed = self._parser.send(field)
            return
        except StopIteration as done:
            context = done.value
        except PeerError as error:
            if isinstance(error, UnknownServerNameError):
                self._connection.write(UNRECOGNIZED_NAME_ALERT)
                self._connection.flush()
            return self._connection.abort(error)
        self._hand_over(context)

    def _hand_over(self, context: ssl.SSLContext | None) -> None:
        connection = self._connection
        time_left = max(self._timer.deadline - connection.turn.now(), 0)
        self._timer.cancel()
        connection.set_paused(BY_SETUP, True)
        connection.reader.put_back(bytes(self._buffer))
        connection.receiver = self._successor
        self._on_done(context, time_left)

    def on_eof(self) -> None:
        self._refuse("the connection ended")

    def _refuse(self, event: str) -> None:
        self._connection.abort(PeerError(f"{event} before the {self._awaited} was complete"))

    def on_closed(self, error: BaseException | None) -> None:
        self._timer.cancel()
        self._parser.close()  # It refers to this, and so would keep the buffer.
        self._successor.on_closed(error)
