"""The private names of asyncio's tasks that our cancel scopes and task groups rely on."""

from __future__ import annotations

import asyncio
from typing import Any

_eager_factory = getattr(asyncio, "eager_task_factory", None)  # Since Python 3.12
_EAGER_CODE = getattr(_eager_factory, "__code__", None)

MISSING = next(
    (f"Task.{name}" for name in ("_fut_waiter", "_must_cancel") if not hasattr(asyncio.Task, name)),
    None,
)


def awaited_future(task: Any) -> Any:
    """None if the task is running, or if its next step is queued with no future to wait for."""
    return task._fut_waiter


def has_cancellation_queued(task: Any) -> bool:
    """Whether `cancel()` found no wait to end, and so left its error for the next step."""
    return bool(task._must_cancel)


def constructor_behind(factory: Any) -> Any:
    """For a factory from `create_eager_task_factory()`, what it makes tasks with. Else None."""
    if _EAGER_CODE is not None and getattr(factory, "__code__", None) is _EAGER_CODE:
        return factory.__closure__[0].cell_contents
    return None
