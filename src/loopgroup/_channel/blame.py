"""The errors that channels and streams raise, and which connection each is about.

A service ends one connection for what its own peer caused, and ends altogether for
anything else, including the same error from some other connection. So errors are marked.
"""

from __future__ import annotations

import threading
from typing import TypeVar

import anyio

from .._errors import PeerError, WrongThreadError
from .._trio import exception_types
from .mailbox import Mailbox

E = TypeVar("E", bound=BaseException)

_MARK = "_loopgroup_channel"
# What stream wrappers raise while they handle an error from the stream below.
_RELAYED = (anyio.IncompleteRead, anyio.EndOfStream, anyio.BrokenResourceError)
_RELAYED_BY_TRIO = ("BrokenResourceError", "ClosedResourceError")


def require_loop(mailbox: Mailbox, what: str) -> None:
    if not mailbox.is_owner():
        raise WrongThreadError(
            f"{what} belongs on the channel's own loop, not on "
            f"{threading.current_thread().name}: hand it over with channel.loop.run()"
        )


def about(mailbox: Mailbox, error: E) -> E:
    setattr(error, _MARK, mailbox.serial)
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


def broken_error(mailbox: Mailbox, cause: BaseException | None, text: str = "") -> Exception:
    error = anyio.BrokenResourceError(text or f"the connection failed: {cause!r}")
    error.__cause__ = cause
    return about(mailbox, error)


def closed_error(mailbox: Mailbox) -> Exception:
    error = anyio.ClosedResourceError("the channel is closed")
    error.__cause__ = mailbox.connection.error
    return about(mailbox, error)


def input_error(mailbox: Mailbox) -> Exception:
    """Why there is nothing more to receive."""
    cause = mailbox.connection.error
    if isinstance(cause, PeerError):
        return about(mailbox, cause)
    if mailbox.saw_eof:
        return about(mailbox, anyio.EndOfStream())
    return closed_error(mailbox) if cause is None else broken_error(mailbox, cause)


def output_error(mailbox: Mailbox) -> Exception:
    """Why nothing more can be sent."""
    if mailbox.connection.error is not None:
        return broken_error(mailbox, mailbox.connection.error)
    return about(mailbox, anyio.ClosedResourceError("the channel's output was closed"))
