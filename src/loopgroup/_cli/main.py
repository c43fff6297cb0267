"""Parsing the command line."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version

from . import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="loopgroup", description="Netty's EventLoopGroup for trio and anyio programs."
    )
    parser.add_argument("--version", action="version", version=version("loopgroup"))
    commands = parser.add_subparsers(required=True, metavar="command")
    showing = commands.add_parser("demo", help="serve, submit, schedule and cancel, and check it")
    showing.set_defaults(run=lambda arguments: demo.run())
    arguments = parser.parse_args(argv)
    status: int = arguments.run(arguments)
    return status
