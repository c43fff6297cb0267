"""A clock that moves only when told to."""

from __future__ import annotations

import math

import anyio

from .._bridge.waiter import Waiter
from .._checks import require_seconds
from .._interrupts import protected
from .._locks import Lock
from .._turn.clock import Clock, Driven, ManualTime

# Real seconds to wait for a loop to go idle. One that is blocked, or never rests, is left
# to catch up.
_PATIENCE = 1.0
# Ten steps of 0.1 must reach a deadline of 1.0.
_ROUNDING = 1e-9


class ManualClock(Clock):
    """Pass it as a group's `clock`, and it drives every timer and deadline on the loops.

    That is `schedule`, idle timeouts, and the sleeps and deadlines of asyncio, anyio and
    trio. The host keeps its own clock.
    """

    def __init__(self) -> None:
        self._manual = ManualTime()
        super().__init__(self._manual)

    def now(self) -> float:
        """Seconds since the clock was made, which it starts at 0."""
        return self._manual.now()

    @protected
    async def advance(self, seconds: float) -> None:
        """Move forward, stopping at each deadline on the way until the loops are idle again."""
        require_seconds(seconds, "seconds")
        if seconds == math.inf:
            raise ValueError("the clock cannot reach infinity: advance it by a finite time")
        target = self.now() + seconds
        restless: set[Driven] = set()
        while True:
            deadline = await self._settle(restless)
            if deadline <= target + _ROUNDING:
                self._manual.move_to(deadline)
            elif self.now() < target:
                self._manual.move_to(target)
            else:
                return

    async def _settle(self, restless: set[Driven]) -> float:
        """Return the next deadline, once a round of asking finds that nothing has happened."""
        before = None
        with anyio.move_on_after(2 * _PATIENCE):
            while (reports := await self._ask(restless)) != before:
                before = reports
        return min((deadline for _, deadline in (before or {}).values()), default=math.inf)

    async def _ask(self, restless: set[Driven]) -> dict[Driven, tuple[int, float]]:
        asked = self._manual.followers() - restless
        lock = Lock()
        reports: dict[Driven, tuple[int, float]] = {}  # Any thread, holding lock.
        all_in = Waiter()

        def ask(one: Driven) -> None:
            def report(events: int, deadline: float) -> None:
                with lock:
                    reports[one] = events, deadline
                    if len(reports) == len(asked):
                        all_in.wake()

            one.when_settled(report)

        if not asked:
            all_in.wake()
        for one in asked:
            ask(one)
        with anyio.move_on_after(_PATIENCE):
            await all_in.wait()
        with lock:
            restless |= asked - reports.keys()
            return dict(reports)
