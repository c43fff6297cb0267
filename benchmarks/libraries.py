"""Other projects' code, unchanged, on one asyncio loop.

`aiohttp LOOP --port N` serves until it is killed, and so does `aiohttp-per-loop COUNT --port N`, on
a group. `websockets LOOP` and `redis LOOP URL` answer as common.answer().
"""

import argparse
import asyncio
import contextlib
import os
import time

from common import answer, loop_factory, spin

CONNECTIONS = 64
MESSAGE = "x" * 1024


def serve_aiohttp(runner, options):
    from aiohttp import web

    async def hello(request):
        return web.json_response({"hello": "world"})

    app = web.Application()
    app.router.add_get("/", hello)
    site = {"host": "127.0.0.1", "port": options.port, "access_log": None, "print": None}
    web.run_app(app, loop=runner.get_loop(), **site)


async def serve_aiohttp_per_loop(loops, port):
    from aiohttp import web

    import loopgroup

    steps = int(os.environ["SPIN_STEPS"])

    async def hello(request):
        spin(steps)
        return web.json_response({"hello": "world"})

    @contextlib.asynccontextmanager
    async def open_server(sock):
        app = web.Application()
        app.router.add_get("/", hello)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, sock).start()
        yield
        await runner.cleanup()

    async with loopgroup.EventLoopGroup(loops) as group:
        await group.serve_per_loop(open_server, port)


async def round_trips(calls, seconds):
    async def repeat(call):
        count = 0
        while time.perf_counter() < began + seconds:
            assert await call() == MESSAGE
            count += 1
        return count

    began = time.perf_counter()
    counts = await asyncio.gather(*map(repeat, calls))
    return {"rate": sum(counts) / (time.perf_counter() - began)}


def echo_websockets(runner, options):
    """Both ends are on the loop that is measured."""
    from websockets.asyncio.client import connect
    from websockets.asyncio.server import serve

    async def echo(connection):
        async for message in connection:
            await connection.send(message)

    async def open_client(port):
        connection = await connect(f"ws://127.0.0.1:{port}", proxy=None)

        async def call():
            await connection.send(MESSAGE)
            return await connection.recv()

        return call

    async def open_all():
        server = await serve(echo, "127.0.0.1", 0, compression=None)
        return [await open_client(server.sockets[0].getsockname()[1]) for _ in range(CONNECTIONS)]

    calls = runner.run(open_all())
    answer(lambda seconds: runner.run(round_trips(calls, seconds)))


def get_from_redis(runner, options):
    import redis.asyncio

    client = redis.asyncio.from_url(options.url, decode_responses=True)
    runner.run(client.set("key", MESSAGE))
    calls = [lambda: client.get("key")] * CONNECTIONS
    answer(lambda seconds: runner.run(round_trips(calls, seconds)))


def main():
    works = {"aiohttp": serve_aiohttp, "websockets": echo_websockets, "redis": get_from_redis}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=[*works, "aiohttp-per-loop"])
    parser.add_argument("loop")
    parser.add_argument("url", nargs="?")
    parser.add_argument("--port", type=int)
    options, _ = parser.parse_known_args()  # Every HTTP case is also given uvicorn's log flags.
    if options.work == "aiohttp-per-loop":
        return asyncio.run(serve_aiohttp_per_loop(int(options.loop), options.port))
    with asyncio.Runner(loop_factory=loop_factory(options.loop)) as runner:
        works[options.work](runner, options)


if __name__ == "__main__":
    main()
