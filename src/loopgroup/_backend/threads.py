"""`anyio.to_thread` on the loop's pool."""

from __future__ import annotations

from asyncio import Future, current_task
from collections.abc import Callable
from contextvars import Context, copy_context
from math import inf
from typing import Any

import anyio
from anyio.lowlevel import EventLoopToken
from sniffio import current_async_library_cvar

from .._aio.pool import Call, Pool
from .._compat.anyio import threadlocals
from .._tasks.caller import Caller
from .._tasks.checkpoints import checkpoint, require_tasks
from .._tasks.locks import CapacityLimiter, permits_of
from .._tasks.scope import new_scope
from .from_thread import this_worker

_DEFAULT_TOKENS = 40


class LoopThreads:
    """What one loop's calls share. Its fields never change."""

    __slots__ = ("limiter", "permits", "pool", "token")

    def __init__(self, loop: Any, backend: Any) -> None:
        self.pool: Pool = loop.worker_pool
        self.token = EventLoopToken(backend, loop)
        self.limiter = CapacityLimiter(_DEFAULT_TOKENS)
        self.permits = permits_of(self.limiter)


def _loop_threads() -> LoopThreads:
    return require_tasks().loop.loopgroup_threads  # type: ignore[no-any-return]


def current_default_thread_limiter() -> CapacityLimiter:
    return _loop_threads().limiter


class _AnyioCall(Call):
    __slots__ = ("caller", "task_context", "token")

    caller: Caller | None
    task_context: Context | None
    token: EventLoopToken | None

    def invoke(self) -> Any:
        # Only for this call: the thread's next may be the executor's, which has no way back.
        threadlocals.current_token, this_worker.caller = self.token, self.caller
        try:
            return self.task_context.run(self.fn, *self.args)  # type: ignore[union-attr]
        finally:
            del threadlocals.current_token
            this_worker.caller = None

    def let_go(self) -> None:
        self.fn = self.args = self.caller = self.task_context = self.token = None


def _submit(threads: LoopThreads, caller: Caller, fn: Any, args: tuple[Any, ...]) -> Future[Any]:
    context = copy_context()
    if current_async_library_cvar.get() is not None:
        context.run(current_async_library_cvar.set, None)
    call = _AnyioCall.__new__(_AnyioCall)
    future = call.prepare(caller.loop, fn, args)
    call.caller, call.task_context, call.token = caller, context, threads.token
    call.is_limited = False
    threads.pool.submit(call)
    return future


async def run_sync_in_worker_thread(
    func: Callable[..., Any],
    args: tuple[Any, ...],
    abandon_on_cancel: bool = False,
    limiter: anyio.CapacityLimiter | None = None,
) -> Any:
    await checkpoint()
    threads, task = _loop_threads(), current_task()
    if limiter is not None or not threads.permits.try_take(task):
        async with limiter or threads.limiter:
            caller = Caller()
            with new_scope(inf, not abandon_on_cancel):
                return await _submit(threads, caller, func, args)
    # The same, without the frames and the yield that taking a free token would cost.
    try:
        caller = Caller()
        with new_scope(inf, not abandon_on_cancel):
            return await _submit(threads, caller, func, args)
    finally:
        threads.permits.give_back(task)
        task = None  # An error's traceback has this frame, and the task will have the error.
