"""`anyio.TaskInfo`."""

from __future__ import annotations

import asyncio
import weakref
from asyncio import current_task
from typing import Any

import anyio

from .._compat.asyncio_tasks import awaited_future, has_cancellation_queued
from .checkpoints import require_tasks
from .tree import LoopTasks, node_of


class TaskInfo(anyio.TaskInfo):
    __slots__ = ("_task",)

    _task: weakref.ref[Any]

    def has_pending_cancellation(self) -> bool:
        task = self._task()
        return task is not None and _has_pending_cancellation(task)


def _has_pending_cancellation(task: Any) -> bool:
    future = awaited_future(task)
    if has_cancellation_queued(task) or (future is not None and future.cancelled()):
        return True
    node = node_of(_tasks_of(task), task)
    return node is not None and node.is_cancelled and not node.is_yielding


def _tasks_of(task: Any) -> LoopTasks | None:
    return getattr(task.get_loop(), "loopgroup_tasks", None)


def _info_of(task: Any, tasks: LoopTasks | None) -> TaskInfo:
    """`tasks` is that of its loop, if this thread may look there."""
    node = node_of(tasks, task)
    while node is not None and node.parent is not None and node.parent.task is task:
        node = node.parent
    info = TaskInfo.__new__(TaskInfo)
    info.id, info.name, info.coro = id(task), task.get_name(), task.get_coro()
    info.parent_id = None if node is None or not node.parent_id else node.parent_id
    info._task = weakref.ref(task)
    return info


def get_current_task() -> TaskInfo:
    tasks = require_tasks()
    task = current_task(tasks.loop)
    if task is None:
        raise RuntimeError("There is no task currently running")
    return _info_of(task, tasks)


def get_running_tasks() -> list[TaskInfo]:
    tasks = require_tasks()
    return [_info_of(task, tasks) for task in asyncio.all_tasks(tasks.loop)]


def describe(task: Any) -> anyio.TaskInfo:
    """A task of asyncio's or trio's, on any thread."""
    if not asyncio.isfuture(task):
        nursery = task.parent_nursery
        return anyio.TaskInfo(id(task), nursery and id(nursery.parent_task), task.name, task.coro)
    tasks = _tasks_of(task)
    return _info_of(task, None if tasks is None or tasks.callbacks.is_foreign() else tasks)
