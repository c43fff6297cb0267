"""Parsing the command line."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="loopgroup", description="Netty's EventLoopGroup for trio and anyio programs."
    )
    parser.add_argument("--version", action="version", version=version("loopgroup"))
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="serve, submit, schedule and cancel, and check it")
    commands.add_parser("asgi", help="serve an ASGI app, with uvicorn's flags")
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["asgi"]:  # uvicorn defines its flags for click, which parses them.
        return _serve_asgi(arguments[1:])
    parser.parse_args(arguments)
    from . import demo  # Only now, because it imports trio.

    return demo.run()


def _serve_asgi(arguments: Sequence[str]) -> int:
    try:
        from . import asgi  # Only now, because it needs an extra.
    except ModuleNotFoundError as missing:
        print(f"loopgroup: {missing}", file=sys.stderr)
        return 1
    return asgi.run(arguments)
