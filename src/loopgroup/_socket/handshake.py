"""Beginning TLS on a connection, new or in use. Loop thread only."""

from __future__ import annotations

import ssl
from collections.abc import Callable
from contextvars import Context

from .connection import Connection
from .reader import BY_HANDSHAKE
from .states import Output
from .tls import Tls


def require_context(context: ssl.SSLContext, server_side: bool, hostname: str | None) -> None:
    if not isinstance(context, ssl.SSLContext):
        raise TypeError(f"expected an ssl.SSLContext, not {type(context).__name__}")
    if context.protocol == (ssl.PROTOCOL_TLS_CLIENT if server_side else ssl.PROTOCOL_TLS_SERVER):
        raise ValueError(f"this context is the other side's, and server_side is {server_side}")
    if server_side and hostname is not None:
        raise ValueError("server_hostname is the name that a client verifies: leave it out")
    if not server_side and context.check_hostname and not hostname:
        # wrap_bio() would accept this, and then trust a certificate for any name.
        raise ValueError("TLS needs a name to verify: pass server_hostname")


def shake_hands(
    connection: Connection,
    context: ssl.SSLContext,
    on_ready: Callable[[BaseException | None], None],
    *,
    server_side: bool,
    hostname: str | None = None,
    timeout: float,
    late: BaseException | None = None,
) -> Tls:
    """What was written goes out plain, and what is unread is taken for the peer's first records.

    Nothing is delivered until `on_ready(None)`, from a later callback. After a failure, which
    `late` is if the time runs out, the connection closes and then `on_ready` gets the reason.
    """
    reader, writer = connection.reader, connection.writer
    if connection.output is not Output.OPEN:
        raise connection.error or BrokenPipeError("TLS cannot begin once the output has ended")
    if writer.tls is not None and not writer.tls.is_established:
        raise RuntimeError("a TLS handshake is already under way on this connection")
    tls = Tls(context, server_side, hostname, writer.outbound)
    late = late or TimeoutError(f"the TLS handshake took more than {timeout:g} s")
    timer = connection.turn.callbacks.call_later(timeout, connection.abort, late, context=Context())

    def finish(error: BaseException | None) -> None:
        timer.cancel()
        connection.set_paused(BY_HANDSHAKE, False)
        on_ready(error)

    connection.flush()
    connection.set_paused(BY_HANDSHAKE, True)
    tls.on_ready, tls.below, tls.ahead = finish, writer.tls, reader.take()
    writer.tls = tls
    reader.records = reader.records or b""  # A client speaks first.
    connection.run_soon()
    return tls
