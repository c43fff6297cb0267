"""anyio's worker threads, told about our cancel scopes."""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any

import anyio
import sniffio
from anyio.lowlevel import EventLoopToken

from .._compat.anyio import AsyncIOBackend, threadlocals
from .._tasks.caller import Caller


class _Worker(threading.local):
    caller: Caller | None = None


_worker = _Worker()


async def run_sync_in_worker_thread(
    backend: Any,
    func: Callable[..., Any],
    args: tuple[Any, ...],
    abandon_on_cancel: bool = False,
    limiter: anyio.CapacityLimiter | None = None,
) -> Any:
    caller = Caller()

    def work() -> Any:
        threadlocals.current_token = EventLoopToken(backend, caller.loop)
        threadlocals.current_cancel_scope, _worker.caller = None, caller
        try:
            return func(*args)
        finally:
            _worker.caller = None

    limiter = limiter or backend.current_default_thread_limiter()
    return await AsyncIOBackend.run_sync_in_worker_thread(work, (), abandon_on_cancel, limiter)


def check_cancelled() -> None:
    if _worker.caller is not None:
        _worker.caller.raise_if_cancelled()


def run_async_from_thread(func: Callable[..., Any], args: tuple[Any, ...], token: Any) -> Any:
    loop, caller = token or threadlocals.current_token.native_token, _worker.caller
    if loop.is_closed():
        raise anyio.RunFinishedError

    async def call() -> Any:
        sniffio.current_async_library_cvar.set("asyncio")
        try:
            if caller is None or caller.loop is not loop:
                return await func(*args)
            with caller.adopt():
                return await func(*args)
        except asyncio.CancelledError as cancellation:
            raise concurrent.futures.CancelledError(str(cancellation)) from None

    return asyncio.run_coroutine_threadsafe(call(), loop).result()
