"""The flags of `loopgroup asgi`: uvicorn's own definitions, and a few of ours."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ..asgi import _uvicorn

# isort: split
import click  # It comes with uvicorn, whose absence the import above explains.
from click.core import ParameterSource


@dataclass(frozen=True)
class Flags:
    """What was asked for, on the command line or in `UVICORN_*` variables."""

    app: str
    app_dir: str
    app_per_loop: bool
    loops: int | None
    max_connections: int | None
    blocked_after: float | None
    metrics_host: str
    metrics_port: int | None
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

_OURS: dict[str, dict[str, Any]] = {
    "--loops": {
        "type": _COUNT,
        "help": "Loops in each process. Defaults to $LOOPGROUP_LOOPS; else to 1 with the GIL on "
        "or with several workers; else to the number of CPUs.",
    },
    "--app-per-loop": {
        "is_flag": True,
        "help": "Give each loop its own copy of the modules under --app-dir.",
    },
    "--max-connections": {"type": _COUNT, "help": "For all of a process's loops together."},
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
    if (loop := given.pop("loop", "auto")) not in ("auto", "asyncio"):
        raise click.UsageError(
            f"--loop {loop} cannot apply, because the app runs on loopgroup's own loops: "
            "leave out --loop and UVICORN_LOOP (the number of loops is --loops)"
        )
    if given.get("reload") and "limit_max_requests" in given:
        raise click.UsageError(
            "--limit-max-requests cannot apply with --reload, which starts a new process only "
            "when a file changes: leave one of them out"
        )
    typed = [name for name in _PLACES if source(name) is ParameterSource.COMMANDLINE]
    if len(typed) > 1:
        raise click.UsageError(f"--{typed[0]} and --{typed[1]} both say where to listen: give one")
    for name in [*typed, *(name for name in _PLACES if name in given and name not in typed)][1:]:
        del given[name]
    if "headers" in given:
        given["headers"] = [(name, value.strip()) for name, value in given["headers"]]
    return Flags(**{name: context.params[name] for name in ours}, uvicorn=given)
