"""Other people's programs, which CI must have and anyone else may lack."""

import contextlib
import os
import shutil
import socket
import subprocess

import pytest


def program(name):
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if path is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {name}")
    return path


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen([str(word) for word in command], **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def haproxy(folder, server):
    """Give the port of a TCP proxy in front of `server`, which is an address and its flags."""
    with socket.create_server(("127.0.0.1", 0)) as front:
        configuration = folder / "haproxy.cfg"
        configuration.write_text(
            "global\n  nbthread 1\n  maxconn 50\n"
            "listen front\n  mode tcp\n"
            "  timeout connect 10s\n  timeout client 10s\n  timeout server 10s\n"
            f"  bind fd@{front.fileno()}\n  server ours {server}\n"
        )
        with running(program("haproxy"), "-db", "-f", configuration, pass_fds=[front.fileno()]):
            yield front.getsockname()[1]
