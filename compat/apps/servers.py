"""Where the apps are; and a PostgreSQL and a Redis of our own, on loopback."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

SITES = Path(__file__).parent / "sites"


def find(program, package):
    # Debian keeps PostgreSQL's server programs off the PATH.
    folders = [os.environ["PATH"], *map(str, Path("/usr/lib/postgresql").glob("*/bin"))]
    if found := shutil.which(program, path=os.pathsep.join(folders)):
        return found
    raise SystemExit(f"{program} was not found: install it, as with apt install {package}")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]


@contextlib.contextmanager
def running(command, folder, **options):
    log = Path(folder, "log")
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, **options) as server,
    ):
        try:
            deadline = time.monotonic() + 30
            while "ready to accept connections" not in log.read_text().lower():
                if server.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.02)
            yield
        finally:
            server.send_signal(signal.SIGINT)  # Both take it to mean: do not wait for clients.


@contextlib.contextmanager
def postgres():
    """Gives its URL."""
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        create = [find("initdb", "postgresql"), "-D", "data", "-U", "app", "-A", "trust", "-N"]
        create += ["--encoding=UTF8", "--no-locale"]
        subprocess.run(create, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
        port = free_port()
        command = [find("postgres", "postgresql"), "-D", "data", "-F", "-k", ""]
        with running([*command, "-h", "127.0.0.1", "-p", str(port)], folder, user=user):
            yield f"postgresql://app@127.0.0.1:{port}/postgres"


def run_sql(url, statements):
    command = [find("psql", "postgresql"), "-XqAt", "-v", "ON_ERROR_STOP=1", url]
    return subprocess.check_output(command, input=statements, text=True).strip()


@contextlib.contextmanager
def redis():
    """Gives its URL."""
    port = free_port()
    command = [find("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryDirectory() as folder, running([*command, "--save", ""], folder):
        yield f"redis://127.0.0.1:{port}"
