"""The flags of `loopgroup asgi`: uvicorn's own definitions, and a few of ours."""

from __future__ import annotations

import copy
import inspect
import math
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from .._checks import require_count
from ..asgi import _uvicorn

# isort: split
import click  # It comes with uvicorn, whose absence the import above explains.
from click.core import ParameterSource


@dataclass(frozen=True, kw_only=True)
class Flags:
    """What was asked for: on the command line and in `UVICORN_*` variables, or of `run()`."""

    is_command: bool
    app: object
    app_dir: str | None
    app_per_loop: bool
    loops: int | Literal["auto"] | None
    max_connections: int | None = None
    proxy_protocol: bool = False
    blocked_after: float | None = None
    metrics_host: str = "127.0.0.1"
    metrics_port: int | None = None
    uvicorn: dict[str, Any]
    """The arguments for `uvicorn.Config` that were given."""


def _number(kind: type[float], least: int, most: float = math.inf) -> click.ParamType[float]:
    def parse(text: str) -> float:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise click.BadParameter(f"give {noun} {bounds}, not {text!r}")

    parse.__name__ = "integer" if kind is int else "seconds"  # What the help shows.
    return click.types.FuncParamType(parse)


_COUNT, _WHOLE, _PORT = _number(int, 1), _number(int, 0), _number(int, 0, 65535)
_SECONDS = _number(float, 0)
_OUR_LOOP = ("auto", "asyncio", "none", "loopgroup:new_event_loop")


def _count_or_auto(text: str) -> float | str:
    return text if text == "auto" else _COUNT(text)


def _show_version(context: click.Context, parameter: object, is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version  # Only now, or a server would keep it in memory.

        python = f"{platform.python_implementation()} {platform.python_version()}"
        click.echo(f"loopgroup {version('loopgroup')}, with uvicorn {version('uvicorn')}, {python}")
        context.exit()


_OURS: dict[str, dict[str, Any]] = {
    "--loops": {
        "type": _count_or_auto,
        "metavar": "[INTEGER|auto]",
        "help": "Loops in each process; auto is one for each usable CPU. Defaults to "
        "$LOOPGROUP_LOOPS, or else 1.",
    },
    "--app-per-loop": {
        "is_flag": True,
        "help": "Give each loop its own copy of the modules under --app-dir. On "
        "free-threaded Python, this alone means --loops auto.",
    },
    "--max-connections": {"type": _COUNT, "help": "For all of a process's loops together."},
    "--proxy-protocol": {
        "is_flag": True,
        "help": "Require a PROXY header on each connection, and give the app the client's address "
        "from it. Let only the balancer reach the port.",
    },
    "--blocked-after": {
        "type": _SECONDS,
        "help": "Log the stack of code that holds a loop for this long.",
    },
    "--metrics-port": {"type": _PORT, "help": "Serve Prometheus metrics on this port."},
    "--metrics-host": {"default": "127.0.0.1", "show_default": True, "help": "And on this host."},
}

# Where we check a range that uvicorn does not, take fractions of a second, or act differently.
_AMENDED: dict[str, dict[str, object]] = {
    "port": {"type": _PORT},
    "fd": {"type": _WHOLE},
    "backlog": {"type": _WHOLE, "help": "Defaults to the system's largest."},
    "workers": {
        "type": _COUNT,
        "help": "Supervise this many processes. Defaults to $WEB_CONCURRENCY, if that is over 1.",
    },
    "loop": {"metavar": "[auto|asyncio]", "help": "Either way, the app runs on loopgroup's loops."},
    "log_config": {"type": click.STRING, "metavar": "PATH"},
    "limit_concurrency": {"type": _COUNT, "help": "Answer 503 past this many, on each loop."},
    "limit_max_requests": {"type": _COUNT},
    "ws_max_size": {"type": _COUNT},
    "ws_ping_interval": {"type": _SECONDS},
    "ws_ping_timeout": {"type": _SECONDS},
    "timeout_keep_alive": {"type": _SECONDS},
    "timeout_graceful_shutdown": {"type": _SECONDS},
    "timeout_worker_healthcheck": {"type": _COUNT},
    "version": {"callback": _show_version, "help": "Show the versions, and exit."},
}
_PLACES = ("fd", "uds", "port")  # In uvicorn's order of preference.


def _command() -> click.Command:
    theirs = [copy.copy(parameter) for parameter in _uvicorn.command.params]
    for parameter in theirs:
        vars(parameter).update(_AMENDED.get(parameter.name or "", {}))
    ours = [click.Option([flag], allow_from_autoenv=False, **_OURS[flag]) for flag in _OURS]
    return click.Command(
        "asgi",
        params=[*ours, *theirs],
        help="Serve the ASGI app APP, given as module:attribute. The flags from --host on are "
        "uvicorn's, and so are their UVICORN_* environment variables.",
        context_settings={
            **_uvicorn.command.context_settings,
            "help_option_names": ["-h", "--help"],
        },
    )


def parse(arguments: Sequence[str]) -> Flags:
    """Exits, as argparse does, after showing the help or a mistake."""
    try:
        with _command().make_context("loopgroup asgi", list(arguments)) as context:
            return _read(context)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as mistake:
        mistake.show()
        sys.exit(mistake.exit_code)


def _read(context: click.Context) -> Flags:
    ours = {field.name for field in fields(Flags)} & set(context.params)
    source = context.get_parameter_source
    given = {
        name: value
        for name, value in context.params.items()
        if name not in ours and source(name) is not ParameterSource.DEFAULT
    }
    try:
        _check_uvicorns(given)
    except ValueError as mistake:
        raise click.UsageError(str(mistake)) from None
    typed = [name for name in _PLACES if source(name) is ParameterSource.COMMANDLINE]
    if len(typed) > 1:
        raise click.UsageError(f"--{typed[0]} and --{typed[1]} both say where to listen: give one")
    for name in [*typed, *(name for name in _PLACES if name in given and name not in typed)][1:]:
        del given[name]
    if "headers" in given:
        given["headers"] = [(name, value.strip()) for name, value in given["headers"]]
    return Flags(is_command=True, **{name: context.params[name] for name in ours}, uvicorn=given)


def of_call(
    app: object, loops: int | Literal["auto"] | None, app_per_loop: bool, options: dict[str, Any]
) -> Flags:
    """What `run()` makes of its arguments."""
    app_dir = options.pop("app_dir", None)
    known = inspect.signature(_uvicorn.run).parameters
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"{unknown[0]} is an option of neither run() nor uvicorn.run()")
    if loops not in (None, "auto"):
        require_count(loops, 'loops, unless it is "auto",')
    if app_per_loop and not isinstance(app, str):
        raise TypeError('app_per_loop imports the app for each loop: name it as "module:attribute"')
    unset = {name for name, parameter in known.items() if parameter.default is None}
    given = {name: each for name, each in options.items() if each is not None or name not in unset}
    if isinstance(port := given.get("port"), str) and port.isdecimal():
        given["port"] = int(port)  # uvicorn takes it so, straight from the environment.
    for name in ("limit_concurrency", "limit_max_requests"):
        require_count(given.get(name, 1), name)
    _check_uvicorns(given)
    return Flags(
        is_command=False,
        app=app,
        app_dir=app_dir,
        app_per_loop=app_per_loop,
        loops=loops,
        uvicorn=given,
    )


def _check_uvicorns(given: dict[str, Any]) -> None:
    if (loop := given.pop("loop", "auto")) not in _OUR_LOOP:
        raise ValueError(
            f"--loop {loop} cannot apply, because the app runs on loopgroup's own loops: "
            "leave out --loop and UVICORN_LOOP (the number of loops is --loops)"
        )
    if given.get("reload") and "limit_max_requests" in given:
        raise ValueError(
            "--limit-max-requests cannot apply with --reload, which starts a new process only "
            "when a file changes: leave one of them out"
        )
