"""The MCP SDK's client and server over HTTP, both on a loop of ours."""

import contextlib
import socket

import anyio
import httpx2
import mcp
import pytest
import uvicorn
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import Context, MCPServer

import loopgroup

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend(selector):
    return "loopgroup", {"loops": 1, "selector": selector}


@pytest.fixture(params=["auto", "legacy"])
def connect(request, caplog):
    """The two modes are the protocol without sessions, and with them."""

    @contextlib.asynccontextmanager
    async def connect(server):
        app = server.streamable_http_app()
        web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(web.serve, [listener])
                async with (
                    httpx2.AsyncClient(trust_env=False, verify=False) as http,
                    mcp.Client(
                        streamable_http_client(url, http_client=http), mode=request.param
                    ) as client,
                ):
                    yield client
                web.should_exit = True

    yield connect
    assert [each for each in caplog.get_records("call") if each.levelname != "INFO"] == []


async def test_tools_are_called_together_and_report_progress_and_can_be_cancelled(connect):
    server = MCPServer("test")
    started, ended, progress, replies = anyio.Event(), anyio.Event(), [], {}
    assert isinstance(started, loopgroup.Event)  # So this is our backend.

    @server.tool()
    def repeat(text: str, times: int) -> str:
        return text * times

    @server.tool()
    async def count(steps: int, context: Context) -> int:
        for step in range(steps):
            await context.report_progress(step, steps)
        return steps

    @server.tool()
    async def hang() -> None:
        started.set()
        try:
            await anyio.sleep_forever()
        finally:
            ended.set()

    async def call_repeat(times):
        result = await client.call_tool("repeat", {"text": "ab", "times": times})
        replies[times] = result.content[0].text

    async def note(done, total, message):
        progress.append(done)

    with anyio.fail_after(30):
        async with connect(server) as client:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client.call_tool, "hang")
                await started.wait()
                tasks.cancel_scope.cancel()
            await ended.wait()

            sizes = [1, 10, 1000, 200_000]
            async with anyio.create_task_group() as tasks:
                for times in sizes:
                    tasks.start_soon(call_repeat, times)
            assert replies == {times: "ab" * times for times in sizes}

            await client.call_tool("count", {"steps": 3}, progress_callback=note)
            assert progress == [0, 1, 2]
