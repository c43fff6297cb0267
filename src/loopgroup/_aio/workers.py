"""A loop's default executor, and getting from a worker thread back to the loop."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.from_thread
import outcome

from .. import _trio as trio
from .._turn.jobs import JobQueue
from .pool import Pool

T = TypeVar("T")


def default_limit() -> int:
    """The `max_workers` that `ThreadPoolExecutor` documents as its default."""
    return min(32, (getattr(os, "process_cpu_count", os.cpu_count)() or 1) + 4)


class DefaultExecutor(concurrent.futures.ThreadPoolExecutor):
    """Stands for the pool where asyncio keeps its default executor, and so is shut down by it."""

    def __init__(self, pool: Pool) -> None:
        super().__init__(default_limit(), thread_name_prefix="asyncio")
        self._pool = pool
        self.is_open = True  # Only ever set to false, by any thread.
        pool.keep_workers(True)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self.is_open = False
        self._pool.keep_workers(False)
        if cancel_futures:
            self._pool.cancel_backlog()
        super().shutdown(wait, cancel_futures=cancel_futures)
        if wait:
            self._pool.join()


class _Worker(threading.local):
    # anyio and trio keep track of this for their own workers. asyncio does not.
    jobs: JobQueue | None = None


_worker = _Worker()


def work_for(jobs: JobQueue, fn: Callable[..., T], *args: Any) -> T:
    """What an executor's thread runs."""
    _worker.jobs = jobs
    try:
        return fn(*args)
    finally:
        _worker.jobs = None


def call_on_parent(fn: Callable[[], T]) -> T:
    """Call `fn` on the thread whose task started this worker. If there is none, call it here."""
    if _worker.jobs is not None:
        reply: concurrent.futures.Future[outcome.Outcome[T]] = concurrent.futures.Future()
        if not _worker.jobs.post(lambda: reply.set_result(outcome.capture(fn))):
            raise _worker.jobs.lifecycle.closed_error()
        return reply.result().unwrap()
    for library in (anyio, trio) if "trio" in sys.modules else (anyio,):
        result: outcome.Outcome[T] | None = None
        with contextlib.suppress(RuntimeError):  # Not one of that library's workers.
            result = library.from_thread.run_sync(outcome.capture, fn)
        if result is not None:
            return result.unwrap()
    return fn()
