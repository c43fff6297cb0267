"""The pytest plugin. Importing the package registers the backend; this adds a fixture."""

import gc
from collections.abc import Iterator
from typing import Any

import pytest

from ._group.group import EventLoopGroup

# Work that is only finishing, such as a handler whose client has just left, gets this long.
_GRACE = 1.0


@pytest.fixture
def loop_group(request: pytest.FixtureRequest) -> Iterator[EventLoopGroup]:
    """A group of two loops, which fails the test if it leaves work running or an error unseen.

    Parametrize it indirectly with a dict to pass `EventLoopGroup` other options.
    """
    group = EventLoopGroup(**{"loops": 2, **getattr(request, "param", {})})
    problems: list[str] = []

    def note(_loop: object, context: dict[str, Any]) -> None:
        problems.append(f"an error went unseen: {context['message']}: {context.get('exception')!r}")

    for thread in group._threads:
        thread.aio.set_exception_handler(note)
    yield group

    if scheduled := sum(loop.scheduled_jobs for loop in group.statistics()):
        problems.append(f"{scheduled} scheduled job(s) were left pending: cancel or await them")
    group.shutdown_gracefully(0, _GRACE)
    group.shutdown()
    gc.collect()  # Futures and tasks that were dropped report their failures now.
    for thread in group._threads:
        if thread.jobs.cut_short or thread.teardown.cancelled_tasks:
            problems.append(f"work was left running on {thread.name}: cancel or await it")
        if thread.jobs.crash is not None:
            problems.append(f"{thread.name} crashed: {thread.jobs.crash!r}")
        problems += [
            f"an error went unseen: a future failed with {future.exception()!r}"
            for future in list(thread.jobs.failed_futures)
            if future._unseen is not None
        ]
    if problems:
        pytest.fail("loop_group: " + "\n".join(problems), pytrace=False)
