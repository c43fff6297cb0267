import asyncio
import contextlib
import functools
import random

import aiohttp
import aiologic
import anyio
import httpx
import pytest
import redis.asyncio
import trio
import websockets.asyncio.client
import websockets.asyncio.server
from aiohttp import web
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient

import loopgroup

pytestmark = pytest.mark.anyio


def payloads():
    """Different on each loop, and from one byte to beyond any water mark."""
    source = random.Random(loopgroup.current_loop().index)
    return [source.randbytes(size) for size in (1, 1000, 70_000, 1_000_000)]


async def on_both_loops(group, fn):
    """Neither call begins before the other's loop is ready for it."""
    both = aiologic.Latch(2)

    async def together():
        await both
        return await fn()

    futures = [loop.submit(together) for loop in group.loops]
    return [await future for future in futures]


def other_loops(values):
    return values[1 - loopgroup.current_loop().index]


async def test_httpx(group, mirror_url):
    async def post():
        sent = payloads()
        replies = await asyncio.gather(*(clients.get().post(mirror_url, content=p) for p in sent))
        assert [reply.content for reply in replies] == sent

    async with group.open_per_loop(
        functools.partial(httpx.AsyncClient, trust_env=False)
    ) as clients:
        await on_both_loops(group, post)
        await on_both_loops(group, post)  # On the connections that were kept alive.


async def post_with_aiohttp(url):
    async def post(payload):
        async with session.post(url, data=payload) as reply:
            assert await reply.read() == payload
            return reply.headers.get("Loop")

    async with aiohttp.ClientSession() as session:
        return set(await asyncio.gather(*map(post, payloads() * 2)))


async def test_aiohttp_client(group, mirror_url):
    await on_both_loops(group, lambda: post_with_aiohttp(mirror_url))


async def test_aiohttp_server(group, tmp_path):
    file = tmp_path / "file"
    file.write_bytes(random.Random(0).randbytes(3_000_000))

    async def mirror(request):
        index = str(loopgroup.current_loop().index)
        return web.Response(body=await request.read(), headers={"Loop": index})

    async def send_file(request):
        return web.FileResponse(file)

    @contextlib.asynccontextmanager
    async def serve():
        app = web.Application()
        app.add_routes([web.post("/", mirror), web.get("/file", send_file)])
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            urls[loopgroup.current_loop().index] = f"http://127.0.0.1:{runner.addresses[0][1]}/"
            yield
        finally:
            await runner.cleanup()

    async def visit():
        async with aiohttp.ClientSession() as session:
            for _ in range(2):  # The second shows that reading resumes after sendfile.
                async with session.get(other_loops(urls) + "file") as reply:
                    assert await reply.read() == file.read_bytes()
        return await post_with_aiohttp(other_loops(urls))

    urls = {}
    async with group.open_per_loop(serve):
        assert await on_both_loops(group, visit) == [{"1"}, {"0"}]


async def test_websockets(group):
    async def mirror(peer):
        async for message in peer:
            await peer.send(message)

    @contextlib.asynccontextmanager
    async def serve():
        async with websockets.asyncio.server.serve(mirror, "127.0.0.1", 0) as server:
            ports[loopgroup.current_loop().index] = server.sockets[0].getsockname()[1]
            yield

    async def visit():
        url = f"ws://127.0.0.1:{other_loops(ports)}"
        async with websockets.asyncio.client.connect(url, proxy=None, compression=None) as peer:
            for message in ["text", *payloads()]:
                await peer.send(message)
                assert await peer.recv() == message
            await (await peer.ping())
        return peer.close_code

    ports = {}
    async with group.open_per_loop(serve):
        assert await on_both_loops(group, visit) == [1000, 1000]


async def test_redis(group, redis_port):
    async def trade():
        client, index = clients.get(), loopgroup.current_loop().index
        for payload in payloads():
            await client.set(f"value{index}", payload)
            assert await client.get(f"value{index}") == payload
        async with client.pipeline(transaction=False) as pipeline:
            for _ in range(200):
                pipeline.incr("count")
            counts = await pipeline.execute()
        await client.rpush(f"inbox{1 - index}", f"from {index}")
        assert (await client.blpop(f"inbox{index}"))[1] == b"from %d" % (1 - index)
        return counts

    connect = functools.partial(redis.asyncio.Redis, host="127.0.0.1", port=redis_port)
    async with group.open_per_loop(connect) as clients:
        await group.run(lambda: clients.get().delete("count"))
        first, second = await on_both_loops(group, trade)
    assert sorted(first + second) == list(range(1, 401))


def test_an_asyncio_only_client_from_a_trio_host(group, redis_port):
    connect = functools.partial(redis.asyncio.Redis, host="127.0.0.1", port=redis_port)

    async def main():
        async def call(*command):
            return await clients.get().execute_command(*command)

        async with group.open_per_loop(connect) as clients:
            await group.run(call, "SET", "host", "trio")
            with trio.move_on_after(0.05) as scope:
                await group.run(call, "BLPOP", "nothing", 0)
            assert scope.cancelled_caught
            return [await loop.run(call, "GET", "host") for loop in group.loops]

    assert trio.run(main) == [b"trio", b"trio"]


def test_starlette_test_client(selector):
    def whereabouts():
        return [type(asyncio.get_running_loop()).__module__, len(loopgroup.current_group().loops)]

    async def page(request):
        worker = await loopgroup.current_group().run(lambda: loopgroup.current_loop().name)
        return JSONResponse([*whereabouts(), worker])

    async def socket(peer):
        await peer.accept()
        await peer.send_json([await peer.receive_text(), *whereabouts()])
        await peer.close()

    app = Starlette(routes=[Route("/", page), WebSocketRoute("/socket", socket)])
    options = {"loops": 3, "selector": selector, "name": "app"}
    client = TestClient(app, backend="loopgroup", backend_options=options)
    ours = "loopgroup._aio.private"
    assert client.get("/").json() == [ours, 3, "app-0"]
    with client:  # One portal, and so one group, for the whole block.
        assert [client.get("/").json()[2] for _ in range(2)] == ["app-0", "app-1"]
        with client.websocket_connect("/socket") as peer:
            peer.send_text("hello")
            assert peer.receive_json() == ["hello", ours, 3]


async def test_an_aiologic_lock_shared_by_loops_and_host(group):
    lock = aiologic.Lock()
    total = 0

    async def count():
        nonlocal total
        for _ in range(200):
            async with lock:
                seen = total
                await anyio.lowlevel.checkpoint()
                total = seen + 1

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(count)
        await on_both_loops(group, count)
    assert total == 600


async def test_an_aiologic_queue_shared_by_loops_and_host(group):
    requests, replies = aiologic.Queue(2), aiologic.Queue(2)

    async def double():
        for _ in range(100):
            await replies.async_put(2 * await requests.async_get())

    async def ask():
        for number in range(200):
            await requests.async_put(number)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(on_both_loops, group, double)
        tasks.start_soon(ask)
        answers = [await replies.async_get() for _ in range(200)]
    assert sorted(answers) == list(range(0, 400, 2))
