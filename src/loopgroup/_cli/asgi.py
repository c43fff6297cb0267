"""`loopgroup asgi`: a process that serves one app until it is signalled."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import ssl
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from typing import Any

import anyio
from anyio.abc import TaskGroup

from .._errors import logger
from .._group.group import EventLoopGroup
from .._group.sizing import gil_is_on
from .._services.server import Server
from ..asgi import _service, _uvicorn
from ..asgi._lifespan import LifespanError
from .asgi_flags import uvicorn_options

_LAST_CHANCE = 1.0  # Seconds that clean-up gets after a second signal.


def run(arguments: argparse.Namespace) -> int:
    try:
        # First, or a file that the app opens could take a descriptor that was not inherited.
        sock = None if arguments.fd is None else _inherit(arguments.fd)
        config = _load(arguments)
        port = arguments.port
        if port is None:
            port = 8000 if sock is None and arguments.uds is None else 0
        endpoint = _service.Endpoint(
            arguments.host,
            port,
            arguments.uds,
            sock,
            None,
            arguments.backlog,
            arguments.max_connections,
        )
        group = EventLoopGroup(arguments.loops, blocked_after=arguments.blocked_after)
        return anyio.run(_Process(config, group, endpoint).serve)
    except KeyboardInterrupt:  # During the import, before signals are ours.
        return 128 + signal.SIGINT
    except (ImportError, LifespanError, OSError, TypeError, ValueError) as error:
        if _is_from_apps_module(error):
            raise
        logger.debug("the failure in full:", exc_info=error)
        print(f"loopgroup: {_describe(error, arguments)}", file=sys.stderr)
        return 1


def _inherit(fd: int) -> socket.socket:
    try:
        sock = socket.socket(fileno=fd)
    except OSError as error:
        raise ValueError(
            f"--fd {fd} is not an inherited socket ({error.strerror}): systemd's first is 3"
        ) from None
    sock.set_inheritable(False)  # The app's children must not keep the port open.
    return sock


def _load(arguments: argparse.Namespace) -> _uvicorn.Config:
    options = uvicorn_options(arguments)
    for name in ("log_config", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        if name in options and not os.access(options[name], os.R_OK):
            flag = name.replace("_", "-")
            raise ValueError(f"cannot read --{flag} {options[name]}: check the path and its mode")
    options.setdefault("log_config", _uvicorn.console_logging(options.get("log_level", "info")))
    sys.path.insert(0, os.path.abspath(arguments.app_dir))
    return _uvicorn.load(arguments.app, options)


def _is_from_apps_module(error: BaseException) -> bool:
    """Whether importing the app's own code raised it. Such a bug needs its traceback."""
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code.co_name == "<module>" for frame, _ in frames)


def _describe(error: Exception, arguments: argparse.Namespace) -> str:
    if isinstance(error, LifespanError) and error.__cause__ is not None:
        return f"{error} (--log-level debug shows the traceback)"
    if isinstance(error, socket.gaierror):
        return f"cannot resolve --host {arguments.host!r}: {error.strerror}; give an address"
    if isinstance(error, ssl.SSLError):
        return f"cannot set up TLS: {error}; give a PEM certificate and the key that matches it"
    return getattr(error, "strerror", None) or str(error)


class _Process:
    """The main thread only."""

    def __init__(
        self, config: _uvicorn.Config, group: EventLoopGroup, endpoint: _service.Endpoint
    ) -> None:
        self._config = config
        self._group = group
        self._endpoint = endpoint
        self._server: Server | None = None
        self._status = 0

    async def serve(self) -> int:
        failure = None
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with anyio.create_task_group() as tasks:
                serving = anyio.CancelScope()
                tasks.start_soon(self._obey, signals, serving, tasks)
                try:
                    async with self._group:
                        with serving:
                            await _service.serve(self._config, self._group, self._endpoint, self)
                except Exception as error:
                    failure = error  # Kept from the task group, which would wrap it.
                tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure
        logger.info("stopped")
        return self._status

    def started(self, value: Any = None) -> None:
        """This object is the service's `task_status`."""
        self._server = value
        if value.port is None:
            where = f"unix socket {value.address!r}"
        else:
            host = f"[{value.address[0]}]" if ":" in value.address[0] else value.address[0]
            where = f"{'https' if self._config.ssl else 'http'}://{host}:{value.port}"
        logger.info(
            "serving on %s with %d loop(s), GIL %s, process %d",
            where,
            len(self._group.loops),
            "on" if gil_is_on() else "off",
            os.getpid(),
        )

    async def _obey(
        self, signals: AsyncIterator[signal.Signals], serving: anyio.CancelScope, tasks: TaskGroup
    ) -> None:
        number = await anext(signals)
        logger.info("%s: draining; a second signal stops at once", number.name)
        if self._server is None:
            serving.cancel()
        else:
            tasks.start_soon(self._server.drain)
        number = await anext(signals)
        logger.warning("%s: stopping at once", number.name)
        self._status = 128 + number
        serving.cancel()
        # Cancellation does not reach code that blocks a loop or a worker thread.
        last_resort = threading.Timer(_LAST_CHANCE, os._exit, [self._status])
        last_resort.daemon = True
        last_resort.start()
