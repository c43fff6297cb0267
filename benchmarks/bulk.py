"""Bulk transfers: a client asks for a cached 32 MiB file over one connection, again and again.

`sendfile` and `send_file` serve it. `haproxy` and `relay` stand, on one thread each, between
the client and `sendfile`. The client checks the first copy, and has the kernel discard the
rest, so that it is never the slower side. Rates are MiB a second.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time

MIB = 32
SIZE = MIB * 2**20
HAPROXY = """\
global
  nbthread 1
  maxconn 10
listen bulk
  mode tcp
  timeout connect 10s
  timeout client 1h
  timeout server 1h
  bind fd@{fd}
  server origin 127.0.0.1:{port}
"""


def sendfile(listener, path):
    with listener.accept()[0] as sock, open(path, "rb") as file:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        while sock.recv(1):
            sent = 0
            while sent < SIZE:
                sent += os.sendfile(sock.fileno(), file.fileno(), sent, SIZE - sent)


def send_file(listener, path):
    async def answer(group, stream):
        with open(path, "rb") as file:
            async for _ in stream:
                await stream.send_file(file)

    serve(listener, answer)


def relay(listener, port):
    import loopgroup

    async def forward(group, stream):
        await loopgroup.relay(stream, await group.connect_tcp("127.0.0.1", int(port)))

    serve(listener, forward)


def serve(listener, handler):
    import loopgroup

    with loopgroup.EventLoopGroup(1) as group:
        group.submit(group.serve_socket, lambda stream: handler(group, stream), listener).result()


def haproxy(listener, port):
    program = shutil.which("haproxy") or "/usr/sbin/haproxy"
    with tempfile.TemporaryFile("w+") as configuration:
        configuration.write(HAPROXY.format(fd=listener.fileno(), port=port))
        configuration.flush()
        os.set_inheritable(configuration.fileno(), True)
        os.execv(program, [program, "-db", "-f", f"/dev/fd/{configuration.fileno()}"])


SERVERS = {server.__name__: server for server in (sendfile, send_file, relay, haproxy)}


@contextlib.contextmanager
def started(name, argument):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, __file__, name, str(listener.fileno()), str(argument)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                yield listener.getsockname()[1]
            finally:
                server.kill()


def fetch(sock, buffer, flags):
    sock.sendall(b"?")
    view = memoryview(buffer)
    while view:
        if not (count := sock.recv_into(view, 0, flags)):
            raise SystemExit("the connection ended in mid-file")
        view = view[count:]


def measure(name):
    content, buffer = os.urandom(SIZE), bytearray(SIZE)
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(tempfile.NamedTemporaryFile(delete=False))
        file.write(content)
        file.flush()
        is_proxy = name in ("relay", "haproxy")
        port = stack.enter_context(started("sendfile" if is_proxy else name, file.name))
        if is_proxy:
            port = stack.enter_context(started(name, port))
        sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        fetch(sock, buffer, 0)
        if buffer != content:
            raise SystemExit(f"{name} changed the file")
        os.unlink(file.name)  # The harness ends this with SIGKILL.
        for seconds in map(float, sys.stdin):
            began, copies = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                fetch(sock, buffer, socket.MSG_TRUNC)
                copies += 1
            print(json.dumps({"rate": copies * MIB / elapsed}), flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        SERVERS[sys.argv[1]](socket.socket(fileno=int(sys.argv[2])), sys.argv[3])
