"""Other people's programs, which CI must have and anyone else may lack.

A test names those that it runs in `@pytest.mark.needs`, and is skipped before it starts. A skip
from inside a task group would reach pytest in an exception group, as a failure.
"""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

_paths = {}  # Of the programs that the current test has named. Set between tests.


def require(names):
    _paths.clear()
    for name in names:
        _paths[name] = shutil.which(name) or shutil.which(name, path="/usr/sbin")
        if _paths[name] is None:
            (pytest.fail if "CI" in os.environ else pytest.skip)(f"needs {name}")


def program(name):
    assert name in _paths, f"mark this test with @pytest.mark.needs({name!r})"
    return _paths[name]


def compile_shim(source, folder):
    """Give the path of a library to preload, made from a C file of the tests."""
    shim = folder / "shim.so"
    source = Path(__file__).with_name(source)
    subprocess.run([program("cc"), "-shared", "-fPIC", source, "-o", shim, "-ldl"], check=True)
    return shim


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
