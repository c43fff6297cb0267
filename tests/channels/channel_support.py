"""Peers and handlers that the channel tests share."""

import asyncio
import contextlib
import random
import socket
import struct
import threading

import anyio
import sniffio
from support import BACKSTOP

import loopgroup

# Far more than the kernel takes for a peer of the `pair` fixture that does not read.
BIG = random.Random(0).randbytes(2 * 1024 * 1024)


def dial(server):
    return socket.create_connection(("127.0.0.1", server.port), BACKSTOP)


def read_exactly(sock, count):
    data = bytearray()
    while len(data) < count and (chunk := sock.recv(min(count - len(data), 1 << 18))):
        data += chunk
    return bytes(data)


def read_to_eof(sock):
    return read_exactly(sock, 1 << 40)


def is_cut_off(sock):
    try:
        return sock.recv(1) == b""
    except ConnectionResetError:
        return True


def reset(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def echoes(server):
    with dial(server) as sock:
        sock.sendall(b"ping\n")
        return read_exactly(sock, 5) == b"ping\n"


async def collect(stream):
    return b"".join([chunk async for chunk in stream])


def settle(loop):
    """Return once the loop has looked at its sockets, and followed up what it found."""
    for _ in range(4):
        loop.submit(int).result(BACKSTOP)


@contextlib.contextmanager
def in_thread(fn, *args):
    """Run `fn` beside the block. Its result is in the list afterwards."""
    result = []
    thread = threading.Thread(target=lambda: result.append(fn(*args)))
    thread.start()
    try:
        yield result
    finally:
        thread.join()


def adding(*handlers):
    return lambda channel: channel.pipeline.add_last(*handlers)


def on_asyncio():
    return sniffio.current_async_library() == "asyncio"


async def cancel_after(steps, call, *, by_task=False):
    """Cancel `call()` after that many of the host's steps. Return its result, or None."""
    if by_task:
        task = asyncio.ensure_future(call())
        for _ in range(steps):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()
    result = None

    async def run():
        nonlocal result
        result = await call()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    return result


class Echo(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)


class Recorder(loopgroup.ChannelHandler):
    """Notes every event and passes it on. Read `events` once the loop is done with it."""

    def __init__(self):
        self.events = []
        self.threads = []

    @property
    def names(self):
        return [event[0] for event in self.events]

    def given(self, name):
        return [event[1] for event in self.events if event[0] == name]


def _recording(name):
    def record(self, ctx, *args):
        self.threads.append(threading.current_thread().name)
        self.events.append((name, *args))
        getattr(loopgroup.ChannelHandler, name)(self, ctx, *args)

    return record


for _name, _member in vars(loopgroup.ChannelHandler).items():
    if callable(_member) and not _name.startswith("_"):
        setattr(Recorder, _name, _recording(_name))
