"""Turning a trio object that is shared between threads into an error, and not a hang.

Trio's locks, events and channels take a task out of line and then reschedule it. On another
thread that step fails, and leaves a task that nothing can wake or cancel. Trio has no public
way to notice, so this relies on its private names, which a test watches.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import outcome
import trio

from .._errors import WrongThreadError
from .wrong_thread import SHARING_REMEDY


@contextlib.contextmanager
def guarded_run() -> Iterator[None]:
    """For the length of the block, watch which tasks this trio run wakes, and who wakes its own."""
    runner: Any = trio.lowlevel.current_task()._runner
    if not hasattr(runner, "loopgroup_blocks"):
        runner.__class__ = _guarded(type(runner), get_ident())
    runner.loopgroup_blocks.append(None)
    try:
        yield
    finally:
        runner.loopgroup_blocks.pop()
        if not runner.loopgroup_blocks:
            runner.__class__ = type(runner).__base__


def _guarded(stock: Any, thread_id: int) -> type:
    stock_reschedule = stock.reschedule
    [nothing] = stock_reschedule.__defaults__

    def reschedule(runner: Any, task: Any, next_send: Any = nothing) -> None:
        if task._runner is runner and get_ident() == thread_id:
            stock_reschedule(runner, task, next_send)
        else:
            # Raising here would strand the other tasks that the caller has taken out of line.
            _fail_wait(task)

    members = {"__slots__": (), "reschedule": reschedule, "loopgroup_blocks": []}
    return type(stock.__name__, (stock,), members)


def fail_stranded_tasks(error: BaseException) -> None:
    """If `error` came of waking trio tasks from outside trio, end their waits."""
    stranded: list[Any] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        place = frame.f_globals.get("__name__"), frame.f_code.co_name
        if place == ("trio._core._parking_lot", "unpark"):
            stranded = frame.f_locals.get("tasks", [])
        elif place == ("trio._sync", "set"):
            stranded = list(frame.f_locals["self"]._tasks)
        elif place == ("trio._core._generated_run", "reschedule"):
            for task in stranded or [frame.f_locals["task"]]:
                _fail_wait(task)


def _fail_wait(task: Any) -> None:
    def refuse_to_abort(_raise_cancel: object) -> trio.lowlevel.Abort:
        return trio.lowlevel.Abort.FAILED

    def deliver() -> None:
        if task._next_send_fn is None and task in task._runner.tasks:
            error = WrongThreadError(
                f"{task.name} waited on a trio object that is shared with another thread, and "
                f"sharing trio's objects between loops cannot work. {SHARING_REMEDY}"
            )
            trio.lowlevel.reschedule(task, outcome.Error(error))

    task._abort_func = refuse_to_abort  # Its own would look for it in the line, and fail.
    with contextlib.suppress(trio.RunFinishedError):
        task._runner.trio_token.run_sync_soon(deliver)
