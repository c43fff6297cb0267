"""`anyio.to_thread` on the loop's pool."""

from __future__ import annotations

from asyncio import CancelledError, Future
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from math import inf
from typing import Any

import anyio
from anyio.lowlevel import EventLoopToken
from sniffio import current_async_library_cvar

from .._aio.pool import Call, Pool
from .._compat.anyio import real_limiter, threadlocals
from .._tasks.caller import Caller
from .._tasks.checkpoints import checkpoint, require_tasks
from .._tasks.locks import CapacityLimiter, permits_of
from .._tasks.permits import Permits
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
    """It holds a token until the function has returned, whether or not its caller still waits."""

    __slots__ = ("caller", "context", "delivered", "lent", "permits", "token")

    caller: Any  # It is also the token's borrower, so that its task can borrow another.
    context: Any
    token: EventLoopToken | None
    permits: Permits | None  # If the limiter is ours.
    # Loop thread only.
    lent: Any  # If not, the limiter and the borrower.
    delivered: Future[None] | None  # For a caller that waits on after `future` was cancelled.

    def take_free_token(self) -> bool:
        """Without the frames and the yield that the limiter's own method costs."""
        return self.permits is not None and self.permits.try_take(self.caller)

    async def wait_for_token(self, limiter: anyio.CapacityLimiter) -> None:
        try:
            await limiter.acquire_on_behalf_of(self.caller)
        except BaseException:
            self.caller = None  # It has the task, which will have this error, and so this frame.
            raise
        if self.permits is None:
            self.lent = limiter, self.caller

    def invoke(self) -> Any:
        # Only for this call: the thread's next may be the executor's, which has no way back.
        threadlocals.current_token, this_worker.caller = self.token, self.caller
        try:
            return self.context.run(self.fn, *self.args)
        finally:
            del threadlocals.current_token
            this_worker.caller = None

    def let_go(self) -> None:
        self.fn = self.args = self.context = self.token = None

    def report(self) -> None:
        self._give_back_our_token()  # Not left to the loop, which may have closed.
        Call.report(self)

    def deliver(self) -> None:
        Call.deliver(self)
        if self.delivered is not None and not self.delivered.done():
            self.delivered.set_result(None)
        self._give_back_other_token()

    def _give_back_our_token(self) -> None:
        caller, self.caller = self.caller, None
        if self.permits is not None:
            self.permits.give_back(caller)

    def _give_back_other_token(self) -> None:
        if self.lent is not None:
            (limiter, borrower), self.lent = self.lent, None
            limiter.release_on_behalf_of(borrower)

    def submit(self, threads: LoopThreads, fn: Any, args: tuple[Any, ...]) -> Future[Any]:
        """Once it has its token."""
        try:
            self.context, self.token = copy_context(), threads.token
            if current_async_library_cvar.get() is not None:
                self.context.run(current_async_library_cvar.set, None)
            future = self.prepare(self.caller.loop, fn, args)
            threads.pool.submit(self)
        except BaseException:
            if not self.is_admitted:  # A Ctrl-C can come after that.
                self._give_back_our_token()
                self._give_back_other_token()
            raise
        return future


def _new_call(permits: Permits | None) -> _AnyioCall:
    call = _AnyioCall.__new__(_AnyioCall)
    call.caller, call.permits = Caller(), permits
    call.is_limited = call.is_admitted = False
    call.lent = call.delivered = None
    return call


async def run_sync_in_worker_thread(
    func: Callable[..., Any],
    args: tuple[Any, ...],
    abandon_on_cancel: bool = False,
    limiter: anyio.CapacityLimiter | None = None,
) -> Any:
    await checkpoint()
    threads = _loop_threads()
    call = _new_call(threads.permits if limiter is None else permits_of(real_limiter(limiter)))
    if not call.take_free_token():
        await call.wait_for_token(limiter or threads.limiter)
    with new_scope(inf, not abandon_on_cancel):
        try:
            return await call.submit(threads, func, args)
        except CancelledError:  # Task.cancel() passes through a shield.
            while not abandon_on_cancel and call.future is not None:
                call.delivered = Future()
                with suppress(CancelledError):
                    await call.delivered
            raise
