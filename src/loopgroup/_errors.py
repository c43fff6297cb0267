"""The exceptions that loopgroup raises, and the logger for those nobody catches."""

import logging
from collections.abc import Callable
from typing import TypeVar

E = TypeVar("E", bound=BaseException)

logger = logging.getLogger("loopgroup")


class LoopClosedError(RuntimeError):
    """The loop takes no more work: it has stopped or crashed, or this is a forked child."""


class QueueFullError(RuntimeError):
    """The loop already holds `max_pending` unstarted jobs."""


class DeadlockError(RuntimeError):
    """A blocking call was made on a loop that it would have to wait for."""


class WrongThreadError(RuntimeError):
    """Something that belongs to one loop's thread was used from another thread."""


class PeerError(Exception):
    """The other end of a connection misbehaved.

    It ends that connection, and never the service. Raise it, or a subclass, from your
    own handlers and decoders for input that breaks your protocol.
    """


class SlowSubscriberError(PeerError):
    """A subscriber fell `max_buffer_size` items behind its `Broadcast`, and was cut off.

    It is a `PeerError`, so that one slow client costs a service only that connection.
    """


class FrameTooLongError(PeerError):
    """The peer sent, or announced, a frame past the decoder's limit."""


class CorruptFrameError(PeerError):
    """The peer sent bytes that cannot be a frame."""


def duplicate(error: E) -> E:
    """To raise in place of an error that is kept, whose traceback would lead back to its keeper."""
    copy = type(error).__new__(type(error), *error.args)  # Its __init__ may take other arguments.
    copy.args, copy.__cause__ = error.args, error.__cause__
    vars(copy).update(vars(error))
    if hasattr(error, "__notes__"):
        copy.__notes__ = list(error.__notes__)
    return copy


def drop_tracebacks(error: BaseException | None) -> None:
    """Of it, and of what caused it."""
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        drop_tracebacks(error.__cause__)
        error = error.__context__


def split_group(
    group: BaseExceptionGroup[BaseException], matches: Callable[[BaseException], bool]
) -> tuple[BaseException | None, BaseException | None]:
    """For compiled modules. Before Python 3.13, split() takes only a function of Python's own."""
    return group.split(lambda error: matches(error))
