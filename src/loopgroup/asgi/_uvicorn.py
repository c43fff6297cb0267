"""Every use of uvicorn, whose protocols, `ServerState` and loaded `Config` are undocumented."""

from __future__ import annotations

import asyncio
import copy
import inspect
from email.utils import formatdate
from typing import Any

try:
    from uvicorn import Config as Config
except ModuleNotFoundError as missing:
    if missing.name != "uvicorn":
        raise
    raise ModuleNotFoundError(
        "serving ASGI needs uvicorn: pip install 'loopgroup[asgi]'", name="uvicorn"
    ) from None

from uvicorn.config import LOG_LEVELS, LOGGING_CONFIG
from uvicorn.importer import ImportFromStringError, import_from_string
from uvicorn.server import ServerState

# Options that only uvicorn's own server acts on, by prefix, and what to do instead.
_REFUSED = {
    "callback_notify": "use group.schedule_at_fixed_rate()",
    "fd": "pass sock=socket.socket(fileno=fd)",
    "limit_max_requests": "call Server.drain() when the process should end",
    "loop": "the app runs on the group's loops",
    "reload": "develop under uvicorn itself",
    "timeout_lame_duck": "wait before calling Server.drain()",
    "timeout_notify": "use group.schedule_at_fixed_rate()",
    "timeout_worker_healthcheck": "give the group blocked_after",
    "workers": "give the group that many loops",
}


def load(app: Any, options: dict[str, Any]) -> Config:
    """Import the app, and everything that serving it takes, before any loop needs it."""
    for name in options:
        for prefix, remedy in _REFUSED.items():
            if name.startswith(prefix):
                raise TypeError(f"uvicorn's option {name} does not apply here: {remedy}")
        if name not in inspect.signature(Config).parameters:
            raise TypeError(f"{name} is an option of neither serve() nor uvicorn.Config")
    options = {"log_config": None, **options}
    config = Config(app, **options)
    if config.is_ssl and not (config.ssl_certfile or config.ssl_context_factory):
        raise ValueError("a TLS key needs its certificate: give ssl_certfile as well")
    # Config.load() would take these two steps too, but it exits the process if they fail.
    config.app = _find(app)
    if config.factory:
        config.app, config.factory = config.app(), False
    if not callable(config.app):
        raise TypeError(f"the app must be an ASGI callable, not {type(config.app).__name__}")
    try:
        config.load()
    except (ImportFromStringError, ModuleNotFoundError) as error:
        raise ImportError(
            f"cannot load the chosen http or ws implementation: {error}; install it, or use auto"
        ) from error
    return config


def _find(app: Any) -> Any:
    try:
        return import_from_string(app)
    except (ImportFromStringError, ModuleNotFoundError) as error:
        raise ImportError(
            f"cannot load {app!r}: {str(error).rstrip('.')}; "
            "name the app as module:attribute, and check that the module can be imported"
        ) from error


def console_logging(level: str) -> dict[str, Any]:
    """uvicorn's usual `log_config`, with our logger beside its own."""
    settings = copy.deepcopy(LOGGING_CONFIG)
    settings["loggers"]["loopgroup"] = {
        **settings["loggers"]["uvicorn"],
        "level": LOG_LEVELS[level],
    }
    return settings


class Protocols:
    """One loop's HTTP and WebSocket connections. That loop's thread only."""

    def __init__(self, config: Config, app_state: dict[str, Any]) -> None:
        self._config = config
        self._app_state = app_state
        self._state = ServerState()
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
        date = [(b"date", formatdate(usegmt=True).encode())] if self._config.date_header else []
        self._state.default_headers = date + self._config.encoded_headers

    def dismiss(self) -> None:
        """Close idle connections and WebSockets, and have the rest close after their response.

        One that has yet to send its first request is spared until the next call. That
        request is probably on its way, and clients do not retry on a new connection.
        """
        self._state.lame_duck = True  # Connections made from now on serve one request.
        for connection in self._state.connections - self._dismissed:
            if connection.transport.is_closing():
                continue
            if getattr(connection, "cycle", True) is None and connection not in self._spared:
                self._spared.add(connection)
                connection.retire(within=0)
            else:
                self._dismissed.add(connection)
                connection.shutdown()
