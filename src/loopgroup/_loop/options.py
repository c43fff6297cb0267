"""The options that a group's loops share."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._checks import require_count, require_plain_function, require_seconds
from .._selectors.contract import Selector
from .._turn.clock import ManualTime
from .._turn.strategy import Select
from .._turn.wrong_thread import WrongThreadPolicy


def daemon_thread(target: Callable[[], None], name: str) -> threading.Thread:
    return threading.Thread(target=target, name=name, daemon=True)


@dataclass(frozen=True, kw_only=True)
class Options:
    library: str
    open_selector: Callable[[], Selector]
    select_strategy: Callable[[bool], Select]
    io_ratio: int
    max_pending: int | None
    on_rejected: Callable[[Any, int], object]
    thread_factory: Callable[[Callable[[], None], str], threading.Thread]
    clock: ManualTime | None
    rebuild_threshold: int
    max_sleep: float | None
    quiet_period: float
    shutdown_timeout: float
    task_cancel: str
    wrong_thread: WrongThreadPolicy

    def __post_init__(self) -> None:
        if self.library not in ("asyncio", "trio"):
            raise ValueError(f"library must be 'asyncio' or 'trio', not {self.library!r}")
        if self.task_cancel not in ("repeat", "once"):
            raise ValueError(f"task_cancel must be 'repeat' or 'once', not {self.task_cancel!r}")
        for name in ("select_strategy", "on_rejected", "thread_factory"):
            require_plain_function(getattr(self, name), name)
        require_count(self.io_ratio, "io_ratio")
        if self.io_ratio > 100:
            raise ValueError(f"io_ratio is a percentage from 1 to 100, not {self.io_ratio}")
        if self.max_pending is not None:
            require_count(self.max_pending, "max_pending")
        require_count(self.rebuild_threshold, "rebuild_threshold", least=0)
        if self.max_sleep is not None:
            require_seconds(self.max_sleep, "max_sleep", allow_zero=False)
        self.shutdown_times(None, None)

    @property
    def once_timeout(self) -> float | None:
        """How long an asyncio job may clean up after one Task.cancel(), if it is to get one."""
        return self.shutdown_timeout if self.task_cancel == "once" else None

    def shutdown_times(self, quiet: float | None, timeout: float | None) -> tuple[float, float]:
        """The quiet period and the timeout, with these options filling in for None."""
        timeout = self.shutdown_timeout if timeout is None else timeout
        require_seconds(timeout, "the shutdown timeout")
        require_seconds(self.quiet_period if quiet is None else quiet, "quiet_period")
        if quiet is None:
            quiet = self.quiet_period
            if timeout != self.shutdown_timeout:
                quiet = min(quiet, timeout)
        if quiet > timeout:
            raise ValueError(
                f"quiet_period ({quiet}) is longer than the shutdown timeout ({timeout}): "
                "shorten one or lengthen the other"
            )
        return quiet, timeout
