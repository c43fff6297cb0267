"""The lookups that send anyio's calls to our backend on our loops, and nowhere else."""

from __future__ import annotations

from asyncio import current_task
from typing import Any

from sniffio import thread_local as running_library

from .._compat.anyio import stock_lookup
from .._compat.asyncio import running_loop
from .._tasks.tree import running_tasks


def find_backend(asynclib_name: str | None = None) -> Any:
    """A short cut for a task on our loop. anyio's way to the table takes three Python calls."""
    loop = running_loop()
    if loop is not None and asynclib_name is None:
        backend = getattr(loop, "loopgroup_backend", None)
        is_in_task = backend is not None and current_task(loop) is not None
        if is_in_task and running_library.name != "trio":  # A task can call trio.run().
            return backend
    return stock_lookup(asynclib_name)


class BackendTable(dict):  # type: ignore[type-arg]
    """For "asyncio" it gives the running loop's own backend, if that loop has one."""

    def __getitem__(self, name: str) -> Any:
        if name == "asyncio":
            backend = getattr(running_loop(), "loopgroup_backend", None)
            if backend is not None:
                return backend
        backend = dict.get(self, name)
        if backend is None:
            raise KeyError(name)
        return backend


class OnOurLoops:
    """A method of one of anyio's classes, which is another while one of our loops is running."""

    __slots__ = ("_ours", "_stock")

    def __init__(self, ours: Any, stock: Any) -> None:
        self._ours, self._stock = ours.__get__, stock.__get__

    def __get__(self, instance: Any, owner: Any) -> Any:
        return (self._stock if running_tasks() is None else self._ours)(instance, owner)
