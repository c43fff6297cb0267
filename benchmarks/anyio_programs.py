"""Unchanged anyio code. `anyio_programs.py PROGRAM LIBRARY` answers as common.answer().

A program is an async generator. It sets up, and yields a function that does one batch of work,
checks it, and returns how many operations that was. Its name is in suites.ANYIO_PROGRAMS.
"""

import asyncio
import contextlib
import sys
import time
from typing import Annotated

import anyio
import anyio.lowlevel
from common import answer, loop_factory

BATCH = 100
CALLERS = 32


async def timeout():
    async def batch():
        for _ in range(BATCH):
            with anyio.move_on_after(60) as scope:
                await anyio.lowlevel.checkpoint()
            assert not scope.cancelled_caught
        return BATCH

    yield batch


async def lock():
    shared = anyio.Lock()

    async def batch():
        for _ in range(BATCH):
            async with shared:
                pass
        assert not shared.locked()
        return BATCH

    yield batch


async def ten_tasks():
    async def child(ran):
        ran.append(None)

    async def batch():
        ran = []
        for _ in range(BATCH // 10):
            async with anyio.create_task_group() as tasks:
                for _ in range(10):
                    tasks.start_soon(child, ran)
        assert len(ran) == BATCH
        return BATCH // 10

    yield batch


async def cancel_group():
    async def batch():
        for _ in range(BATCH):
            async with anyio.create_task_group() as tasks:
                child = tasks.start_soon(anyio.sleep_forever)
                await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
            assert child.status is child.Status.CANCELLED
        return BATCH

    yield batch


async def memory_stream():
    send, receive = anyio.create_memory_object_stream(1)

    async def produce():
        for number in range(BATCH):
            await send.send(number)

    async def batch():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(produce)
            for number in range(BATCH):
                assert await receive.receive() == number
        return BATCH

    with send, receive:
        yield batch


def calls_in_threads(in_thread, callers):
    async def call(results):
        for _ in range(BATCH):
            results.append(await in_thread(abs, -1))

    async def batch():
        results = []
        async with anyio.create_task_group() as tasks:
            for _ in range(callers):
                tasks.start_soon(call, results)
        assert sum(results) == callers * BATCH
        return callers * BATCH

    return batch


async def to_thread():
    yield calls_in_threads(anyio.to_thread.run_sync, CALLERS)


async def to_thread_lone():
    yield calls_in_threads(anyio.to_thread.run_sync, 1)


async def asyncio_to_thread():
    yield calls_in_threads(asyncio.to_thread, CALLERS)


async def fastapi_def():
    from fastapi import Depends, FastAPI

    app = FastAPI()

    def name():
        return "world"

    @app.get("/")
    def index(who: Annotated[str, Depends(name)]):
        return {"hello": who}

    async def call():
        for _ in range(10):
            assert await call_app(app) == b'{"hello":"world"}'

    async def batch():
        async with anyio.create_task_group() as tasks:
            for _ in range(CALLERS):
                tasks.start_soon(call)
        return CALLERS * 10

    yield batch


async def fastapi_middleware():
    from fastapi import FastAPI

    app = FastAPI()

    @app.middleware("http")
    async def add_header(request, call_next):
        response = await call_next(request)
        response.headers["x-served"] = "yes"
        return response

    @app.get("/")
    async def index():
        return {"hello": "world"}

    async def batch():
        assert await call_app(app) == b'{"hello":"world"}'
        return 1

    yield batch


async def call_app(app):
    """One GET, with no server and no client. Return the body."""
    scope = {"type": "http", "method": "GET", "path": "/", "query_string": b"", "headers": []}
    requests, sent = [{"type": "http.request", "body": b""}], []

    async def receive():
        return requests.pop() if requests else await anyio.sleep_forever()

    async def send(message):
        sent.append(message)

    await app(scope, receive, send)
    assert sent[0]["status"] == 200
    return b"".join(message["body"] for message in sent[1:])


async def measure(program, seconds):
    async with contextlib.asynccontextmanager(program)() as batch:
        await batch()
        count, began, cpu_before = 0, time.perf_counter(), time.process_time()
        while (elapsed := time.perf_counter() - began) < seconds or not count:
            count += await batch()
        return {"rate": count / elapsed, "cpu_us": (time.process_time() - cpu_before) / count * 1e6}


def main(name, library):
    on_asyncio = library != "trio"
    options = {"backend_options": {"loop_factory": loop_factory(library)}} if on_asyncio else {}
    backend = "asyncio" if on_asyncio else "trio"
    answer(lambda seconds: anyio.run(measure, globals()[name], seconds, backend=backend, **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
