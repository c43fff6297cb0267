"""An unchanged httpx client, with a server in another process. It answers as common.answer()."""

import sys
import time
from functools import partial

import anyio
import httpx
from common import answer, loop_factory

CALLERS = 8


async def measure(url, seconds):
    count = 0

    async def call_until(deadline):
        nonlocal count
        while True:
            assert (await client.get(url)).content == b"hello"
            count += 1
            if time.perf_counter() >= deadline:
                return

    async def call_together(seconds):
        async with anyio.create_task_group() as tasks:
            for _ in range(CALLERS):
                tasks.start_soon(call_until, time.perf_counter() + seconds)

    # Without `verify`, each new client would spend longer on loading certificates than on this.
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        await call_together(0)  # Opens the connections.
        count, began, cpu_began = 0, time.perf_counter(), time.process_time()
        await call_together(seconds)
        return {
            "rate": count / (time.perf_counter() - began),
            "cpu_us": (time.process_time() - cpu_began) / count * 1e6,
        }


def main(library, port):
    if library == "trio":
        options = {"backend": "trio"}
    else:
        options = {"backend_options": {"loop_factory": loop_factory(library)}}
    answer(partial(anyio.run, measure, f"http://127.0.0.1:{port}/", **options))


if __name__ == "__main__":
    main(*sys.argv[1:])
