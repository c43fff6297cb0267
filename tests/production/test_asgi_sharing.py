"""What loops that share an app can do: reach each other's connections, and start things once."""

import asyncio
import contextlib
import functools
import threading
import warnings

import anyio
import httpx
import pytest
from fastapi import FastAPI, Request, WebSocket, WebSocketDisconnect
from support import BACKSTOP, block_until, parked, serving, until
from websockets.sync.client import connect

import loopgroup
from loopgroup.asgi import once, serve

with warnings.catch_warnings(action="ignore"):  # It would rather have httpx2.
    from starlette.testclient import TestClient


@pytest.fixture
def group():
    with loopgroup.EventLoopGroup(2, max_sleep=None, wrong_thread="raise") as group:
        yield group


@contextlib.contextmanager
def served(app, group, **options):
    with (
        anyio.from_thread.start_blocking_portal() as host,
        host.wrap_async_context_manager(serving(serve, app, group, **options)) as server,
    ):
        yield server.port
        host.call(server.drain)


def fetch(port, path="/"):
    return httpx.get(f"http://127.0.0.1:{port}{path}", trust_env=False, verify=False).json()


def test_a_room_as_tutorials_write_it_delivers_every_message_once_and_in_order(group):
    app, members = FastAPI(), []

    @app.websocket("/")
    async def room(websocket: WebSocket):
        await websocket.accept()
        members.append(websocket)
        with contextlib.suppress(WebSocketDisconnect):
            while True:
                text = await websocket.receive_text()
                for member in members:
                    await member.send_text(text)

    with served(app, group) as port, contextlib.ExitStack() as stack:
        url = f"ws://127.0.0.1:{port}/"
        clients = [stack.enter_context(connect(url, proxy=None, max_queue=None)) for _ in range(4)]
        block_until(lambda: len(members) == 4)
        for number in range(50):
            for name, client in enumerate(clients):
                client.send(f"{name} {number}")
        for client in clients:
            heard = [client.recv(BACKSTOP).split() for _ in range(200)]
            for name in "0123":
                assert [int(number) for who, number in heard if who == name] == list(range(50))


def test_a_receive_from_another_loop_that_is_cancelled_loses_no_message(group):
    arrived = threading.Event()

    async def answer(receive, send):
        # This loop is held until the message is on its way back, and is then cancelled.
        receiving = asyncio.ensure_future(receive())
        await asyncio.sleep(0)
        assert arrived.wait(BACKSTOP)
        receiving.cancel()
        await asyncio.wait([receiving])
        assert receiving.cancelled()
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": body})

    async def app(scope, receive, send):
        async def watch():
            await until(lambda: group.loops[0].statistics().turns > turns + 20)
            arrived.set()

        turns = group.loops[0].statistics().turns
        await asyncio.gather(watch(), group.loops[1].run(answer, receive, send))

    with served(app, group, lifespan="off") as port:
        url = f"http://127.0.0.1:{port}/"
        assert httpx.post(url, content=b"kept", trust_env=False, verify=False).text == "kept"


def test_a_plain_endpoint_gets_its_loops_local_value(group):
    app, index = FastAPI(), loopgroup.LoopLocal(object)
    app.get("/plain")(lambda: id(index.get()))
    with served(app, group) as port:
        seen = [fetch(port, "/plain") for _ in range(4)]
    assert seen == [id(loop.submit(index.get).result()) for loop in group.loops] * 2


def test_a_blocked_loop_stalls_only_its_own_connections(group):
    app = FastAPI()

    @app.get("/")
    async def index():
        return loopgroup.current_loop().index

    with served(app, group) as port:
        for blocked in group.loops:
            with parked(blocked):
                assert {fetch(port) for _ in range(4)} == {1 - blocked.index}


def test_overwriting_app_state_is_warned_of_unless_the_value_is_the_same(group, logs):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        app.state.pool, app.state.url = object(), " ".join("ab")
        async with once(Resource().open) as app.state.fresh, shared as app.state.shared:
            yield

    shared = once(Resource().open)
    with served(FastAPI(lifespan=lifespan), group):
        (warning,) = logs.take("--app-per-loop")
    assert "overwrote app.state.fresh, app.state.pool, which" in warning


def test_an_error_that_comes_of_sharing_names_the_flag(group, caplog):
    app, event = FastAPI(), asyncio.Event()

    @app.get("/")
    async def wait():
        with anyio.move_on_after(0.001):
            await event.wait()

    with served(app, group) as port:
        url = f"http://127.0.0.1:{port}/"
        statuses = [httpx.get(url, trust_env=False, verify=False).status_code for _ in range(2)]
    assert statuses == [200, 500]
    assert "different event loop" in caplog.text and "--app-per-loop" in caplog.text


class Resource:
    def __init__(self, failures=0):
        self.failures = failures
        self.events = []

    @contextlib.asynccontextmanager
    async def open(self):
        self.events.append("enter")
        await anyio.sleep(0)
        if self.failures:
            self.failures -= 1
            raise OSError("no database")
        try:
            yield object()
        finally:
            self.events.append("leave")

    @contextlib.asynccontextmanager
    async def open_with_task_group(self):
        async with self.open() as value, anyio.create_task_group() as self.tasks:
            yield value


def app_with(resource_open):
    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with once(resource_open) as value:
            yield {"value": id(value)}

    app = FastAPI(lifespan=lifespan)

    @app.get("/")
    async def value(request: Request):
        return request.state.value

    return app


def test_once_spans_the_loops_and_is_entered_afresh_by_the_next_server(group):
    resource = Resource()
    for runs in range(2):
        with served(app_with(resource.open_with_task_group), group) as port:
            assert fetch(port) == fetch(port)
            assert resource.events == ["enter", "leave"] * runs + ["enter"]
    assert resource.events == ["enter", "leave"] * 2


@pytest.mark.parametrize("first_out", [0, 1])
def test_once_under_test_clients_that_close_in_either_order(host, first_out, monkeypatch):
    monkeypatch.setattr("loopgroup.asgi._once._PATIENCE", 0.01)

    class Plain:
        async def __aenter__(self):
            events.append("enter")

        async def __aexit__(self, *error):
            events.append("leave")

    events = []
    clients = [TestClient(app_with(Plain), backend=host).__enter__() for _ in range(2)]
    clients.pop(first_out).__exit__(None, None, None)
    assert events == ["enter"]
    clients.pop().__exit__(None, None, None)
    assert events == ["enter", "leave"]


@pytest.mark.anyio
async def test_once_is_left_by_the_first_after_the_last_and_a_failed_entry_is_tried_again(group):
    resource, values, release = Resource(failures=1), [], threading.Event()
    shared = once(resource.open_with_task_group)

    async def hold(is_done):
        async with shared as value, shared as again:
            values.extend([value, again])
            await until(is_done)
        resource.events.append(f"{loopgroup.current_loop().index} is out")

    with pytest.raises(OSError, match="no database"):
        await group.run(hold, bool)
    async with group.create_task_group() as tasks:
        tasks.start_soon(hold, lambda: len(values) == 4, loop=group.loops[0])
        await until(lambda: values)
        tasks.start_soon(hold, release.is_set, loop=group.loops[1])
        await until(lambda: len(values) == 4)
        await anyio.sleep(0.01)
        assert resource.events == ["enter", "enter"]
        release.set()
    assert len(set(values)) == 1
    assert resource.events.index("leave") < resource.events.index("0 is out")


@pytest.mark.anyio
async def test_a_failure_in_a_task_of_onces_context_reaches_the_first_holder(group, monkeypatch):
    monkeypatch.setattr("loopgroup.asgi._once._PATIENCE", 0.01)
    resource = Resource()
    shared = once(resource.open_with_task_group)

    async def fail():
        raise OSError("lost the database")

    with pytest.RaisesGroup(OSError):
        async with shared:
            await group.run(shared.__aenter__)
            resource.tasks.start_soon(fail)
            await anyio.sleep_forever()
    await group.run(shared.__aexit__, None, None, None)
    assert resource.events == ["enter", "leave"]


@pytest.mark.anyio
async def test_once_says_what_its_factory_must_be():
    with pytest.raises(TypeError, match="factory"):
        once(None)
    with pytest.raises(TypeError, match="asynccontextmanager"):
        async with once(functools.partial(int)):
            pass


def test_no_lifespan_ends_while_another_loop_has_a_request(group):
    events = []

    async def app(scope, receive, send):
        if scope["type"] == "lifespan":
            for phase in ("startup", "shutdown"):
                await receive()
                events.append(phase)
                await send({"type": f"lifespan.{phase}.complete"})
            return
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"0"})
        await asyncio.sleep(0.1)
        events.append("background")

    with served(app, group) as port:
        fetch(port)
    assert events[2:] == ["background", "shutdown", "shutdown"]
