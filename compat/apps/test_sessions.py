"""Apps that keep sessions in memory, served with no flags and used by their own clients."""

import asyncio
import contextlib
import json
import re
import sysconfig

import mcp
import pytest
import socketio
from processes import asgi, get
from servers import SITES
from support import BACKSTOP

CLIENTS, ROUNDS = 6, 10


@contextlib.contextmanager
def serving(app):
    with asgi(app, cwd=SITES, env={"UVICORN_PORT": "0"}) as process:
        yield process, f"http://127.0.0.1:{process.port()}"
        if process.poll() is None:
            process.terminate()
        assert process.finish() == 0
        assert not re.search('WARNING|ERROR|Traceback|HTTP/1.1" 5', process.output)


def run(client):
    return asyncio.run(asyncio.wait_for(client, BACKSTOP))


def test_an_mcp_server_answers_several_clients_at_once():
    async def add_up(url, a):
        async with mcp.Client(f"{url}/mcp") as client:
            results = [await client.call_tool("add", {"a": a, "b": b}) for b in range(ROUNDS)]
        assert [int(each.content[0].text) for each in results] == [a + b for b in range(ROUNDS)]

    async def main(url):
        await asyncio.gather(*(add_up(url, a) for a in range(CLIENTS)))

    with serving("calculator:app") as (_, url):
        run(main(url))


def test_a_socketio_room_reaches_members_that_poll_and_members_on_websockets():
    async def main(url):
        async with contextlib.AsyncExitStack() as stack:
            members = []
            for transports in [["polling"], ["websocket"], None] * (CLIENTS // 3):
                member = await stack.enter_async_context(
                    socketio.AsyncSimpleClient(reconnection=False)
                )
                await member.connect(url, transports=transports)
                await member.call("join")
                members.append(member)
            for number in range(ROUNDS):
                await members[number % CLIENTS].call("say", number)
                assert [await each.receive() for each in members] == [["said", number]] * CLIENTS
            # One that polls would take half a minute to hang up, or to end its tasks.
            for member in members:
                has_left = asyncio.Event()
                member.client.on("disconnect", lambda reason, event=has_left: event.set())
                await member.emit("leave")
                await has_left.wait()

    with serving("lobby:app") as (_, url):
        run(main(url))


@pytest.mark.skipif(
    bool(sysconfig.get_config_var("Py_GIL_DISABLED")), reason="NiceGUI's JSON library has no wheel"
)
def test_nicegui_updates_a_page_at_a_click_and_can_stop_the_server(monkeypatch):
    monkeypatch.delenv("PYTEST_CURRENT_TEST")  # NiceGUI behaves differently under it.

    async def click(url, page):
        client_id = re.search(r"""client_id['"]: ['"]([\w-]+)""", page)[1]
        found = re.search(r'"(\d+)":{"tag":"q-btn".*?"listener_id":(\d+)', page)
        button, listener_id = map(int, found.groups())
        async with socketio.AsyncSimpleClient() as browser:
            query = f"client_id={client_id}&tab_id=t&document_id=d&implicit_handshake=true"
            await browser.connect(f"{url}?{query}", socketio_path="/_nicegui_ws/socket.io")
            event = {"client_id": client_id, "id": button, "listener_id": listener_id, "args": []}
            await browser.emit("event", event)
            while "pressed" not in json.dumps(await browser.receive()):
                pass

    with serving("counter:app") as (process, url):
        run(click(url, get(process.port())))
        get(process.port(), method="POST", path="/quit")
        assert process.wait(BACKSTOP) == 0
