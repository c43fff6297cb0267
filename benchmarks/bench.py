"""One case's processes, port and load.

A case is a context manager that gives a function, which makes one measurement. Its processes
are idle between measurements, so that a suite's cases can all be open, and take short turns.
"""

import contextlib
import copy
import functools
import json
import os
import select
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import trustme

from compat.apps import servers

from . import web

HERE = Path(__file__).parent
NETTY = [
    Path(f"/usr/share/java/netty-{part}.jar")
    for part in ("buffer", "common", "resolver", "transport")
]


class Bench:
    def __init__(self, pythons, seconds, scratch):
        self.pythons, self.seconds, self.scratch = pythons, seconds, scratch
        self.has_tls = self._compile("load", "-DWITH_TLS", "-lssl", "-lcrypto")
        has_load = self.has_tls or self._compile("load")
        if not (has_load and self._compile("floor") and self._compile("ping_pong_floor")):
            raise SystemExit("the load generator needs Linux and a C compiler named cc")
        self.has_netty = shutil.which("javac") and all(jar.exists() for jar in NETTY)
        self.class_path = ":".join(map(str, NETTY))
        self.has_wrk = shutil.which("wrk")
        self.has_redis = shutil.which("redis-server")
        self.has_haproxy = shutil.which("haproxy") or Path("/usr/sbin/haproxy").exists()
        self.certificate = scratch / "server.pem"
        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.certificate)

    def on(self, pythons):
        """The same measurements, by other interpreters."""
        other = copy.copy(self)
        other.pythons = pythons
        return other

    def can_run(self, case):
        return self.pythons.get(case.keywords.get("python", "gil")) is not None

    def _compile(self, name, *flags):
        command = ["cc", "-O2", HERE / f"{name}.c", "-o", self.scratch / name, *flags]
        return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0

    def _python(self, python):
        return Path(self.pythons[python]).absolute()

    def steps(self, python, microseconds):
        return round(_calibrate(self._python(python)) * microseconds) if microseconds else 0

    @contextlib.contextmanager
    def _program(self, command, warm_up=0.1, stretch=1):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with _process(command, **pipes) as process:

            def measure(seconds=self.seconds * stretch):
                process.stdin.write(b"%f\n" % seconds)
                has_answered = select.select([process.stdout], [], [], 180)[0]
                if not (line := has_answered and process.stdout.readline()):
                    raise SystemExit(f"{command} did not answer")
                return json.loads(line)

            if warm_up:
                measure(warm_up)
            yield measure

    def script(self, name, *arguments, python="gil", **timing):
        return self._program([self._python(python), HERE / name, *arguments], **timing)

    def echo(self, style, library="asyncio", *, python="gil", loops=1, burn_us=0, **load):
        port = _free_port()
        command = [self._python(python), HERE / "echo_server.py", style, library, port]
        command += ["--loops", loops, "--spin", self.steps(python, burn_us)]
        if load.get("mode") == "tls":
            command += ["--certificate", self.certificate]
        if load.get("mode") == "udp":
            command += ["--udp"]
        # Slow handlers need longer, for a measurement to be more than its start and its end.
        return self._under_load(command, port, stretch=4 if burn_us else 1, **load)

    @contextlib.contextmanager
    def redis_client(self, library):
        with (
            servers.redis() as url,
            self.script("libraries.py", "redis", library, url, stretch=2) as measure,
        ):
            yield measure

    def floor(self, **load):
        port = _free_port()
        return self._under_load([self.scratch / "floor", port], port, **load)

    def netty(self, **load):
        port = _free_port()
        command = ["java", "-cp", self.class_path, HERE / "NettyEcho.java", port]
        return self._under_load(command, port, warm_up=3, **load)

    @contextlib.contextmanager
    def _under_load(self, command, port, connections=64, size=1024, idle=0, mode="plain", **timing):
        with _server(command, port) as server:
            load = [self.scratch / "load", port, server.pid, connections, size, idle, mode]
            with self._program(load, **timing) as measure:
                yield measure

    @contextlib.contextmanager
    def http_client(self, library, *, python="gil"):
        port = _free_port()
        command = [self._python("gil"), HERE / "echo_server.py", "protocol", "uvloop", port]
        with (
            _server([*command, "--http"], port),
            self.script("http_client.py", library, port, python=python, stretch=3) as measure,
        ):
            yield measure

    def ping_pong(self, library, threads, *, python="gil", style="protocol", burn_us=0):
        steps = self.steps(python, burn_us)
        arguments = style, library, threads, steps, self.certificate
        return self.script("ping_pong.py", *arguments, python=python)

    def ping_pong_floor(self):
        return self._program([self.scratch / "ping_pong_floor"])

    @contextlib.contextmanager
    def http(self, *command, python="gil", burn_us=0, path="/", is_right=b"Hello, world".__eq__):
        port = _free_port()
        command = [self._python(python), "-m", *command, "--port", port]
        command += ["--no-access-log", "--log-level", "error"]
        url = f"http://127.0.0.1:{port}{path}"
        variables = os.environ | {"SPIN_STEPS": str(self.steps(python, burn_us))}

        def measure():
            wrk = ["wrk", "-t1", "-c64", "-d1s", "-s", HERE / "check_replies.lua", url, "--"]
            result = _last_line([*wrk, body.decode()])
            if result.pop("failed"):
                raise SystemExit(f"requests failed under {command}")
            family = [server, *server.children(recursive=True)]
            # Not the private memory, which would leave out all that forked workers share.
            return result | {"mib": sum(one.memory_full_info().pss for one in family) / 2**20}

        with contextlib.ExitStack() as stack:
            if path == "/database":
                variables["DATABASE_URL"] = stack.enter_context(web.database())
            if path == "/sqlite":
                variables["SQLITE_FILE"] = web.sqlite_file(self.scratch)
            server = stack.enter_context(_process(command, env=variables))
            if not is_right(body := web.first_answer(server, port, path)):
                raise SystemExit(f"{command} answered {body}")
            measure()  # Also lets every worker start.
            yield measure


@functools.cache
def _calibrate(python):
    return _last_line([python, HERE / "common.py"])


def _last_line(command):
    output = subprocess.check_output(list(map(str, command)), text=True, timeout=180)
    return json.loads(output.splitlines()[-1])


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _process(command, **options):
    with psutil.Popen(list(map(str, command)), cwd=HERE, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for one in [process, *process.children(recursive=True)]:
                    one.kill()


@contextlib.contextmanager
def _server(command, port):
    with _process(command) as server:
        deadline = time.monotonic() + 30
        while not _is_listening(server, port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command} did not start")
            time.sleep(0.02)
        yield server


def _is_listening(server, port):
    """Asks the kernel: a probing connection would look like a failed handshake to TLS."""
    return any(
        sock.status in (psutil.CONN_LISTEN, psutil.CONN_NONE) and sock.laddr.port == port
        for sock in server.net_connections("inet")
    )
