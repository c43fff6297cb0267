"""Other projects' libraries, unchanged, against real servers on loopback."""

import gc
import http.server
import shutil
import socket
import subprocess
import threading
import time

import pytest

import loopgroup


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


@pytest.fixture(params=["epoll", "portable"])
def selector(request):
    return request.param


@pytest.fixture
def group(selector, caplog):
    with loopgroup.EventLoopGroup(2, selector=selector, max_sleep=None) as group:
        yield group
    gc.collect()
    assert [record.getMessage() for record in caplog.get_records("call")] == []
    assert caplog.messages == []


class Mirror(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


class MirrorServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64


@pytest.fixture(scope="session")
def mirror_url():
    """The standard library's HTTP server, which answers a POST with its body."""
    with MirrorServer(("127.0.0.1", 0), Mirror) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()
        thread.join()


@pytest.fixture(scope="session")
def redis_port(tmp_path_factory):
    program = shutil.which("redis-server")
    if program is None:
        pytest.fail("redis-server is not on PATH: install it, as with apt install redis-server")
    folder = tmp_path_factory.mktemp("redis")
    log = folder / "log"
    log.touch()
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    options = ["--bind", "127.0.0.1", "--port", str(port), "--save", "", "--logfile", str(log)]
    with subprocess.Popen([program, *options], cwd=folder) as server:
        try:
            # Its own word, not a connection: another program may have taken the port.
            while "Ready to accept connections" not in log.read_text():
                assert server.poll() is None, log.read_text()
                time.sleep(0.01)
            yield port
        finally:
            server.kill()
