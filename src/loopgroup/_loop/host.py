"""The trio run or asyncio loop where a group's block was opened, as a place to run work."""

from __future__ import annotations

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

import anyio

from .. import _trio as trio
from .._bridge.cancellation import Ending, wait_for
from .._bridge.future import Failure
from .._bridge.waiter import Waiter, in_trio
from .._errors import LoopClosedError
from .._interrupts import protected
from .._locks import Lock
from .._turn.job import Job, Library, Stage
from .._turn.jobs import log_report
from .libraries import make_task


class _TrioTasks:
    open_scope = anyio.CancelScope

    def __init__(self) -> None:
        self.post: Callable[..., object] = trio.lowlevel.current_trio_token().run_sync_soon

    def ensure_started(self) -> None:
        pass

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        return trio.lowlevel.spawn_system_task(lambda: coroutine, name=name, context=context)


class _AsyncioTasks:
    open_scope = anyio.CancelScope

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.post: Callable[..., object] = self._loop.call_soon_threadsafe

    def ensure_started(self) -> None:
        pass

    def spawn(self, coroutine: Coroutine[Any, Any, None], context: Context, name: str) -> object:
        return make_task(self._loop, coroutine, context, name)


class HostQueue:
    """Made and closed by a task of the host. Any thread may use the rest."""

    def __init__(self, name: str, once_timeout: float | None) -> None:
        self.name = f"the host of {name}"
        self.report: Callable[[dict[str, Any]], None] = log_report
        tasks = _TrioTasks() if in_trio() else _AsyncioTasks()
        self.once_timeout = None if in_trio() else once_timeout
        self.library: Library = tasks
        self._post = tasks.post
        self.lock = Lock()
        # Any thread, holding lock.
        self.failures: weakref.WeakSet[Failure] = weakref.WeakSet()
        self._unfinished: set[Job] = set()
        self._is_closed = False

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Coroutine[Any, Any, Any]:
        """Queue the call now. The caller must await what this returns."""
        waiter = Waiter()
        job = Job(self, _call_in_task, (fn, args))
        job.on_end = waiter.wake
        self._offer(job)
        return wait_for(job, waiter, once=job)

    @protected
    def close(self) -> None:
        """Take no more. Calls that it has accepted go on, since their callers wait for them."""
        with self.lock:
            self._is_closed = True
            accepted = list(self._unfinished)
        for job in accepted:
            self._start(job)  # An asyncio loop that is about to end might drop the callback.

    @protected
    def _offer(self, job: Job) -> None:
        with self.lock:
            if self._is_closed:
                raise LoopClosedError(
                    f"{self.name} has left the group's block: call run_on_host() inside it"
                )
            self._post(self._start, job)
            job.stage = Stage.QUEUED
            self._unfinished.add(job)

    def _start(self, job: Job) -> None:
        with self.lock:
            if job.stage != Stage.QUEUED:
                return
            job.stage = Stage.RUNNING
        job.run()

    def withdraw(self, job: Job) -> bool:
        with self.lock:
            if job.stage != Stage.QUEUED:
                return False
            job.stage = Stage.RUNNING  # So that neither the host nor another caller has it.
        self.finish(job, None)
        return True

    def request_cancel(self, job: Job) -> None:
        with self.lock:
            job.stop_requested = True
        if not self.withdraw(job):
            self.call_on_loop(job.interrupt)

    def call_on_loop(self, fn: Callable[[], object]) -> None:
        with contextlib.suppress(RuntimeError):  # The host has ended, and cancelled its jobs.
            self._post(fn)

    def finish(self, job: Job, ending: Ending) -> None:
        with self.lock:
            if job not in self._unfinished:
                return
            self._unfinished.remove(job)
        job.end(ending)

    def refuse_deadlock(self, call: str) -> None:
        pass  # Its jobs have no future to block on.


async def _call_in_task(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """Outside a task, anyio could not tell a plain function which library it is under."""
    result = fn(*args)
    return await result if isinstance(result, Coroutine) else result
