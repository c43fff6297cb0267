"""The thread behind `blocked_after`."""

import threading
from collections.abc import Sequence
from contextvars import Context

from .._clock import monotonic
from .._errors import logger
from .._loop.thread import LoopThread


class Watchdog:
    """It samples counters that the loops keep anyway, so it costs them nothing."""

    def __init__(self, name: str, loops: Sequence[LoopThread], limit: float) -> None:
        self._loops = loops
        self._limit = limit
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch, name=f"{name}-watchdog", daemon=True)
        Context().run(self._thread.start)

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        # For each loop: the step that it was last seen in, and when to report that step.
        seen: dict[LoopThread, tuple[tuple[int, int], float]] = {}
        while not self._stop.wait(min(self._limit / 4, 60)):
            now = monotonic()
            for loop in self._loops:
                step = loop.step()
                if loop.turn.selecting or loop not in seen or seen[loop][0] != step:
                    seen[loop] = (-1, -1) if loop.turn.selecting else step, now + self._limit
                elif now >= seen[loop][1] and (stack := loop.stack()):
                    seen[loop] = step, float("inf")
                    logger.warning(
                        "%s has been blocked by one callback for more than %g s, at:\n%s",
                        loop.name,
                        self._limit,
                        stack,
                    )
