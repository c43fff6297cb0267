"""Runs an example that prints its port, as a user would."""

import contextlib
import pathlib
import signal
import socket
import subprocess
import sys

from support import BACKSTOP

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"


@contextlib.contextmanager
def listening(name, *arguments):
    """Give the process and its port. Afterwards, Ctrl-C must end it cleanly."""
    command = [sys.executable, EXAMPLES / name, "--port", "0", "--loops", "2", *arguments]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            banner = process.stdout.readline()
            assert banner, process.stderr.read()
            yield process, int(banner.split()[-1])
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=BACKSTOP)[1]
            assert process.returncode == 0 and "Traceback" not in errors, errors
        finally:
            process.kill()


def connect(port):
    return socket.create_connection(("127.0.0.1", port), BACKSTOP)


def read_to_eof(sock):
    return b"".join(iter(lambda: sock.recv(65536), b""))
