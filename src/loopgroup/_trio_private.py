"""Every private name of trio's that loopgroup relies on."""

from collections.abc import Callable
from typing import Any

import outcome


def resume_guest(tick: Any, error: BaseException | None = None) -> Callable[[], None]:
    """Repair a guest run whose tick has raised, and return its next one.

    `tick` is the first callback that the run gave its host. The run goes on as if it had
    polled for I/O and found none, or else ends in `error`, on this thread.
    """
    guest = tick.__self__
    guest.unrolled_run_next_send = outcome.Value([]) if error is None else outcome.Error(error)
    guest.runner.guest_tick_scheduled = True
    resumed: Callable[[], None] = guest.guest_tick
    return resumed
