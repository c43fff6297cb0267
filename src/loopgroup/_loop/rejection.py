"""What `submit` and `execute` do about a full queue."""

from __future__ import annotations

import time
from collections.abc import Callable

from .._checks import require_count, require_seconds
from .._errors import QueueFullError
from .event_loop import EventLoop
from .this_thread import this_thread


def reject(loop: EventLoop, attempt: int) -> None:
    """The default `on_rejected`: raise `QueueFullError`."""
    raise QueueFullError(
        f"the queue of {loop.name} is full: wait for room with `await run(...)`, "
        "raise max_pending, or pass on_rejected=backoff(...)"
    )


def backoff(retries: int, delay: float) -> Callable[[EventLoop, int], None]:
    """An `on_rejected` that sleeps `delay` seconds and tries again, `retries` times.

    On a loop's thread it rejects at once, since sleeping would stall that loop.
    """
    require_count(retries, "retries", least=0)
    require_seconds(delay, "delay")

    def sleep_or_reject(loop: EventLoop, attempt: int) -> None:
        if attempt > retries or this_thread.loop is not None:
            reject(loop, attempt)
        time.sleep(delay)

    return sleep_or_reject
