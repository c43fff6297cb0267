"""Parsing the command line."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version

from . import asgi_flags, demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="loopgroup", description="Netty's EventLoopGroup for trio and anyio programs."
    )
    parser.add_argument("--version", action="version", version=version("loopgroup"))
    commands = parser.add_subparsers(required=True, metavar="command")
    showing = commands.add_parser("demo", help="serve, submit, schedule and cancel, and check it")
    showing.set_defaults(run=lambda arguments: demo.run())
    serving = commands.add_parser("asgi", help="serve an ASGI app on every loop of a group")
    asgi_flags.add_to(serving)
    serving.set_defaults(run=_serve_asgi)
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status


def _serve_asgi(arguments: argparse.Namespace) -> int:
    try:
        from . import asgi  # Only now, because it needs an extra.
    except ModuleNotFoundError as missing:
        print(f"loopgroup: {missing}", file=sys.stderr)
        return 1
    return asgi.run(arguments)
