"""What a loop's async jobs run under: asyncio itself, or trio as its guest. Loop thread only."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import anyio.lowlevel
import outcome
import trio

from .._aio.private import AsyncioLoop
from .._bridge.waiter import declare_no_guest
from .._turn.clock import Clock

Publish = Callable[[anyio.lowlevel.EventLoopToken], None]


class AsyncioTasks:
    def __init__(self, aio: AsyncioLoop) -> None:
        self._aio = aio

    def start(self, publish: Publish) -> None:
        declare_no_guest()
        publish(anyio.lowlevel.current_token())

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        ready = self._aio.turn.callbacks.ready
        task = asyncio.Task(coroutine, loop=self._aio, context=context, name=name)
        # The task has just queued its first step, which must come before the next job.
        if self._aio.get_debug():  # Then it went through asyncio's own checks, to another list.
            self._aio.turn.jobs.hold(True)
            self._aio.call_soon(self._aio.turn.jobs.hold, False)
        else:
            ready.pop().run()
        return task

    def clock_moved(self) -> None:
        pass

    def seconds_until_busy(self) -> float:
        return math.inf

    async def stop(self) -> None:
        pass


class _TrioClock(trio.abc.Clock):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self._clock.now()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        return 0.0 if deadline <= self._clock.now() else math.inf


class TrioGuest:
    def __init__(
        self, aio: AsyncioLoop, clock: Clock | None, on_crash: Callable[[BaseException], None]
    ) -> None:
        self._aio = aio
        self._jobs = aio.turn.jobs
        self._clock = clock
        self._on_crash = on_crash
        self._stop = trio.Event()
        self._ended: asyncio.Future[None] = aio.create_future()
        self._token: trio.lowlevel.TrioToken | None = None  # Set once; any thread reads it.

    def start(self, publish: Publish) -> None:
        async def main() -> None:
            self._token = trio.lowlevel.current_trio_token()
            publish(anyio.lowlevel.current_token())
            self._jobs.hold(False)
            await self._stop.wait()

        self._jobs.hold(True)
        trio.lowlevel.start_guest_run(
            main,
            run_sync_soon_threadsafe=self._aio.turn.callbacks.call_soon_threadsafe,
            run_sync_soon_not_threadsafe=self._aio.turn.callbacks.call_soon,
            done_callback=self._note_end,
            host_uses_signal_set_wakeup_fd=True,
            clock=None if self._clock is None else _TrioClock(self._clock),
        )

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> None:
        async def run() -> None:
            self._jobs.hold(False)
            await coroutine

        trio.lowlevel.spawn_system_task(run, name=name, context=context)
        # Trio shuffles the tasks that it starts together, and jobs start in order.
        self._jobs.hold(True)

    def clock_moved(self) -> None:
        """From any thread."""
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(lambda: None)

    def seconds_until_busy(self) -> float:
        if self._ended.done() or self._token is None:
            return math.inf
        state = trio.lowlevel.current_statistics()
        if state.tasks_runnable or state.run_sync_soon_queue_size:
            return 0.0
        return state.seconds_to_next_deadline

    def _note_end(self, result: outcome.Outcome[None]) -> None:
        self._ended.set_result(None)
        self._jobs.hold(False)
        if isinstance(result, outcome.Error):
            self._on_crash(result.error)

    async def stop(self) -> None:
        if not self._ended.done():
            self._stop.set()
            await self._ended
