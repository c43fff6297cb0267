"""The last things that a loop does, once it takes no more work."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import cast

from .._aio.private import AsyncioLoop
from .._errors import logger
from .._socket.closing import CLOSE_TIMEOUT, close
from .._socket.connection import Connection
from .._socket.linger import linger_before_exit, stop_lingering
from .._turn.job import Job, Stage

# Once the time is up, tasks are cancelled in each of this many turns, and then left.
_LAST_TURNS = 16


class Teardown:
    """Loop thread only, but for the fields marked otherwise."""

    def __init__(self, aio: AsyncioLoop) -> None:
        self._aio = aio
        self._turn = aio.turn
        self._jobs = aio.turn.jobs
        self._connections = cast("set[Connection]", aio.turn.connections)
        self._change: asyncio.Future[None] | None = None
        self._begun = False
        self._out_of_time = False
        self.cancelled_tasks = 0
        # Only ever set to true, by any thread.
        self.abort_channels = False
        # Any thread, holding the job queue's lock. None once the hooks have run.
        self.hooks: deque[tuple[Callable[[], object], Context]] | None = deque()

    def begin(self) -> None:
        self._begun = True
        self.notify()

    def hurry(self) -> None:
        """The shutdown timeout has passed."""
        self._out_of_time = self.abort_channels = True
        self._jobs.cancel_all()
        self.notify()

    async def run(self, stop_library: Callable[[], Awaitable[None]]) -> None:
        await self._until(lambda: self._begun)
        with self._jobs.lock:
            self._jobs.on_idle.append(self._notify_from_any_thread)
        self._turn.on_connection_gone = self.notify
        await self._until(lambda: not self._jobs.unfinished)
        await self._cancel_stray_tasks()
        await self._close_channels()
        await self._run_hooks()
        await stop_library()
        await self._cancel_stray_tasks()
        await self._close_async_generators()
        await self._close_channels()
        await self._let_sockets_linger()
        await self._aio.shutdown_default_executor()

    def without_turns(self) -> None:
        """Finish whatever is left by hand. After run(), that is only late internal calls."""
        for call in self._jobs.close():
            self._turn.run_step(call)
        for connection in list(self._connections):
            connection.abort()
        self._turn.run_batch()
        stop_lingering(self._turn)

    def notify(self, _cause: object = None) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

    def _notify_from_any_thread(self) -> None:
        self._jobs.post(self.notify)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._change = self._aio.create_future()
            try:
                await self._change
            except asyncio.CancelledError:
                pass  # Code that cancels asyncio.all_tasks() must not end the loop.

    async def _cancel_stray_tasks(self) -> None:
        root = {asyncio.current_task()}
        while strays := asyncio.all_tasks(self._aio) - root:
            self.cancelled_tasks += len(strays)
            for task in strays:
                task.cancel()
                task.add_done_callback(self.notify)
            await self._until(lambda: self._out_of_time or all(task.done() for task in strays))
            if self._out_of_time:
                for _ in range(_LAST_TURNS):
                    await asyncio.sleep(0)
                    for task in asyncio.all_tasks(self._aio) - root:
                        task.cancel()
                for task in asyncio.all_tasks(self._aio) - root:
                    logger.warning("giving up on %r, which ignores its cancellation", task)
                return

    async def _close_async_generators(self) -> None:
        closing = asyncio.Task(self._aio.shutdown_asyncgens())
        closing.add_done_callback(self.notify)
        await asyncio.sleep(0)  # Each gets its first step, even if the time is up.
        await self._until(lambda: self._out_of_time or closing.done())
        await self._cancel_stray_tasks()

    async def _close_channels(self) -> None:
        connections = self._connections
        while connections:
            closing, aborting = list(connections), self.abort_channels
            for connection in closing:
                if aborting:
                    connection.abort()
                elif not connection.receiver.on_loop_closing():
                    close(connection, CLOSE_TIMEOUT)

            def changed(closing: list[Connection] = closing, aborting: bool = aborting) -> bool:
                while closing and closing[-1] not in connections:
                    closing.pop()
                return not closing or aborting != self.abort_channels

            await self._until(changed)

    async def _let_sockets_linger(self) -> None:
        while not self.abort_channels and linger_before_exit(self._turn):
            await asyncio.sleep(0)

    async def _run_hooks(self) -> None:
        while True:
            with self._jobs.lock:
                if not self.hooks:
                    self.hooks = None
                    return
                hook, context = self.hooks.popleft()
            job = Job(self._jobs, hook, (), context)
            # Posted, so that the hook does not run inside this task.
            self._jobs.post(self._start_hook, job)
            await self._until_ended(job)

    def _start_hook(self, job: Job) -> None:
        job.stop_requested = self._out_of_time  # Not yet shared with any other thread.
        self._jobs.start_now(job)

    async def _until_ended(self, job: Job) -> None:
        await self._until(lambda: job.stage == Stage.ENDED and not self._jobs.unfinished)
