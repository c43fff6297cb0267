"""Running a loop on a thread that already exists."""

from __future__ import annotations

import threading
from collections.abc import Callable


class BorrowedThread(threading.Thread):
    """Pass `lend` as a lone loop's `thread_factory`, give the loop work, and call `run()`.

    That returns when the loop has ended. On the main thread, the loop can handle signals.
    """

    def __init__(self) -> None:
        super().__init__()
        self._main: Callable[[], None] | None = None  # The lending thread only.
        self._returned = threading.Event()

    def lend(self, target: Callable[[], None], name: str) -> threading.Thread:
        self._main = target
        return self

    def start(self) -> None:
        pass

    def run(self) -> None:
        assert self._main is not None, "the loop has been given no work"
        try:
            self._main()
        finally:
            self._returned.set()

    def join(self, timeout: float | None = None) -> None:
        self._returned.wait(timeout)
