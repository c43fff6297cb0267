"""The records that `dump_tasks()` returns, and their text."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from traceback import FrameSummary

# Past this depth the tree stops indenting, or a long chain of tasks would take quadratic space.
_DEEPEST = 20


@dataclass(frozen=True, kw_only=True)
class TaskRecord:
    """One task of a loop, or the plain function that it is running."""

    id: int
    name: str
    loop: str
    age: float | None
    """Seconds since it was submitted, if it is a job."""
    stack: tuple[FrameSummary, ...]
    """What it awaits, outermost first. Empty if its loop is blocked."""
    connection: str | None
    parent: str | None
    """The name of the task or thread that awaits it, or else that started it."""
    parent_id: int | None
    held_by: tuple[str, ...] = ()
    """If it waits for a lock or a limiter of loopgroup's backend, who holds that."""

    def __str__(self) -> str:
        age = "" if self.age is None else f", a job for {self.age:.1f} s"
        connection = "" if self.connection is None else f", with {self.connection}"
        held = f", waiting for a lock held by {', '.join(self.held_by)}" if self.held_by else ""
        return f"{self.name} on {self.loop}{age}{connection}{held}"


@dataclass(frozen=True, kw_only=True)
class LoopRecord:
    """One loop's part of a dump."""

    name: str
    tasks: tuple[TaskRecord, ...]
    """If it is blocked, only its jobs."""
    queued_jobs: int
    blocked_at: str | None
    """Its thread's stack, if it did not answer."""

    def __str__(self) -> str:
        state = "" if self.blocked_at is None else ", blocked"
        return f"{self.name}: {len(self.tasks)} running, {self.queued_jobs} queued{state}"


@dataclass(frozen=True)
class TaskDump:
    """What `group.dump_tasks()` gives. Its `str()` is a tree, with each task under its parent."""

    loops: tuple[LoopRecord, ...]

    def __str__(self) -> str:
        unlisted = {task.id for loop in self.loops for task in loop.tasks}
        children: defaultdict[int | None, list[TaskRecord]] = defaultdict(list)
        for loop in self.loops:
            for task in loop.tasks:
                children[task.parent_id].append(task)
        roots = {
            task.id for loop in self.loops for task in loop.tasks if task.parent_id not in unlisted
        }
        lines = []
        for loop in self.loops:
            lines.append(str(loop))
            lines += [f"|  {line}" for line in (loop.blocked_at or "").splitlines()]
            for task in loop.tasks:
                if task.id in roots:
                    lines += _subtree(task, children, unlisted)
        for loop in self.loops:
            for task in loop.tasks:
                if task.id in unlisted:
                    lines.append("tasks that wait for each other:")
                    lines += _subtree(task, children, unlisted)
        return "\n".join(lines)


def _subtree(
    root: TaskRecord, children: dict[int | None, list[TaskRecord]], unlisted: set[int]
) -> Iterator[str]:
    pending = [(root, 0)]
    while pending:
        task, depth = pending.pop()
        unlisted.discard(task.id)
        indent = "|  " * min(depth, _DEEPEST)
        yield f"{indent}+- {task}" + (f", for {task.parent}" if task.parent else "")
        for frame in task.stack:
            yield f"{indent}|    in {frame.name} ({frame.filename}:{frame.lineno})"
        pending += [
            (each, depth + 1) for each in reversed(children[task.id]) if each.id in unlisted
        ]
