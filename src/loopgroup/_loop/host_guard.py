"""The wrong-thread policy, for the trio run or asyncio loop where a block was opened.

A job that sets an event of the host's reaches that loop's `call_soon`, which would queue
the callback and leave the loop asleep.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import Context
from threading import get_ident
from typing import Any

from .._aio.private import AsyncioLoop
from .._bridge.waiter import in_trio, running_task
from .._errors import WrongThreadError
from .._turn.wrong_thread import WrongThreadPolicy, pass_on_if_done


class _Guard:
    def __init__(self, loop: asyncio.AbstractEventLoop, policy: WrongThreadPolicy) -> None:
        self._loop = loop
        self._policy = policy
        self._stock = loop.call_soon
        self._thread_id = get_ident()
        self.blocks = 0  # The host's thread only.

    def call_soon(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        if get_ident() != self._thread_id:
            return self._hand_over(callback, args, context)
        if len(args) == 1:  # A future's callback. Spelled out, it needs no dict.
            return self._stock(callback, args[0], context=context)
        return self._stock(callback, *args, context=context)

    def _hand_over(self, callback: Any, args: tuple[Any, ...], context: Context | None) -> Any:
        loop = self._loop
        try:
            if loop.is_running():
                strict = loop.get_debug()
                self._policy.complain("loop.call_soon()", self._thread_id, must_raise=strict)
        except WrongThreadError:
            pass_on_if_done(callback, args, context)
            raise
        return loop.call_soon_threadsafe(callback, *args, context=context)


def guarded_host(policy: WrongThreadPolicy) -> contextlib.AbstractContextManager[None]:
    """Watch whatever runs the calling task, if there is one."""
    if running_task() is None:
        return contextlib.nullcontext()
    if in_trio():
        from .trio_guard import guarded_run  # Only now, because it imports trio.

        return guarded_run()
    loop = asyncio.get_running_loop()
    # Ours guards itself. Another kind's call_soon_threadsafe might call its call_soon.
    if isinstance(loop, AsyncioLoop) or not (
        isinstance(loop, asyncio.BaseEventLoop) or type(loop).__module__ == "uvloop"
    ):
        return contextlib.nullcontext()
    return _guarded_loop(loop, policy)


@contextlib.contextmanager
def _guarded_loop(loop: asyncio.AbstractEventLoop, policy: WrongThreadPolicy) -> Iterator[None]:
    patches = vars(loop)
    if "call_soon" not in patches:
        patches["call_soon"] = _Guard(loop, policy).call_soon
    guard = getattr(patches["call_soon"], "__self__", None)
    if not isinstance(guard, _Guard):
        yield  # Somebody else's patch.
        return
    guard.blocks += 1
    try:
        yield
    finally:
        guard.blocks -= 1
        if not guard.blocks and patches.get("call_soon") == guard.call_soon:
            del patches["call_soon"]
