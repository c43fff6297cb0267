"""Turning a trio object that is shared between threads into an error, and not a hang.

Trio's locks, events and channels take a task out of line and then reschedule it. On another
thread that step fails, and leaves a task that nothing can wake or cancel. Trio has no public
way to notice, so this relies on its private names, which a test watches.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from threading import get_ident
from typing import Any

import outcome
import trio

from .._errors import WrongThreadError
from .._locks import global_lock
from .wrong_thread import SHARING_REMEDY

_stock_reschedule = trio.lowlevel.reschedule
_lock = global_lock()
_blocks: list[None] = []  # One for each, in any run. Any thread, holding _lock.


@contextlib.contextmanager
def guarded_run() -> Iterator[None]:
    """For the length of the block, watch which tasks this trio run wakes, and who wakes its own."""
    runner: Any = trio.lowlevel.current_task()._runner
    if not hasattr(runner, "loopgroup_blocks"):
        runner.__class__ = _guarded(type(runner), get_ident())
    runner.loopgroup_blocks.append(None)
    with _lock:
        _blocks.append(None)
        _install(_reschedule)
    try:
        yield
    finally:
        with _lock:
            _blocks.pop()
            if not _blocks:
                _install(_stock_reschedule)
        runner.loopgroup_blocks.pop()
        if not runner.loopgroup_blocks:
            runner.__class__ = type(runner).__base__


def _install(reschedule: Any) -> None:
    for module in ("trio._core", "trio.lowlevel"):
        vars(sys.modules[module])["reschedule"] = reschedule


@trio.lowlevel.enable_ki_protection
def _reschedule(task: Any, *args: Any, **kwargs: Any) -> None:
    """Trio's own goes through the caller's run, and raises too late on a thread that has none."""
    if hasattr(task._runner, "loopgroup_blocks"):
        task._runner.reschedule(task, *args, **kwargs)
    else:
        _stock_reschedule(task, *args, **kwargs)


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


def _fail_wait(task: Any) -> None:
    def refuse_to_abort(_raise_cancel: object) -> trio.lowlevel.Abort:
        return trio.lowlevel.Abort.FAILED

    def deliver() -> None:
        if task._next_send_fn is None and task in task._runner.tasks:
            error = WrongThreadError(
                f"{task.name} waited on a trio object that is shared with another thread, and "
                f"sharing trio's objects between loops cannot work. {SHARING_REMEDY}"
            )
            _stock_reschedule(task, outcome.Error(error))

    task._abort_func = refuse_to_abort  # Its own would look for it in the line, and fail.
    with contextlib.suppress(trio.RunFinishedError):
        task._runner.trio_token.run_sync_soon(deliver)
