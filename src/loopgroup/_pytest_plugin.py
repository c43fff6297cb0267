"""The pytest plugin. Importing the package registers the backend; this adds checks."""

import gc
from collections.abc import Generator, Iterator
from typing import Any

import pytest
import sniffio

from ._backend.named import NAME
from ._bridge.witness import Witness, note_unhandled
from ._group.group import EventLoopGroup
from ._loop.event_loop import thread_of
from ._loop.this_thread import this_thread
from ._turn.job import TimedJob
from ._turn.jobs import JobQueue

# Work that is only finishing, such as a handler whose client has just left, gets this long.
_GRACE = 1.0
_STRICT = "loopgroup_strict"
_PROBLEMS = "loopgroup_problems"  # On a report, which is how they get out of an xdist worker.
_WITNESS = pytest.StashKey[Witness]()


def pytest_addoption(parser: pytest.Parser) -> None:
    meaning = "fail a test that makes a wrong-thread call, or leaves a job's failure unseen"
    parser.addini(_STRICT, meaning, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_WITNESS] = witness = Witness()
    config.add_cleanup(witness.close)


# The older kind of wrapper, because every pytest on the machine loads this plugin.
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, Any, None]:
    witness, is_strict = item.config.stash[_WITNESS], item.config.getini(_STRICT)
    if call.when == "teardown":
        if is_strict:
            gc.collect()  # Or a dropped task's failure would be held against a later test.
        witness.note_unseen_futures()
    problems = [] if call.when == "setup" else witness.take_problems()
    if problems and is_strict and call.excinfo is None:
        text = f"{_STRICT}: " + "\n".join(problems)
        failure = pytest.CallInfo.from_call(lambda: pytest.fail(text, pytrace=False), call.when)
        call.excinfo = failure.excinfo
    report = (yield).get_result()
    if problems:
        setattr(report, _PROBLEMS, problems)


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    by_test: dict[str, list[str]] = {}
    for reports in terminalreporter.stats.values():
        for report in reports:
            if problems := getattr(report, _PROBLEMS, None):
                by_test.setdefault(report.nodeid, []).extend(problems)
    if not by_test:
        return
    terminalreporter.section("loopgroup: wrong-thread calls and unseen failures", yellow=True)
    for test, problems in by_test.items():
        terminalreporter.line(test + "".join(f"\n  {problem}" for problem in problems))
    if not config.getini(_STRICT):
        terminalreporter.line(f"With `{_STRICT} = true` among pytest's options, these tests fail.")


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
        note_unhandled(context)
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
