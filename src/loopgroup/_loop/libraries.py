"""Running a loop's async jobs under asyncio, and not a trio guest. Loop thread only."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import anyio.lowlevel

from .._aio.private import AsyncioLoop
from .._bridge.waiter import declare_no_guest

Publish = Callable[[anyio.lowlevel.EventLoopToken | None], None]


class AsyncioTasks:
    def __init__(self, aio: AsyncioLoop, publish: Publish) -> None:
        self._aio = aio
        self._publish = publish
        self.open_scope = anyio.CancelScope

    def start(self) -> None:
        self._aio.turn.host = declare_no_guest()
        self.open_scope = type(anyio.CancelScope())
        self._publish(anyio.lowlevel.current_token())

    def ensure_started(self) -> None:
        pass

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        ready = self._aio.turn.callbacks.ready
        task = asyncio.Task(coroutine, loop=self._aio, context=context, name=name)
        ready.pop().run()  # The task's first step, which must come before the next job.
        return task

    def clock_moved(self) -> None:
        pass

    def seconds_until_busy(self) -> float:
        return math.inf

    async def stop(self) -> None:
        pass
