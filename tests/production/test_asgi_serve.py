import asyncio
import contextlib
import functools
import socket
import ssl
import sysconfig
import threading

import anyio
import pytest
import trustme
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.tls import TLSStream
from support import BACKSTOP, serving, until

import loopgroup
from loopgroup.asgi import _service, _uvicorn, _worker, serve

pytestmark = pytest.mark.anyio


@pytest.fixture
def make_group():
    """On one selector, since nothing here depends on which."""
    with contextlib.ExitStack() as stack:

        def make(loops=2, **options):
            group = loopgroup.EventLoopGroup(loops, max_sleep=None, **options)
            stack.callback(group.shutdown)
            return group

        yield make


class App:
    """`/held` waits for `release` before it answers, and `/background` after."""

    def __init__(self, fails=None):
        self.fails = fails
        self.release = threading.Event()
        self._lock = threading.Lock()
        self._events = []  # Any thread, holding _lock.

    @property
    def events(self):
        with self._lock:
            return list(self._events)

    def note(self, event):
        event = f"{event} {loopgroup.current_loop().index}"
        with self._lock:
            self._events.append(event)
        if event == self.fails:
            raise OSError("no database")

    async def hold(self):
        self.note("held")
        try:
            while not self.release.is_set():
                await asyncio.sleep(0.001)
        except asyncio.CancelledError:
            self.note("cancelled")
            raise
        self.note("released")

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            scope["state"]["home"] = loopgroup.current_loop().index
            for phase in ("startup", "shutdown"):
                await receive()
                try:
                    self.note(phase)
                except OSError:
                    await send({"type": f"lifespan.{phase}.failed", "message": "a traceback"})
                    raise
                await send({"type": f"lifespan.{phase}.complete"})
            return
        if scope["path"] == "/held":
            await self.hold()
        home = scope["state"].get("home")
        body = f"{scope['scheme']} {loopgroup.current_loop().index} {home}\n".encode()
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        if scope["path"] == "/background":
            await self.hold()


class Client:
    def __init__(self, stream):
        self.stream = stream
        self._input = BufferedByteReceiveStream(stream)

    async def send(self, path="/"):
        await self.stream.send(f"GET {path} HTTP/1.1\r\nhost: a\r\n\r\n".encode())

    async def answer(self):
        with anyio.fail_after(BACKSTOP):
            self.head = (await self._input.receive_until(b"\r\n\r\n", 1000)).decode().lower()
            return (await self._input.receive_until(b"\n", 1000)).decode()

    async def get(self, path="/"):
        await self.send(path)
        return await self.answer()

    async def closed(self):
        # Sooner than uvicorn's keep-alive timeout would close it.
        with anyio.fail_after(4), pytest.raises((anyio.EndOfStream, anyio.BrokenResourceError)):
            await self._input.receive()


@contextlib.asynccontextmanager
async def connect(server):
    async with await anyio.connect_tcp("127.0.0.1", server.port) as stream:
        yield Client(stream)


@contextlib.asynccontextmanager
async def serving_to_its_end(app, group, **options):
    """Leaving the block waits for serve() to return by itself."""
    with anyio.fail_after(BACKSTOP):
        async with anyio.create_task_group() as tasks:
            yield await tasks.start(functools.partial(serve, app, group, **options)), tasks


async def test_connections_are_balanced_and_see_their_own_loops_state(group):
    app = App()
    async with serving(serve, app, group) as server:
        assert isinstance(server, loopgroup.Server)
        assert server.address[0] == "127.0.0.1"
        assert app.events == ["startup 0", "startup 1"]
        for expected in ("http 0 0", "http 1 1", "http 0 0"):
            async with connect(server) as client:
                assert await client.get() == await client.get() == expected
                assert "date: " in client.head
    assert sorted(app.events[2:]) == ["shutdown 0", "shutdown 1"]


@pytest.mark.parametrize("by", ["server", "group"])
async def test_draining_closes_idle_connections_and_lets_requests_finish(group, by):
    app = App()
    async with (
        serving_to_its_end(app, group) as (server, tasks),
        connect(server) as busy,
        connect(server) as idle,
    ):
        await idle.get()
        await busy.send("/held")
        await until(lambda: "held 0" in app.events)
        if by == "server":
            tasks.start_soon(server.drain)
        else:
            group.shutdown_gracefully()
        await idle.closed()
        app.release.set()
        assert await busy.answer() == "http 0 0"
        await busy.closed()
    assert app.events[3] == "released 0"
    assert sorted(app.events[4:]) == ["shutdown 0", "shutdown 1"]


async def test_a_drain_serves_the_first_request_of_a_new_connection(make_group, monkeypatch):
    monkeypatch.setattr(_worker, "_TICK", 60)
    async with (
        serving_to_its_end(App(), make_group(1)) as (server, tasks),
        connect(server) as new,
        connect(server) as idle,
    ):
        await idle.get()
        tasks.start_soon(server.drain)
        await idle.closed()
        assert await new.get() == "http 0 0"
        assert "connection: close" in new.head


async def test_a_connection_that_never_speaks_does_not_hold_a_drain(group, monkeypatch):
    monkeypatch.setattr(_worker, "_TICK", 0.01)
    async with serving_to_its_end(App(), group) as (server, _), connect(server) as silent:
        await server.drain()
        await silent.closed()


async def test_a_drain_waits_for_background_tasks(make_group):
    app = App()

    async def drain():
        await server.drain()
        assert "released 0" in app.events

    async with serving_to_its_end(app, make_group(1)) as (server, tasks), connect(server) as client:
        await client.get("/background")
        tasks.start_soon(drain)
        await client.closed()
        await until(lambda: not server.statistics().connections)
        app.release.set()
    assert app.events == ["startup 0", "held 0", "released 0", "shutdown 0"]


@pytest.mark.parametrize("path", ["/held", "/background"])
@pytest.mark.parametrize("by", ["timeout", "option", "cancel", "group"])
async def test_cutting_short_cancels_requests_before_the_lifespan_ends(make_group, logs, by, path):
    app, group = App(), make_group(1)
    options = {"timeout_graceful_shutdown": 0.01} if by == "option" else {}
    async with (
        serving_to_its_end(app, group, **options) as (server, tasks),
        connect(server) as client,
    ):
        await client.send(path)
        await until(lambda: "held 0" in app.events)
        if by == "cancel":
            tasks.cancel_scope.cancel()
        elif by == "group":
            group.shutdown_gracefully(timeout=0.01)
        else:
            await server.drain(0.01 if by == "timeout" else None)
    assert app.events == ["startup 0", "held 0", "cancelled 0", "shutdown 0"]
    assert logs.take("cancelled 1 unfinished request")
    logs.take("still busy at the shutdown timeout")  # If the group looked in mid-callback.


async def test_a_failed_start_up_undoes_the_others_and_frees_the_socket(make_group):
    app = App(fails="startup 1")
    with socket.create_server(("127.0.0.1", 0)) as sock:
        with pytest.raises(RuntimeError, match="on loopgroup-1: OSError: no database") as raised:
            await serve(app, make_group(3), sock=sock)
        assert sock.fileno() == -1
    assert isinstance(raised.value.__cause__, OSError)
    assert app.events == ["startup 0", "startup 1", "shutdown 0"]


class Drains:
    """A task_status that ends the service as soon as it has started."""

    def __init__(self, group):
        self.started = lambda server: group.execute(server.drain)


async def test_a_failed_shutdown_is_raised(group):
    app = App(fails="shutdown 0")
    with pytest.raises(RuntimeError, match="shutdown failed on loopgroup-0"):
        await serve(app, group, task_status=Drains(group))
    assert "shutdown 1" in app.events


async def test_shutdown_timeout_bounds_a_lifespans_shutdown(make_group):
    cancelled = threading.Event()

    async def app(scope, receive, send):
        await receive()
        await send({"type": "lifespan.startup.complete"})
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    group = make_group(1, shutdown_timeout=0.1)
    with pytest.raises(RuntimeError, match="raise the group's shutdown_timeout"):
        await serve(app, group, task_status=Drains(group))
    await until(cancelled.is_set)


async def test_an_app_may_have_no_lifespan_unless_one_is_required(group):
    async def app(scope, receive, send):
        assert scope["type"] == "http"
        await App()(scope, receive, send)

    async with serving(serve, app, group) as server, connect(server) as client:
        assert await client.get() == "http 0 None"
    with pytest.raises(RuntimeError, match=r"startup failed .* AssertionError"):
        await serve(app, group, lifespan="on")


async def test_a_failing_request_or_bad_input_costs_one_connection(make_group):
    async with serving(serve, App(fails="held 0"), make_group(1)) as server:
        for request, status in [(b"GET /held HTTP/1.0\r\n\r\n", b"500"), (b"\0\r\n\r\n", b"400")]:
            async with connect(server) as client:
                await client.stream.send(request)
                assert (await client.stream.receive()).split()[1] == status
        async with connect(server) as client:
            assert await client.get() == "http 0 0"


async def test_tls_on_a_unix_socket(group, tmp_path):
    authority = trustme.CA()
    ours = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    theirs = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("localhost").configure_cert(ours)
    authority.configure_trust(theirs)
    async with (
        serving(serve, App(), group, uds=tmp_path / "s", tls=ours),
        await anyio.connect_unix(tmp_path / "s") as plain,
    ):
        stream = await TLSStream.wrap(plain, hostname="localhost", ssl_context=theirs)
        assert await Client(stream).get() == "https 0 0"
    assert not (tmp_path / "s").exists()


async def test_max_connections_counts_all_loops(group):
    async with serving(serve, App(), group, max_connections=1) as server, connect(server) as first:
        await first.get()
        async with connect(server) as second:
            await second.closed()


async def test_bad_arguments_name_their_remedy(group, make_group):
    app = App()
    for options, kind, text in [
        ({"workers": 2}, TypeError, "give the group that many loops"),
        ({"prot": 1}, TypeError, "prot is an option of neither"),
        ({"port": 1, "uds": "s"}, ValueError, "pass only one"),
        ({"max_connections": 0}, ValueError, "at least 1"),
        ({"timeout_graceful_shutdown": -1}, ValueError, "0 or more"),
        ({"http": "absent:Protocol"}, ImportError, "install it"),
    ]:
        with pytest.raises(kind, match=text):
            await serve(app, group, **options)
    with pytest.raises(ValueError, match="without library"):
        await serve(app, make_group(library="trio"))
    assert app.events == []


@pytest.mark.parametrize("is_free_threaded", [0, 1])
async def test_start_up_says_when_the_gil_came_back(group, logs, monkeypatch, is_free_threaded):
    real = sysconfig.get_config_var
    build = {"Py_GIL_DISABLED": is_free_threaded}
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: build.get(name, real(name)))
    monkeypatch.setattr(_service, "gil_is_on", lambda: True)
    monkeypatch.setattr(_service, "_gil_was_asked_for", lambda: False)
    async with serving(serve, App(), group):
        assert len(logs.take("turned the GIL back on")) == is_free_threaded


def test_uvicorns_undocumented_names_are_where_we_expect():
    config = _uvicorn.load(App(), {})
    for name in ("loaded_app", "http_protocol_class", "encoded_headers", "ssl", "asgi_version"):
        assert hasattr(config, name), f"uvicorn.Config.{name} has moved: see asgi/_uvicorn.py"
    for name in ("connections", "tasks", "default_headers", "lame_duck"):
        assert hasattr(_uvicorn.ServerState(), name), f"uvicorn's ServerState.{name} has moved"
    with loopgroup.EventLoopGroup(1) as group:
        protocol = group.submit(_uvicorn.Protocols(config, {}).create).result()
    for name in ("cycle", "transport", "retire", "shutdown"):
        assert hasattr(protocol, name), f"{type(protocol).__name__}.{name} has moved"
    assert protocol.app is config.loaded_app, "something stands between uvicorn and the app"
