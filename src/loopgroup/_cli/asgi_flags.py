"""The flags of `loopgroup asgi`, which must parse whether or not uvicorn is installed."""

import argparse
import math
from collections.abc import Callable
from typing import Any


def _number(kind: type[float], least: int, most: float = math.inf) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= kind(text) <= most:
                return kind(text)
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        bounds = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise argparse.ArgumentTypeError(f"give {noun} {bounds}, not {text!r}")

    return parse


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (name and colon):
        raise argparse.ArgumentTypeError(f"give Name:Value, not {text!r}")
    return name, value.strip()


_COUNT: dict[str, Any] = {"type": _number(int, 1), "metavar": "N"}
_WHOLE: dict[str, Any] = {"type": _number(int, 0), "metavar": "N"}
_SECONDS: dict[str, Any] = {"type": _number(float, 0), "metavar": "SECONDS"}
_SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
_FILE: dict[str, Any] = {"metavar": "FILE"}

# Each goes to uvicorn.Config under its own name, and only if it was given.
_UVICORN_FLAGS: dict[str, dict[str, Any]] = {
    "--factory": {"action": "store_true", "help": "the attribute is a function that makes the app"},
    "--lifespan": {"choices": ["auto", "on", "off"]},
    "--interface": {"choices": ["auto", "asgi3", "asgi2", "wsgi"]},
    "--http": {"choices": ["auto", "h11", "httptools", "zttp"]},
    "--ws": {"choices": ["auto", "none", "websockets-sansio", "wsproto"]},
    "--ws-max-size": _COUNT,
    "--ws-ping-interval": _SECONDS,
    "--ws-ping-timeout": _SECONDS,
    "--log-level": {"choices": ["critical", "error", "warning", "info", "debug", "trace"]},
    "--log-config": _FILE,
    "--access-log": _SWITCH,
    "--proxy-headers": _SWITCH,
    "--forwarded-allow-ips": {"metavar": "ADDRESSES"},
    "--server-header": _SWITCH,
    "--date-header": _SWITCH,
    "--header": {"action": "append", "dest": "headers", "type": _header, "metavar": "NAME:VALUE"},
    "--root-path": {"metavar": "PATH"},
    "--limit-concurrency": {**_COUNT, "help": "for each loop"},
    "--timeout-keep-alive": _SECONDS,
    "--timeout-graceful-shutdown": {**_SECONDS, "help": "cut a drain short (default: never)"},
    "--ssl-certfile": _FILE,
    "--ssl-keyfile": _FILE,
    "--ssl-keyfile-password": {"metavar": "PASSWORD"},
    "--ssl-ca-certs": _FILE,
    "--ssl-cert-reqs": {"type": int, "choices": [0, 1, 2]},
    "--ssl-ciphers": {"metavar": "CIPHERS"},
}


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("app", metavar="module:app", help="imported from the current folder")
    add("--app-dir", default=".", metavar="FOLDER", help="import from here instead")
    add("--loops", **_COUNT, help="default: LOOPGROUP_LOOPS, or the CPUs (at most 2 with the GIL)")
    add("--host", default="127.0.0.1", help="default: %(default)s")
    where = parser.add_mutually_exclusive_group().add_argument
    where("--port", type=_number(int, 0, 65535), help="default: 8000; 0 picks a free one")
    where("--uds", metavar="PATH", help="listen on a Unix socket")
    where("--fd", **_WHOLE, help="listen on an inherited socket")
    add("--backlog", **_WHOLE, help="default: the system's largest")
    add("--max-connections", **_COUNT, help="for all loops together")
    add("--blocked-after", **_SECONDS, help="log the stack of code that holds a loop this long")
    theirs = parser.add_argument_group("as in uvicorn")
    for flag, settings in _UVICORN_FLAGS.items():
        theirs.add_argument(flag, default=argparse.SUPPRESS, **settings)


def uvicorn_options(arguments: argparse.Namespace) -> dict[str, Any]:
    names = {s.get("dest", flag[2:].replace("-", "_")) for flag, s in _UVICORN_FLAGS.items()}
    return {name: value for name, value in vars(arguments).items() if name in names}
