"""What a loop needs from a clock that is moved by hand."""

from collections.abc import Callable
from typing import Protocol


class Driven(Protocol):
    """Something whose deadlines follow the clock. Any thread may call these."""

    def clock_moved(self) -> None: ...

    def when_settled(self, report: Callable[[int, float], None]) -> None:
        """Once idle, call `report(a count that grows with each event, next deadline)`."""


class Clock(Protocol):
    def now(self) -> float: ...

    def _attach(self, driven: Driven) -> None: ...

    def _detach(self, driven: Driven) -> None: ...
