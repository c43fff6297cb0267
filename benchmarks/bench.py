"""Running one measurement: its processes, its port and its load."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import psutil
import trustme

HERE = Path(__file__).parent
NETTY = [
    Path(f"/usr/share/java/netty-{part}.jar")
    for part in ("buffer", "common", "resolver", "transport")
]


class Bench:
    def __init__(self, pythons, seconds, scratch):
        self.pythons, self.seconds, self.scratch = pythons, seconds, scratch
        self.has_tls = self._compile("load", "-DWITH_TLS", "-lssl", "-lcrypto")
        if not (self.has_tls or self._compile("load")) or not self._compile("floor"):
            raise SystemExit("the load generator needs Linux and a C compiler named cc")
        self.has_netty = shutil.which("javac") and all(jar.exists() for jar in NETTY)
        self.class_path = ":".join(map(str, [*NETTY, scratch]))
        if self.has_netty:
            source = HERE / "NettyEcho.java"
            subprocess.run(["javac", "-cp", self.class_path, "-d", scratch, source], check=True)
        self.has_wrk = shutil.which("wrk")
        self.certificate = scratch / "server.pem"
        issued = trustme.CA().issue_cert("127.0.0.1")
        issued.private_key_and_cert_chain_pem.write_to_path(self.certificate)
        self._steps = functools.cache(self._calibrate)

    def _compile(self, name, *flags):
        command = ["cc", "-O2", HERE / f"{name}.c", "-o", self.scratch / name, *flags]
        return subprocess.run(command, stderr=subprocess.DEVNULL).returncode == 0

    def _calibrate(self, python):
        return self.script(python, "common.py")

    def steps(self, python, microseconds):
        return round(self._steps(python) * microseconds) if microseconds else 0

    def script(self, python, name, *arguments):
        return _last_line([self.pythons[python], HERE / name, *arguments])

    def echo(self, style, library="asyncio", *, python="gil", loops=1, burn_us=0, **load):
        port = _free_port()
        command = [self.pythons[python], HERE / "echo_server.py", style, library, port]
        command += ["--loops", loops, "--spin", self.steps(python, burn_us)]
        if load.get("mode") == "tls":
            command += ["--certificate", self.certificate]
        return self._under_load(command, port, **load)

    def floor(self, **load):
        port = _free_port()
        return self._under_load([self.scratch / "floor", port], port, **load)

    def netty(self, **load):
        port = _free_port()
        command = ["java", "-cp", self.class_path, "NettyEcho", port]
        return self._under_load(command, port, warm_up=3, **load)

    def _under_load(
        self, command, port, *, connections=64, size=1024, idle=0, mode="plain", warm_up=0.2
    ):
        with _server(command, port) as server:
            shape = [connections, size, warm_up, self.seconds, idle, mode]
            return _last_line([self.scratch / "load", port, server.pid, *shape])

    def ping_pong(self, library, threads, *, python="gil", style="protocol", burn_us=0):
        steps = self.steps(python, burn_us)
        return self.script(python, "ping_pong.py", style, library, threads, steps, self.seconds)

    def http(self, *command, python="gil", burn_us=0):
        port = _free_port()
        command = [self.pythons[python], "-m", *command, "--port", port]
        command += ["--no-access-log", "--log-level", "error", "--lifespan", "off"]
        command += ["--http", "httptools"]
        wrk = ["wrk", "-t1", "-c64", "-s", HERE / "check_replies.lua", f"http://127.0.0.1:{port}/"]
        with _server(command, port, SPIN_STEPS=str(self.steps(python, burn_us))) as server:
            _last_line([*wrk, "-d1s"])  # Also lets every worker start.
            result = _last_line([*wrk, f"-d{round(2 * self.seconds) or 1}s"])
            family = [server, *server.children(recursive=True)]
            result["mib"] = sum(process.memory_full_info().pss for process in family) / 2**20
        if result.pop("failed"):
            raise SystemExit(f"requests failed under {command}")
        return result


def _last_line(command):
    output = subprocess.check_output(list(map(str, command)), text=True, timeout=180)
    return json.loads(output.splitlines()[-1])


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _server(command, port, **variables):
    server = psutil.Popen(list(map(str, command)), cwd=HERE, env=os.environ | variables)
    try:
        deadline = time.monotonic() + 30
        while not _is_listening(server, port):
            if server.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command} did not start")
            time.sleep(0.02)
        yield server
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [server, *server.children(recursive=True)]:
                process.kill()
        server.wait()


def _is_listening(server, port):
    """Asks the kernel: a probing connection would look like a failed handshake to TLS."""
    return any(
        sock.status == psutil.CONN_LISTEN and sock.laddr.port == port
        for sock in server.net_connections("tcp")
    )
