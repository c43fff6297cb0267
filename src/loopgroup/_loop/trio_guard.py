"""Turning a trio object that is shared between threads into an error, and not a hang.

Trio's locks, events and channels take a task out of line and then reschedule it. On another
thread that step fails, and leaves a task that nothing can wake or cancel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .._compat.trio import RescheduleGuard
from .._errors import WrongThreadError
from .._locks import global_lock
from .._turn.wrong_thread import SHARING_REMEDY


def _sharing_error(task_name: str) -> WrongThreadError:
    return WrongThreadError(
        f"{task_name} waited on a trio object that is shared with another thread, and "
        f"sharing trio's objects between loops cannot work. {SHARING_REMEDY}"
    )


_lock = global_lock()
_guard = RescheduleGuard(_sharing_error)  # Any thread, holding _lock.


@contextlib.contextmanager
def guarded_run() -> Iterator[None]:
    """For the length of the block, watch which tasks this trio run wakes, and who wakes its own."""
    with _lock:
        run = _guard.watch_current_run()
    try:
        yield
    finally:
        if run is not None:
            with _lock:
                _guard.unwatch(run)
