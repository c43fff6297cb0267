"""Parsing the command line."""

import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["asgi"]:  # uvicorn defines its flags for click, which parses them.
        return _serve_asgi(arguments[1:])
    _parse(arguments)
    from . import demo  # Only now, because it imports trio.

    return demo.run()


def _parse(arguments: Sequence[str]) -> None:
    # Only now, or a server would keep them in memory.
    import argparse
    from importlib.metadata import version

    parser = argparse.ArgumentParser(
        prog="loopgroup", description="Netty's EventLoopGroup for trio and anyio programs."
    )
    parser.add_argument("--version", action="version", version=f"loopgroup {version('loopgroup')}")
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("demo", help="serve, submit, schedule and cancel, and check it")
    commands.add_parser("asgi", help="serve an ASGI app, with uvicorn's flags")
    parser.parse_args(arguments)


def _serve_asgi(arguments: Sequence[str]) -> int:
    try:
        from . import asgi, asgi_flags  # Only now, because they need an extra.
    except ModuleNotFoundError as missing:
        print(f"loopgroup: {missing}", file=sys.stderr)
        return 1
    return asgi.run(asgi_flags.parse(arguments))
