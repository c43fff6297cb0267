"""`anyio.from_thread`: from a worker back to the loop, under its caller's cancel scopes.

This is not compiled, because it makes tasks, whose coroutines must be Python's own.
"""

from __future__ import annotations

import concurrent.futures
import threading
from asyncio import CancelledError, run_coroutine_threadsafe
from collections.abc import Callable
from typing import Any

import anyio
from sniffio import current_async_library_cvar

from .._compat.anyio import threadlocals
from .._tasks.caller import Caller


class _Worker(threading.local):
    caller: Caller | None = None


this_worker = _Worker()


def check_cancelled() -> None:
    if this_worker.caller is not None:
        this_worker.caller.raise_if_cancelled()


def run_async_from_thread(func: Callable[..., Any], args: tuple[Any, ...], token: Any) -> Any:
    loop, caller = token or threadlocals.current_token.native_token, this_worker.caller
    if loop.is_closed():
        raise anyio.RunFinishedError

    async def call() -> Any:
        current_async_library_cvar.set("asyncio")
        try:
            if caller is None or caller.loop is not loop:
                return await func(*args)
            with caller.adopt():
                return await func(*args)
        except CancelledError as cancellation:
            raise concurrent.futures.CancelledError(str(cancellation)) from None

    return run_coroutine_threadsafe(call(), loop).result()
