"""Running our commands as a user would, and talking HTTP to them."""

import contextlib
import http.client
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from support import BACKSTOP

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
LOOPGROUP = [sys.executable, "-m", "loopgroup"]


class Process(subprocess.Popen):
    """Its two outputs are read as one."""

    def __init__(self, command, env=None, cwd=HERE, **options):
        super().__init__(
            command,
            cwd=cwd,
            env={**os.environ, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self.output = ""

    def __exit__(self, *error):
        self.kill()
        if error[0] is not None:
            os.set_blocking(self.stdout.fileno(), False)  # A child of its may hold the pipe.
            print(self.output, (self.stdout.buffer.read() or b"").decode(errors="replace"))
        super().__exit__(*error)

    def expect(self, pattern):
        while not (match := re.search(pattern, self.output)):
            line = self.stdout.readline()
            assert line, f"it ended without printing {pattern!r}:\n{self.output}"
            self.output += line
        return match

    def port(self):
        return int(self.expect(r"serving on https?://127\.0\.0\.1:(\d+)")[1])

    def finish(self):
        self.output += self.stdout.read()
        return self.wait(BACKSTOP)


def asgi(*arguments, **options):
    return Process([*LOOPGROUP, "asgi", *map(str, arguments)], **options)


@contextlib.contextmanager
def family(*arguments, **options):
    """The command in a process group of its own, as a terminal would run it."""
    with asgi(*arguments, "--port", 0, "--no-access-log", process_group=0, **options) as parent:
        try:
            yield parent
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)


def connect(port):
    return contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=BACKSTOP))


def ask(connection, method="GET", path="/", **options):
    connection.request(method, path, **options)
    response = connection.getresponse()
    body = response.read().decode()
    assert response.status == 200, body
    return body


def get(port, **options):
    with connect(port) as connection:
        return ask(connection, **options)
