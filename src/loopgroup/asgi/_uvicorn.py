"""Loading an app with uvicorn. The rest of the package gets uvicorn's parts from here."""

from __future__ import annotations

import copy
import inspect
import os
import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

try:
    from uvicorn import Config as Config
except ModuleNotFoundError as missing:
    if missing.name != "uvicorn":
        raise
    raise ModuleNotFoundError(
        "serving ASGI needs uvicorn: pip install 'loopgroup[asgi]'", name="uvicorn"
    ) from None

import uvicorn

from .._compat.uvicorn import ChangeReload as ChangeReload
from .._compat.uvicorn import ImportFromStringError, import_from_string
from .._compat.uvicorn import Protocols as Protocols
from .._compat.uvicorn import ServerState as ServerState
from .._compat.uvicorn import with_middleware as with_middleware

command, run = uvicorn.main, uvicorn.run

# Options that only uvicorn's own server acts on, by prefix, and what to do instead.
_REFUSED = {
    "callback_notify": "use group.schedule_at_fixed_rate()",
    "fd": "pass sock=socket.socket(fileno=fd)",
    "limit_max_requests": "call Server.drain() when the process should end",
    "loop": "the app runs on the group's loops",
    "reload": "use the command, loopgroup asgi --reload",
    "timeout_lame_duck": "wait before calling Server.drain()",
    "timeout_notify": "use group.schedule_at_fixed_rate()",
    "timeout_worker_healthcheck": "give the group blocked_after",
    "workers": "give the group that many loops, or use the command, loopgroup asgi --workers",
}


def load(app: object, options: dict[str, Any]) -> Config:
    """What `serve()` makes of its arguments."""
    for name in options:
        for prefix, remedy in _REFUSED.items():
            if name.startswith(prefix):
                raise TypeError(f"uvicorn's option {name} does not apply here: {remedy}")
        if name not in inspect.signature(Config).parameters:
            raise TypeError(f"{name} is an option of neither serve() nor uvicorn.Config")
    return with_app_loaded(configure(app, {"log_config": None, **options}))


def configure(app: Any, options: dict[str, Any]) -> Config:
    """This sets up logging and reads `env_file`, but imports nothing of the app's."""
    try:
        config = Config(app, **options)
    except ModuleNotFoundError as missing:
        if missing.name != "dotenv":
            raise
        raise ImportError("--env-file needs python-dotenv: pip install 'loopgroup[asgi]'") from None
    except (KeyError, RuntimeError, ValueError) as error:
        if not isinstance(path := options.get("log_config"), str | os.PathLike):
            raise
        raise ValueError(
            f"cannot set up logging from {path}: {error}; correct that file"
        ) from error
    if config.is_ssl and not (config.ssl_certfile or config.ssl_context_factory):
        raise ValueError("a TLS key needs its certificate: give ssl_certfile as well")
    return config


def with_app_loaded(unloaded: Config) -> Config:
    """A copy, for which the app and all that serving it takes have been imported."""
    config = copy.copy(unloaded)
    # Config.load() would take these two steps too, but it exits the process if they fail.
    app = call_factory(find(config.app)) if config.factory else find(config.app)
    if not callable(app):
        raise TypeError(f"the app must be an ASGI callable, not {type(app).__name__}")
    # Unless it is given a factory, it calls the app with no arguments to see whether it is one.
    config.app = (lambda: app) if config.factory else app
    try:
        config.load()
    except (ImportFromStringError, ModuleNotFoundError) as error:
        raise ImportError(
            f"cannot load the chosen http or ws implementation: {error}; install it, or use auto"
        ) from error
    config.app = app
    return config


def call_factory(factory: Any) -> Any:
    """A function of its own, by which a traceback shows that the fault is the app's."""
    return factory()


def find(app: object) -> Any:
    try:
        return import_from_string(app) if isinstance(app, str) else app
    except (ImportFromStringError, ModuleNotFoundError) as error:
        if isinstance(error, ModuleNotFoundError) and not str(app).startswith(f"{error.name}."):
            raise  # The app was found, and imports something that is missing.
        raise ImportError(
            f"cannot load {app!r}: {str(error).rstrip('.')}; "
            "name the app as module:attribute, and check that the module can be imported"
        ) from error


class ServerStandIn(uvicorn.Server):
    """Never run. It is for the libraries that look for uvicorn's server. Any thread.

    sse-starlette learns that its streams should end by patching `handle_exit`, or by reading
    `should_exit` from the owner of SIGTERM's handler, which is to be `on_signal`. NiceGUI finds
    the server by the app in its `config`, and stops it by setting `should_exit`.
    """

    def __init__(
        self, config: Config, forward: Callable[[int], None], leave: Callable[[], None]
    ) -> None:
        self._forward = forward
        self._leave = leave
        self._is_exiting = False  # Only ever set to true.
        super().__init__(config)

    @property
    def should_exit(self) -> bool:
        return self._is_exiting

    @should_exit.setter
    def should_exit(self, value: bool) -> None:
        if value:
            self._is_exiting = True
            self._leave()

    def show_app(self, loaded: Config) -> None:
        config = copy.copy(loaded)
        config.app = self.config.app  # Its name, on which `should_reload` depends.
        self.config = config

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        self._forward(number)
        if number in (signal.SIGINT, signal.SIGTERM):
            self.handle_exit(number, frame)

    def announce_exit(self) -> None:
        """Tell them of a drain that no signal began."""
        if not self.should_exit:
            self.handle_exit(signal.SIGTERM, None)
