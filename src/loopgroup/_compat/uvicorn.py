"""What uvicorn does not export: its importer, its reloader, and the running of its protocols.

Nothing imports this until ASGI is used.
"""

from __future__ import annotations

import asyncio
import copy
import functools
from collections.abc import Callable
from email.utils import formatdate
from typing import Any, NoReturn

from uvicorn import Config

from . import log_missing

_NO_SERVING = "ASGI apps cannot be served"
_NO_HEADERS = "responses lack the Date and Server headers, and those of --header"
_log_once = functools.cache(functools.partial(log_missing, "uvicorn"))


def _refusal(cause: object, consequence: str) -> Callable[..., NoReturn]:
    """What stands in for a name that has gone, so that only the feature that calls it fails."""
    message = f"{consequence} with this release of uvicorn ({cause}): install an earlier one"
    _log_once(str(cause), consequence)

    def refuse(*args: object) -> NoReturn:
        raise ImportError(message)

    return refuse


try:
    from uvicorn.server import ServerState as ServerState
except ImportError as error:
    ServerState = _refusal(error, _NO_SERVING)  # type: ignore[assignment, misc]

try:
    from uvicorn.importer import ImportFromStringError as ImportFromStringError
    from uvicorn.importer import import_from_string as import_from_string
except ImportError as error:
    ImportFromStringError = ModuleNotFoundError  # type: ignore[assignment, misc]
    import_from_string = _refusal(error, "an app cannot be named by a string")

try:
    from uvicorn.supervisors import ChangeReload as ChangeReload
except ImportError as error:
    ChangeReload = _refusal(error, "--reload cannot be used")  # type: ignore[assignment]


def _has(owner: object, name: str, consequence: str) -> bool:
    if not hasattr(owner, name):
        _log_once(f"{type(owner).__name__}.{name}", consequence)
    return hasattr(owner, name)


def _require(owner: object, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            _refusal(f"{type(owner).__name__}.{name}", _NO_SERVING)()


def with_middleware(loaded: Config, wrap: Callable[[Any], object]) -> Config:
    """A copy, whose protocols call `wrap(app)` instead of the app."""
    _require(loaded, "loaded_app")
    config = copy.copy(loaded)
    config.loaded_app = wrap(loaded.loaded_app)
    return config


def _retire(connection: Any, within: float) -> None:
    if _has(connection, "retire", "clients get no notice that a connection is about to close"):
        connection.retire(within=within)


class Protocols:
    """One loop's HTTP and WebSocket connections. That loop's thread only."""

    def __init__(self, config: Config, app_state: dict[str, Any]) -> None:
        self._config = config
        self._app_state = app_state
        self._state = ServerState()
        _require(config, "http_protocol_class", "ws_protocol_class")
        _require(self._state, "connections", "tasks")
        _has(self._state, "lame_duck", "connections made during a drain are kept alive")
        self._has_headers = _has(config, "encoded_headers", _NO_HEADERS) and _has(
            self._state, "default_headers", _NO_HEADERS
        )
        self._spared: set[object] = set()
        self._dismissed: set[object] = set()

    @property
    def tasks(self) -> set[asyncio.Task[None]]:
        """The calls of the app that are under way. They can outlive their connections."""
        return self._state.tasks

    def create(self) -> asyncio.Protocol:
        return self._config.http_protocol_class(  # type: ignore[call-arg]
            config=self._config, server_state=self._state, app_state=self._app_state
        )

    def refresh_headers(self) -> None:
        if not self._has_headers:
            return
        date = [(b"date", formatdate(usegmt=True).encode())] if self._config.date_header else []
        self._state.default_headers = date + self._config.encoded_headers

    def retire(self, within: float) -> None:
        """Have each HTTP connection, and any new one, close after its next response."""
        self._state.lame_duck = True
        for connection in list(self._state.connections):
            _retire(connection, within)

    def has_http_connections(self) -> bool:
        return not all(map(self._is_websocket, self._state.connections))

    def dismiss(self) -> None:
        """Close idle connections and WebSockets, and have the rest close after their response.

        One that has yet to send its first request is spared until the next call. That
        request is probably on its way, and clients do not retry on a new connection. So is
        one that speaks HTTP/2, or may yet, whose client is told to open no more streams.
        """
        self._state.lame_duck = True  # Connections made from now on serve one request.
        for connection in self._state.connections - self._dismissed:
            if connection.transport.is_closing():
                continue
            is_new = not self._is_websocket(connection) and not getattr(connection, "cycle", None)
            if is_new and connection not in self._spared:
                self._spared.add(connection)
                _retire(connection, 0)
            else:
                self._dismissed.add(connection)
                if _has(connection, "shutdown", "a drain leaves idle connections open"):
                    connection.shutdown()

    def _is_websocket(self, connection: object) -> bool:
        return type(connection) is self._config.ws_protocol_class
