"""Ways to arrange the order of events across threads."""

import contextlib
import os
import socket
import threading
import time
from importlib.metadata import version

import anyio
import pytest

BACKSTOP = 10  # Seconds after which a wait that should be instant counts as a hang.

# Not by asking loopgroup: if it stepped aside for a new anyio, these tests must fail and say so.
needs_our_backend = pytest.mark.skipif(
    os.environ.get("LOOPGROUP_ANYIO") == "stock"
    or tuple(map(int, version("anyio").split(".")[:2])) < (4, 16),
    reason="anyio's own backend is in use",
)


@contextlib.contextmanager
def parked(loop):
    """Hold a loop's thread inside a job."""
    entered, released = threading.Event(), threading.Event()

    def park():
        entered.set()
        released.wait(6 * BACKSTOP)

    loop.execute(park)
    try:
        assert entered.wait(BACKSTOP)
        yield
    finally:
        released.set()


async def until(condition):
    """Let the host run until something on another thread has happened."""
    with anyio.fail_after(BACKSTOP, shield=True):
        while not condition():
            await anyio.sleep(0.001)


def block_until(condition):
    deadline = time.monotonic() + BACKSTOP
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def tcp_pair():
    """Two ends of a real connection. The second is blocking, with a timeout."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        theirs = socket.create_connection(listener.getsockname(), BACKSTOP)
        ours, _ = listener.accept()
    return ours, theirs


def leaves(error):
    if isinstance(error, BaseExceptionGroup):
        return [leaf for member in error.exceptions for leaf in leaves(member)]
    return [error]


async def echo(stream):
    async for chunk in stream:
        await stream.send(chunk)


@contextlib.asynccontextmanager
async def serving(serve, *args, **options):
    """Run a serve_* call for the length of the block."""
    async with anyio.create_task_group() as tasks:
        yield await tasks.start(
            lambda task_status: serve(*args, **options, task_status=task_status)
        )
        tasks.cancel_scope.cancel()
