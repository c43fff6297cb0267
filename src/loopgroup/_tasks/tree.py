"""A loop's cancel scopes as a tree, and how a cancellation reaches the tasks in it.

Each task's scopes are a chain. A task group's child begins its chain with a root, which is a
branch of the group's scope. Every node knows the cancellation that applies to it, so a
checkpoint looks at one flag, and the tree is walked only when that changes.

A loop has one tree. A scope that another backend made gets a twin in it: see twins.py.
"""

from __future__ import annotations

from asyncio import current_task
from contextvars import Context
from math import inf
from typing import Any

from .._compat.asyncio import running_loop
from .._compat.asyncio_tasks import awaited_future, has_cancellation_queued
from .._turn.callbacks import Runnable
from .._turn.turn import Turn
from .backoff import Backoff

# Nearly every cancellation is over in this many turns, so until then nothing is counted.
_PASSES_WITHOUT_BACKOFF = 8


class LoopTasks:
    """What our backend keeps for one loop. Loop thread only, unless it says otherwise."""

    __slots__ = ("callbacks", "context", "deadlines", "innermost", "loop")

    def __init__(self, loop: Any, turn: Turn) -> None:
        # These never change, and any thread may read them.
        self.loop = loop
        self.callbacks = turn.callbacks
        self.deadlines = turn.deadlines
        self.context = Context()  # For callbacks that need none.
        # Of each task that is in a scope. Any thread may look one up, and read its flags.
        self.innermost: dict[Any, Node] = {}


def running_tasks() -> LoopTasks | None:
    """None unless the running loop has our backend."""
    return getattr(running_loop(), "loopgroup_tasks", None)


def current_node(tasks: LoopTasks) -> Node | None:
    return tasks.innermost.get(current_task(tasks.loop))


def node_of(tasks: LoopTasks | None, task: Any) -> Node | None:
    return None if tasks is None else tasks.innermost.get(task)


class Node:
    """A cancel scope, or a task's root. Loop thread only, but any may read numbers and flags."""

    __slots__ = (
        "branches",
        "cancellation",
        "expires",
        "inner",
        "is_cancelled",
        "is_shield",
        "is_yielding",
        "own",
        "parent",
        "parent_id",
        "requests",
        "task",
    )

    task: Any  # None unless it is in the tree.
    parent: Node | None
    inner: Node | None  # The next scope of the same task.
    branches: dict[Node, None] | None  # The roots of other tasks, in order.
    parent_id: int  # Of the task's parent, or 0. Only the outermost node of a chain has it.
    own: Cancellation | None  # Once this very scope has been cancelled.
    cancellation: Cancellation | None  # Its own, or else the nearest that no shield hides.
    is_cancelled: bool  # Whether there is one.
    is_shield: bool
    is_yielding: bool  # Its task is in a shielded checkpoint.
    expires: float
    requests: int  # Calls of task.cancel() that inner scopes made, and did not take back.

    def reset(self) -> None:
        self.task = self.parent = self.inner = self.branches = self.own = self.cancellation = None
        self.is_cancelled = self.is_shield = self.is_yielding = False
        self.parent_id = self.requests = 0
        self.expires = inf

    def inherited(self) -> Cancellation | None:
        return None if self.is_shield or self.parent is None else self.parent.cancellation

    def update(self) -> None:
        """After a change of its parent, its shield or `own`: tell all below, and deliver."""
        cancellation = self.inherited() if self.own is None else self.own
        if cancellation is self.cancellation:
            return
        chains = [self]
        for node in chains:  # Which grows.
            while node is self or (node.own is None and not node.is_shield):
                node.cancellation, node.is_cancelled = cancellation, cancellation is not None
                if node.branches:
                    chains.extend(node.branches)
                if node.inner is None:
                    if cancellation is not None:
                        cancellation.add_task(node.task)
                    break
                node = node.inner
        if cancellation is not None:
            cancellation.deliver_soon()

    def move_under(self, parent: Node | None) -> None:
        """Make this root a branch of `parent`."""
        self._leave_parent()
        self.parent = parent
        if parent is not None:
            if parent.branches is None:
                parent.branches = {}
            parent.branches[self] = None
        self.update()

    def plant(self, tasks: LoopTasks, task: Any, parent: Node | None) -> None:
        """Become the root of `task`, under `parent`."""
        self.task = task
        outermost = tasks.innermost.setdefault(task, self)
        if outermost is not self:  # A task factory has run its first step already.
            while outermost.parent is not None and outermost.parent.task is task:
                outermost = outermost.parent
            self.inner, outermost.parent = outermost, self
        self.move_under(parent)

    def uproot(self, tasks: LoopTasks) -> None:
        """Leave the tree, as the root of a task that has ended."""
        tasks.innermost.pop(self.task, None)
        self._leave_parent()
        self.hand_branches_up()
        self.task = self.parent = self.inner = self.cancellation = None

    def hand_branches_up(self) -> None:
        """As it leaves the tree. Tasks that outlive it stay cancelled, if they are."""
        if self.branches:
            for branch in list(self.branches):
                branch.own = branch.cancellation
                branch.move_under(self.parent)

    def _leave_parent(self) -> None:
        if self.parent is not None and self.parent.branches is not None:
            self.parent.branches.pop(self, None)


class Cancellation(Runnable):
    """Cancels each wait of the tasks that one cancelled scope applies to. Loop thread only.

    asyncio cancels one wait at a time, so after each step of such a task it must look again.
    It is in the loop's queue only while one of them has a step there too.
    """

    __slots__ = (
        "_backoffs",
        "_due",
        "_is_queued",
        "_passes",
        "_tasks",
        "host",
        "message",
        "requests",
    )

    _tasks: LoopTasks
    _due: dict[Any, None]  # The tasks to look at in the next pass.
    _is_queued: bool
    _passes: int
    _backoffs: dict[Any, Backoff] | None
    message: str
    host: Any  # The task that entered the scope, until it leaves.
    requests: int  # Calls of host.cancel().

    def add_task(self, task: Any) -> None:
        self._due[task] = None

    def deliver_soon(self) -> None:
        if not self._is_queued:
            self.run()

    def look_at(self, task: Any) -> None:
        self.add_task(task)
        self.deliver_soon()

    def run(self) -> None:
        tasks = self._tasks
        due, self._due = self._due, {}
        self._passes += 1
        self._is_queued = True  # A future's cancel() may be anybody's code, and come back here.
        try:
            for task in due:
                node = tasks.innermost.get(task)
                applies = node is not None and node.cancellation is self and not node.is_yielding
                if applies and not task.done():
                    self._visit(task)
                elif self._backoffs is not None and task in self._backoffs:
                    self._backoffs.pop(task).stop()
        finally:
            self._is_queued = bool(self._due)
            if self._is_queued:
                tasks.callbacks.ready.append(self)

    def _visit(self, task: Any) -> None:
        future = awaited_future(task)
        if future is None:
            # Cancelling a task that has not begun would skip its `finally` blocks, and
            # cancelling one that is running could hit a wait outside the scope.
            is_between_steps = task is not current_task(self._tasks.loop) and getattr(
                task.get_coro(), "cr_suspended", True
            )
            if is_between_steps and not has_cancellation_queued(task):
                self._cancel(task)
        elif not future.done():
            if self._passes > _PASSES_WITHOUT_BACKOFF and self._backoff_of(task).defers(future):
                return
            if not has_cancellation_queued(task):
                self._cancel(task)
        self._due[task] = None

    def _cancel(self, task: Any) -> None:
        task.cancel(self.message)
        if task is self.host:
            self.requests += 1

    def _backoff_of(self, task: Any) -> Backoff:
        if self._backoffs is None:
            self._backoffs = {}
        if task not in self._backoffs:
            self._backoffs[task] = Backoff(task, self)
        return self._backoffs[task]


def new_cancellation(tasks: LoopTasks, host: Any, message: str) -> Cancellation:
    cancellation = Cancellation.__new__(Cancellation)
    cancellation._tasks, cancellation.host, cancellation.message = tasks, host, message
    cancellation._due, cancellation._backoffs = {}, None
    cancellation._is_queued = False
    cancellation._passes = cancellation.requests = 0
    return cancellation
