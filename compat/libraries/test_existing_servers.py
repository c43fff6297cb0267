"""Popular servers on two loops, by serve_per_loop. Each tells a client which loop it reached."""

import asyncio
import concurrent.futures
import contextlib
import functools
import http.client
import socket
import ssl
import threading

import anyio
import pytest
import tornado.httpserver
import tornado.web
import trustme
import websockets.asyncio.server
import websockets.sync.client
from aiohttp import web

import loopgroup

pytestmark = pytest.mark.anyio
BACKSTOP = 10


@pytest.fixture(params=[("asyncio", "epoll"), ("trio", "portable")], ids="-".join)
def pairing(request):
    """Two of the four will do, since the host only starts and drains the service."""
    return request.param


@pytest.fixture
def anyio_backend(pairing):
    return pairing[0]


@pytest.fixture
def selector(pairing):
    return pairing[1]


async def work():
    await asyncio.sleep(0.002)  # So that a drain finds requests under way.
    return str(loopgroup.current_loop().index)


@contextlib.asynccontextmanager
async def open_aiohttp(sock, tls, work=work, on_shutdown=()):
    async def answer(request):
        return web.Response(text=await work())

    app = web.Application()
    app.router.add_get("/", answer)
    app.on_shutdown.extend(on_shutdown)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.SockSite(runner, sock, ssl_context=tls).start()
        yield
    finally:
        await runner.cleanup()


def open_websockets(sock, tls):
    async def greet(websocket):  # At once: after that, the library may say "going away".
        await websocket.send(str(loopgroup.current_loop().index))
        await websocket.wait_closed()

    return websockets.asyncio.server.serve(greet, sock=sock, ssl=tls)


def open_streams(sock, tls):
    async def answer(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(b"HTTP/1.0 200 OK\r\nContent-Length: 1\r\n\r\n" + (await work()).encode())

    return asyncio.start_server(answer, sock=sock, ssl=tls)


@contextlib.asynccontextmanager
async def open_tornado(sock, tls):
    """It accepts by itself, and leaves waiting for its connections to the program."""

    class Answer(tornado.web.RequestHandler):
        async def get(self):
            self.write(await work())

    class Server(tornado.httpserver.HTTPServer):
        open_now = 0

        def handle_stream(self, *args):
            self.open_now += 1
            super().handle_stream(*args)

        def on_close(self, connection):
            self.open_now -= 1
            super().on_close(connection)

    server = Server(tornado.web.Application([("/", Answer)]), ssl_options=tls)
    server.add_socket(sock)
    yield
    server.stop()
    while server.open_now:
        await asyncio.sleep(0.002)


def get(sock, tls):
    with tls.wrap_socket(sock, server_hostname="127.0.0.1") if tls else sock as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: here\r\nConnection: close\r\n\r\n")
        with http.client.HTTPResponse(sock) as response:
            response.begin()
            assert response.status == 200
            return int(response.read())


def hear_greeting(sock, tls):
    url = "wss://127.0.0.1/" if tls else "ws://127.0.0.1/"
    with websockets.sync.client.connect(url, sock=sock, ssl=tls) as websocket:
        return int(websocket.recv(BACKSTOP))


LIBRARIES = {
    "aiohttp": (open_aiohttp, get),
    "websockets": (open_websockets, hear_greeting),
    "start_server": (open_streams, get),
    "tornado": (open_tornado, get),
}


@functools.cache
def contexts():
    authority = trustme.CA()
    server, client = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context()
    authority.issue_cert("127.0.0.1").configure_cert(server)
    authority.configure_trust(client)
    # The threaded client of websockets reads and writes one SSL socket at once, and now and then
    # stalls if a session ticket arrives meanwhile. It does so with the stock loop too.
    server.num_tickets = 0
    return server, client


@contextlib.contextmanager
def blocked(loop):
    entered, released = threading.Event(), threading.Event()
    loop.execute(lambda: (entered.set(), released.wait(3 * BACKSTOP)))
    try:
        assert entered.wait(BACKSTOP)
        yield
    finally:
        released.set()


def dial(server, timeout=BACKSTOP):
    sock = socket.create_connection(server.address, timeout)
    sock.settimeout(BACKSTOP)
    return sock


@pytest.mark.parametrize("is_secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("library", LIBRARIES)
async def test_spread_blocked_and_drained_under_load(group, library, is_secure):
    open_server, request = LIBRARIES[library]
    server_tls, client_tls = contexts() if is_secure else (None, None)
    answered, is_draining = threading.Semaphore(0), threading.Event()

    def load():
        """Until it cannot connect. A request that fails once connected raises."""
        for count in range(10_000):
            try:
                sock = dial(server, 0.2)
            except (ConnectionRefusedError, TimeoutError):
                if is_draining.is_set():
                    return count
                continue
            assert request(sock, client_tls) in (0, 1)
            answered.release()

    async with anyio.create_task_group() as tasks:
        server = await tasks.start(group.serve_per_loop, lambda sock: open_server(sock, server_tls))
        if library != "tornado":
            assert sorted(request(dial(server), client_tls) for _ in range(4)) == [0, 0, 1, 1]
        for index, loop in enumerate(group.loops):
            with blocked(loop):
                assert [request(dial(server), client_tls) for _ in range(2)] == [1 - index] * 2
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            clients = [threads.submit(load) for _ in range(8)]
            is_loaded = all(answered.acquire(timeout=BACKSTOP) for _ in range(50))
            is_draining.set()
            await server.drain()
        total = 8 + sum(client.result() for client in clients)
    assert is_loaded
    assert server.statistics().accepted == (0 if library == "tornado" else total)


async def test_aiohttps_own_shutdown_finishes_a_long_request(group):
    has_begun, is_shutting_down = loopgroup.Event(), [loopgroup.Event() for _ in group.loops]

    async def long_work():
        has_begun.set()
        await is_shutting_down[loopgroup.current_loop().index].wait()
        return await work()

    async def on_shutdown(app):
        is_shutting_down[loopgroup.current_loop().index].set()

    async with anyio.create_task_group() as tasks:
        server = await tasks.start(
            group.serve_per_loop, lambda sock: open_aiohttp(sock, None, long_work, [on_shutdown])
        )
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            reply = threads.submit(get, dial(server), None)
            await has_begun.wait()
            await server.drain()
        assert reply.result() in (0, 1)
