"""A TCP stream's calls from outside its own loop, which the wrong-thread policy may refuse."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from ..._compat.asyncio import running_loop
from ..._turn.callbacks import new_handle
from ..._turn.wrong_thread import refusal
from .stream_io import StreamIO

T = TypeVar("T")


async def receive(io: StreamIO, max_bytes: int) -> bytes:
    # The bytes stay where they are until this task has them, so a cancellation loses none.
    data = await _run_on_own_loop(io, "stream.receive()", _peek, io, max_bytes)
    io.skip(len(data))
    return data


async def _peek(io: StreamIO, max_bytes: int) -> bytes:
    arrival = io.begin_receive()
    try:
        await arrival
    finally:
        io.end_receive()
    return io.peek(max_bytes)


async def send(io: StreamIO, method: Callable[[Any], Coroutine[Any, Any, None]], item: Any) -> None:
    await checkpoint_if_cancelled()
    copy = bytes(item) if isinstance(item, bytearray | memoryview) else item
    await _run_on_own_loop(io, "stream.send()", method, copy)


async def send_eof(io: StreamIO, method: Callable[[], Coroutine[Any, Any, None]]) -> None:
    await _run_on_own_loop(io, "stream.send_eof()", method)


def close(io: StreamIO) -> None:
    callbacks = io.connection.turn.callbacks
    if callbacks.is_foreign():
        callbacks.complain("stream.aclose()")
        close_soon(io)
    elif io.loop.is_closed():
        close_soon(io)
    else:  # Its loop is not running, so nobody else is using the connection.
        io.close()


def close_soon(io: StreamIO) -> None:
    """From any thread, and from a finalizer, which may have interrupted the loop's own work."""
    if not _post(io, io.close):
        io.is_closed = True
        io.connection.sock.close()


async def _run_on_own_loop(
    io: StreamIO, name: str, fn: Callable[..., Coroutine[Any, Any, T]], *args: Any
) -> T:
    callbacks = io.connection.turn.callbacks
    if io.is_closed:
        raise anyio.ClosedResourceError
    io.require_open()
    if not callbacks.is_foreign():
        state = "closed" if io.loop.is_closed() else "not running"
        raise RuntimeError(
            f"{name}: the event loop that opened this stream is {state}. Open a new stream, or a "
            "new client, on the loop that uses it."
        )
    if running_loop() is None:  # Under trio.
        raise refusal(name, callbacks.thread_id)
    callbacks.complain(name)
    call = _Call()
    io.loop.when_closed.append(call.end)  # A loop can be closed with its tasks unfinished.
    try:
        if _post(io, call.start, fn, args):
            await call.ended.wait()
    except BaseException:
        _post(io, call.cancel)  # At once, so that it is ahead of this task's next call.
        raise
    finally:
        io.loop.when_closed.remove(call.end)
    if call.task is None or not call.task.done() or call.task.cancelled():
        raise anyio.BrokenResourceError("the stream's loop has shut down")
    result: T = call.task.result()
    return result


class _Call:
    """A task on the stream's loop, which the caller's loop waits for."""

    task: asyncio.Task[Any] | None = None  # The stream's loop only, until `ended` is set.

    def __init__(self) -> None:
        self._callers_loop = asyncio.get_running_loop()
        self.ended = asyncio.Event()  # The caller's loop only.

    def start(self, fn: Callable[..., Coroutine[Any, Any, Any]], args: tuple[Any, ...]) -> None:
        self.task = asyncio.Task(fn(*args))
        self.task.add_done_callback(self._report)

    def cancel(self) -> None:
        if self.task is not None:
            self.task.cancel()

    def _report(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled():
            task.exception()  # If the caller has left, its next call meets the same.
        self.end()

    def end(self) -> None:
        with contextlib.suppress(RuntimeError):  # Its loop has closed.
            self._callers_loop.call_soon_threadsafe(self.ended.set)


def _post(io: StreamIO, fn: Callable[..., None], *args: Any) -> bool:
    return io.connection.turn.callbacks.post(new_handle(fn, args, Context()))
