"""The pytest plugin. Importing the package registers the backend; this adds a fixture."""

import gc
from collections.abc import Iterator
from typing import Any

import pytest
import sniffio

from ._backend import NAME
from ._group.group import EventLoopGroup
from ._loop.event_loop import thread_of
from ._loop.this_thread import this_thread
from ._turn.job import TimedJob
from ._turn.jobs import JobQueue

# Work that is only finishing, such as a handler whose client has just left, gets this long.
_GRACE = 1.0


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: pytest.Item) -> None:
    backend = getattr(item, "funcargs", {}).get("anyio_backend")
    name = backend[0] if isinstance(backend, tuple) and backend else backend
    if not isinstance(name, str) or name != NAME or this_thread.group is not None:
        return
    # anyio keeps one runner at a time, and lends it to any test, whatever that asked for.
    if (holder := sniffio.current_async_library_cvar.get()) is not None:
        pytest.fail(
            f'this test asks for backend "{NAME}", but would run on "{holder}", which an async '
            "fixture of wider scope keeps open: give anyio_backend that fixture's scope, "
            "or narrow the fixture's",
            pytrace=False,
        )


def _count_scheduled(jobs: JobQueue) -> int:
    """A periodic job has no timer while it runs, and a shutdown stops it without a word."""
    with jobs.lock:
        return jobs.timers.count() + sum(
            isinstance(job, TimedJob) and bool(job.period) and not job.stop_requested
            for job in jobs.unfinished_jobs()
        )


@pytest.fixture
def loop_group(request: pytest.FixtureRequest) -> Iterator[EventLoopGroup]:
    """A group of two loops, which fails the test if it leaves work running or an error unseen.

    Parametrize it indirectly with a dict to pass `EventLoopGroup` other options.
    """
    group = EventLoopGroup(**{"loops": 2, **getattr(request, "param", {})})
    threads = [thread_of(loop) for loop in group.loops]
    problems: list[str] = []

    def note(_loop: object, context: dict[str, Any]) -> None:
        problems.append(f"an error went unseen: {context['message']}: {context.get('exception')!r}")

    for thread in threads:
        thread.aio.set_exception_handler(note)
    yield group

    if scheduled := sum(_count_scheduled(thread.jobs) for thread in threads):
        problems.append(f"{scheduled} scheduled job(s) were left pending: cancel or await them")
    group.shutdown_gracefully(0, _GRACE)
    group.shutdown()
    gc.collect()  # Futures and tasks that were dropped report their failures now.
    for thread in threads:
        if thread.jobs.lifecycle.cut_work_short or thread.teardown.cancelled_tasks:
            problems.append(f"work was left running on {thread.name}: cancel or await it")
        if thread.jobs.lifecycle.crash is not None:
            problems.append(f"{thread.name} crashed: {thread.jobs.lifecycle.crash!r}")
        problems += [
            f"an error went unseen: a future failed with {failure.error!r}"
            for failure in list(thread.jobs.failures)
            if not failure.seen
        ]
    if problems:
        pytest.fail("loop_group: " + "\n".join(problems), pytrace=False)
