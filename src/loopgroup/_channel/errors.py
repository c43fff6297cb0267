"""The errors that channels and streams raise, and which connection each is about.

A service ends one connection for what its own peer caused, and ends altogether for
anything else, including the same error from some other connection. So errors are marked.
"""

from __future__ import annotations

from typing import Protocol, TypeVar

import anyio

from .._errors import PeerError, duplicate
from .._socket.connection import Connection
from .._trio import exception_types

E = TypeVar("E", bound=BaseException)

_MARK = "_loopgroup_channel"
# What stream wrappers raise while they handle an error from the stream below.
_RELAYED = (anyio.IncompleteRead, anyio.EndOfStream, anyio.BrokenResourceError)
_RELAYED_BY_TRIO = ("BrokenResourceError", "ClosedResourceError")


class Subject(Protocol):
    """The channel."""

    serial: int
    connection: Connection
    saw_eof: bool


def about(channel: Subject, error: E) -> E:
    setattr(error, _MARK, channel.serial)
    return error


def is_peers_doing(serial: int | None, error: BaseException | None) -> bool:
    while error is not None:
        if hasattr(error, _MARK):
            return bool(getattr(error, _MARK) == serial)
        if isinstance(error, PeerError | anyio.DelimiterNotFound):
            return True
        if not isinstance(error, _RELAYED + exception_types(*_RELAYED_BY_TRIO)):
            return False
        error = error.__cause__ or error.__context__
    return False


def broken_error(channel: Subject, cause: BaseException | None, text: str = "") -> Exception:
    error = anyio.BrokenResourceError(text or f"the connection failed: {cause!r}")
    error.__cause__ = cause
    return about(channel, error)


def closed_error(channel: Subject) -> Exception:
    error = anyio.ClosedResourceError("the channel is closed")
    error.__cause__ = channel.connection.error
    return about(channel, error)


def input_error(channel: Subject) -> Exception:
    """Why there is nothing more to receive."""
    cause = channel.connection.error
    if isinstance(cause, PeerError):
        return about(channel, duplicate(cause))
    if channel.saw_eof:
        return about(channel, anyio.EndOfStream())
    return closed_error(channel) if cause is None else broken_error(channel, cause)


def output_error(channel: Subject) -> Exception:
    """Why nothing more can be sent."""
    if channel.connection.error is not None:
        return broken_error(channel, channel.connection.error)
    return about(channel, anyio.ClosedResourceError("the channel's output was closed"))
