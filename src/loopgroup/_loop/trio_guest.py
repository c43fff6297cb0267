"""Running a loop's async jobs under trio, as the loop's guest. Loop thread only."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import math
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import anyio.lowlevel
import outcome
import trio

from .._aio.private import AsyncioLoop
from .._compat.anyio import backend_module
from .._turn.clock import ManualTime
from .libraries import Publish
from .trio_driver import TrioDriver
from .trio_guard import guarded_run


class _GroupClock(trio.abc.Clock):
    """Trio would give each run a random offset, and a deadline could not cross loops."""

    def __init__(self, now: Callable[[], float], is_manual: bool) -> None:
        self._is_manual = is_manual
        self._now = now
        self.current_time = self._now  # type: ignore[method-assign]  # Saves each pass a frame.

    def start_clock(self) -> None:
        pass

    def current_time(self) -> float:
        return self._now()

    def deadline_to_sleep_time(self, deadline: float) -> float:
        left = deadline - self._now()
        return math.inf if self._is_manual and left > 0 else left


class TrioGuest:
    def __init__(
        self,
        aio: AsyncioLoop,
        publish: Publish,
        clock: ManualTime | None,
        on_crash: Callable[[BaseException], None],
    ) -> None:
        importlib.import_module(backend_module("trio"))  # Later there may be no descriptor for it.
        self._aio = aio
        self._jobs = aio.turn.jobs
        self._publish = publish
        self._is_manual = clock is not None
        self._clock = _GroupClock(aio.turn.now, self._is_manual)
        self._on_crash = on_crash
        self.open_scope = anyio.CancelScope
        self._stop = trio.Event()
        self._ended: asyncio.Future[None] | None = None  # None until the run has begun.
        self._token: trio.lowlevel.TrioToken | None = None  # Set once; any thread reads it.

    def start(self) -> None:
        try:
            self.ensure_started()
        except OSError:  # Short of descriptors. Each job tries again, and fails if that does.
            self._publish(None)

    def ensure_started(self) -> None:
        if self._ended is not None:
            return
        TrioDriver(
            self._aio.turn, self._main, self._clock, self._note_end, is_manual=self._is_manual
        )
        self._ended = self._aio.create_future()
        self._jobs.hold(True)  # Until _main() has begun.

    async def _main(self) -> None:
        self._token = trio.lowlevel.current_trio_token()
        self.open_scope = type(anyio.CancelScope())
        self._publish(anyio.lowlevel.current_token())
        self._jobs.hold(False)
        with guarded_run():
            await self._stop.wait()

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        task = trio.lowlevel.spawn_system_task(self._run_job, coroutine, name=name, context=context)
        # Trio shuffles the tasks that it starts together, and jobs start in order.
        self._jobs.hold(True)
        return task

    async def _run_job(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._jobs.hold(False)
        await coroutine

    def clock_moved(self) -> None:
        """From any thread."""
        if self._token is not None:
            with contextlib.suppress(trio.RunFinishedError):
                self._token.run_sync_soon(lambda: None)

    def seconds_until_busy(self) -> float:
        if self._token is None or self._ended is None or self._ended.done():
            return math.inf
        state = trio.lowlevel.current_statistics()
        if state.tasks_runnable or state.run_sync_soon_queue_size:
            return 0.0
        return state.seconds_to_next_deadline

    def _note_end(self, result: outcome.Outcome[None]) -> None:
        assert self._ended is not None
        self._ended.set_result(None)
        self._jobs.hold(False)
        if isinstance(result, outcome.Error):
            self._on_crash(result.error)
            self._jobs.fail_all()  # Their tasks ended with the run.

    async def stop(self) -> None:
        if self._ended is not None and not self._ended.done():
            self._stop.set()
            await self._ended
