import concurrent.futures
import contextlib
import re
import shlex
import socket
import sys
import threading
from collections import Counter

import pytest
from processes import LOOPGROUP, ROOT, Process, asgi, ask, connect, get
from programs import program
from support import block_until


@contextlib.contextmanager
def load(port, clients=3):
    """Requests on kept connections, never retried. Gives a wait for a process's answers."""
    stop, lock = threading.Event(), threading.Lock()
    answers = Counter()  # By process id. Any thread, holding the lock.

    def client():
        with connect(port) as connection:
            while not stop.wait(0.002):
                pid = int(ask(connection).split()[0])
                with lock:
                    answers[pid] += 1

    def count(process):
        for future in futures:
            if future.done():
                future.result()
        with lock:
            return answers[process.pid]

    def wait_for_answers(process):
        goal = count(process) + 20
        block_until(lambda: count(process) >= goal)

    with concurrent.futures.ThreadPoolExecutor(clients) as threads:
        futures = [threads.submit(client) for _ in range(clients)]
        try:
            yield wait_for_answers
        finally:
            stop.set()
    for future in futures:
        future.result()


def reserve_port():
    """Bound but not listening: a server can take the port, and the kernel gives it to no other."""
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    sock.bind(("127.0.0.1", 0))
    return sock


@pytest.mark.needs("haproxy")
def test_a_restart_behind_haproxy_fails_no_request():
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(reserve_port()).getsockname()[1] for _ in range(2)]
        front = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        front_port = front.getsockname()[1]

        def start(port):
            flags = ["--port", port, "--loops", 2, "--no-access-log"]
            return stack.enter_context(asgi("asgi_apps:app", *flags))

        one, two = map(start, ports)
        assert [one.port(), two.port()] == ports
        env = {f"LOOPGROUP_SERVER_{n}": f"127.0.0.1:{port}" for n, port in enumerate(ports, 1)}
        env["LOOPGROUP_BIND"] = f"fd@{front.fileno()}"
        command = [program("haproxy"), "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        stack.enter_context(Process(command, env, pass_fds=[front.fileno()]))

        assert get(front_port, headers={"X-Forwarded-For": "192.0.2.1"}).endswith(" 127.0.0.1")
        with load(front_port) as wait_for_answers:
            wait_for_answers(one)
            one.terminate()
            assert one.finish() == 0
            wait_for_answers(two)
            wait_for_answers(start(ports[0]))


def setting(unit, name):
    return re.search(rf"^{name}=(.*)$", (ROOT / "deploy" / unit).read_text(), re.MULTILINE)[1]


# What systemd does: the listener becomes descriptor 3 of the command.
AS_DESCRIPTOR_3 = """
import os, sys
os.dup2(int(sys.argv[1]), 3)
os.execv(sys.argv[2], sys.argv[2:])
"""


def test_the_units_command_restarts_on_an_inherited_socket_and_loses_nothing():
    host = setting("loopgroup.socket", "ListenStream").partition(":")[0]
    assert host == "127.0.0.1"
    arguments = shlex.split(setting("loopgroup.service", "ExecStart"))[1:]
    arguments[arguments.index("main:app")] = "asgi_apps:app"
    with socket.create_server((host, 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        command = [sys.executable, "-c", AS_DESCRIPTOR_3, str(fd), *LOOPGROUP, *arguments]
        with Process(command, pass_fds=[fd]) as old:
            assert get(port).startswith(f"{old.pid} ")
            old.terminate()
            assert old.finish() == 0
        with connect(port) as waiting:
            waiting.request("POST", "/", body="sent while nothing runs")
            with Process(command, pass_fds=[fd]) as new:
                assert waiting.getresponse().read().decode().startswith(f"{new.pid} ")
