"""From a failure of the server to one line, and from a bug in the app to its traceback."""

from __future__ import annotations

import logging
import signal
import socket
import ssl
import sys
from collections.abc import Callable
from types import TracebackType

from .._errors import logger
from ..asgi import _uvicorn
from ..asgi._lifespan import LifespanError
from . import logs
from .asgi_flags import Flags


def explaining(flags: Flags, serve: Callable[[], int], *, has_logging: bool = True) -> int:
    """Call `serve`, and return the exit status."""
    try:
        return serve()
    except KeyboardInterrupt:  # Before signals are ours.
        return 128 + signal.SIGINT
    except Exception as error:
        if (in_app := _part_in_app(error.__traceback__)) is not None:
            error.__traceback__ = in_app
            raise
        if not isinstance(error, ImportError | LifespanError | OSError | TypeError | ValueError):
            raise
        report(error, flags, has_logging=has_logging)
        return 1


def report(error: Exception, flags: Flags, *, has_logging: bool = True) -> None:
    line = _describe(error, flags)
    is_lifespan = isinstance(error, LifespanError)
    if has_logging:
        logs.follow_uvicorn()  # The lifespan may have configured logging again.
    is_debug = logger.isEnabledFor(logging.DEBUG)
    if has_logging and (is_debug or "log_config" in flags.uvicorn):
        logger.error("%s", line, exc_info=error if is_lifespan or is_debug else None)
    elif is_lifespan and error.__cause__ is not None:
        line += " (--log-level debug shows the traceback)"
    print(f"loopgroup: {line}", file=sys.stderr)


def _part_in_app(trace: TracebackType | None) -> TracebackType | None:
    """The frames of the app's import or of its factory."""
    while trace is not None:
        code, module = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__", "")
        if code is _uvicorn.call_factory.__code__:
            return trace
        if code.co_name == "<module>" and not module.startswith("loopgroup."):
            return trace
        trace = trace.tb_next
    return None


def _describe(error: Exception, flags: Flags) -> str:
    if isinstance(error, socket.gaierror):
        host = flags.uvicorn.get("host")
        return f"cannot resolve --host {host!r}: {error.strerror}; give an address"
    if isinstance(error, ssl.SSLError):
        return f"cannot set up TLS: {error}; give a PEM certificate and the key that matches it"
    return getattr(error, "strerror", None) or str(error)
