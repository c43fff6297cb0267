"""What a thread knows of the loop that it runs."""

from __future__ import annotations

import threading
from collections.abc import Callable

from .._errors import logger


class LocalValues:
    """One loop's `LoopLocal` values. Its thread only."""

    def __init__(self) -> None:
        self.values: dict[object, object] = {}
        self.removals: list[Callable[[], object]] = []

    def clear(self) -> None:
        while self.removals:
            try:
                self.removals.pop()()
            except BaseException:
                logger.exception("a LoopLocal's on_remove failed")
        self.values.clear()


class _ThisThread(threading.local):
    # Not context variables, which would travel with a job to other threads.
    loop: object = None
    group: object = None
    local_values: LocalValues


this_thread = _ThisThread()
