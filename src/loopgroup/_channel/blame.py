"""The errors that streams raise, and which connection each is about.

A service ends one connection for what its own peer caused, and ends altogether for
anything else, including the same error from some other connection. So errors are marked.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeVar

import anyio

from .._errors import PeerError

if TYPE_CHECKING:
    from .channel import Channel

E = TypeVar("E", bound=BaseException)

_MARK = "_loopgroup_channel"
# What anyio's stream wrappers raise while they handle an error from the stream below.
_RELAYED = (anyio.IncompleteRead, anyio.EndOfStream, anyio.BrokenResourceError)


class Service(Protocol):
    """Whoever accepted a channel, and answers for its errors."""

    def blame(self, error: BaseException) -> None: ...

    def connection_ended(self) -> None: ...


def about(channel: Channel, error: E) -> E:
    setattr(error, _MARK, channel._serial)
    return error


def is_peers_doing(channel: Channel, error: BaseException | None) -> bool:
    while error is not None:
        if hasattr(error, _MARK):
            return bool(getattr(error, _MARK) == channel._serial)
        if isinstance(error, PeerError | anyio.DelimiterNotFound):
            return True
        if not isinstance(error, _RELAYED):
            return False
        error = error.__cause__ or error.__context__
    return False


def _broken(channel: Channel, cause: BaseException) -> Exception:
    error = anyio.BrokenResourceError(f"the connection failed: {cause!r}")
    error.__cause__ = cause
    return about(channel, error)


def closed_error(channel: Channel) -> Exception:
    error = anyio.ClosedResourceError("the channel is closed")
    error.__cause__ = channel._connection.error
    return about(channel, error)


def input_error(channel: Channel) -> Exception:
    """Why there is nothing more to receive."""
    connection = channel._connection
    if isinstance(connection.error, PeerError):
        return about(channel, connection.error)
    if channel._saw_eof:
        return about(channel, anyio.EndOfStream())
    if connection.error is not None:
        return _broken(channel, connection.error)
    return closed_error(channel)


def output_error(channel: Channel) -> Exception:
    """Why nothing more can be sent."""
    connection = channel._connection
    if connection.error is not None:
        return _broken(channel, connection.error)
    return about(channel, anyio.ClosedResourceError("the channel's output was closed"))
