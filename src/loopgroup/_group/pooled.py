"""What a pool can do with a connection, whichever library made it."""

from __future__ import annotations

import inspect
import select
from typing import Any

import anyio
from anyio.abc import SocketAttribute
from anyio.streams.buffered import BufferedByteReceiveStream

from .._channel.channel import Channel, channel_under, core_of
from .._channel.operations import wait_drained
from .._compat.anyio import holds_input
from .._errors import PeerError, logger
from .._socket.attributes import HAS_UNRECEIVED

# How a dead connection shows, as opposed to a bug.
FAILURES = (
    *(OSError, EOFError, PeerError),
    *(
        anyio.BrokenResourceError,
        anyio.ClosedResourceError,
        anyio.EndOfStream,
        anyio.IncompleteRead,
    ),
)
_TIME_TO_CLOSE = 1.0  # Seconds. The task that closes may have been cancelled, and is kept waiting.


def require_closable(connection: object) -> None:
    if not hasattr(connection, "aclose") and not hasattr(connection, "close"):
        raise TypeError(
            f"connect returned {connection!r}, which the pool could never close: "
            "return a stream, or an object with aclose() or close()"
        )


async def is_spent(connection: object) -> bool:
    """Whether it has closed, or has input that its next borrower would take for a reply."""
    layer = connection
    while isinstance(layer, anyio.TypedAttributeProvider):
        if holds_input(layer) or (isinstance(layer, BufferedByteReceiveStream) and layer.buffer):
            return True
        layer = getattr(layer, "transport_stream", None) or getattr(layer, "receive_stream", None)
    if (channel := channel_under(connection)) is not None:
        if core_of(channel).is_delivering():  # Its loop is still decoding the rest of that read.
            await wait_drained(core_of(channel))
        if not channel.is_open or channel.is_input_shutdown or core_of(channel).has_unreceived():
            return True
        connection = channel  # Its loop may not yet have read what the kernel has.
    if not isinstance(connection, Channel | anyio.TypedAttributeProvider):
        return False
    if connection.extra(HAS_UNRECEIVED, None):
        return True
    if (sock := connection.extra(SocketAttribute.raw_socket, None)) is None:
        return False
    if (descriptor := sock.fileno()) < 0:
        return True
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return bool(poll.poll(0))


async def close(connection: Any) -> None:
    with anyio.move_on_after(_TIME_TO_CLOSE, shield=True):
        try:
            closing = connection.aclose() if hasattr(connection, "aclose") else connection.close()
            if inspect.isawaitable(closing):
                await closing
        except FAILURES:
            pass  # It is closed all the same, and nobody is waiting for its bytes.
        except Exception:
            logger.warning("a pool could not close %r", connection, exc_info=True)


async def discard(connection: object) -> None:
    """Close one that was interrupted, without waiting to deliver the rest of its request."""
    if (channel := channel_under(connection)) is not None:
        channel.abort()
    await close(connection)
