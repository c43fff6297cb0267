"""Running a loop's async jobs under asyncio, and not a trio guest. Loop thread only."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import anyio.lowlevel

from .._aio.private import AsyncioLoop
from .._bridge.waiter import declare_no_guest

Publish = Callable[[anyio.lowlevel.EventLoopToken | None], None]


def make_task(
    loop: asyncio.AbstractEventLoop,
    coroutine: Coroutine[Any, Any, None],
    context: Context,
    name: str,
) -> asyncio.Task[None]:
    """Through the loop's task factory, if it has one."""
    if loop.get_task_factory() is None:
        return asyncio.Task(coroutine, loop=loop, context=context, name=name)
    coroutine.__qualname__ = name  # type: ignore[attr-defined]  # Tracers name their spans by it.
    task = context.run(loop.create_task, coroutine)  # Many factories take no keywords.
    task.set_name(name)
    return task


def _is_new(coroutine: Coroutine[Any, Any, None]) -> bool:
    """That of an eager task is not."""
    return inspect.getcoroutinestate(coroutine) == inspect.CORO_CREATED


class AsyncioTasks:
    def __init__(self, aio: AsyncioLoop, publish: Publish) -> None:
        self._aio = aio
        self._publish = publish
        self.open_scope: Callable[[], anyio.CancelScope] = anyio.CancelScope

    def start(self) -> None:
        self._aio.turn.host = declare_no_guest()
        token = anyio.lowlevel.current_token()
        self.open_scope = token.backend_class.create_cancel_scope
        self._publish(token)

    def ensure_started(self) -> None:
        pass

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        ready = self._aio.turn.callbacks.ready
        # The task's first step must come before the next job.
        if self._aio.get_task_factory() is None:
            task = asyncio.Task(coroutine, loop=self._aio, context=context, name=name)
            ready.pop().run()
            return task
        queued = len(ready)
        task = make_task(self._aio, coroutine, context, name)
        if _is_new(coroutine):
            if len(ready) == queued + 1:
                ready.pop().run()
            else:  # The factory queued more, and nothing says which of them is the step.
                self._aio.turn.jobs.hold(True)
                self._aio.call_soon(self._aio.turn.jobs.hold, False)
        return task

    def clock_moved(self) -> None:
        pass

    def seconds_until_busy(self) -> float:
        return math.inf

    async def stop(self) -> None:
        pass
