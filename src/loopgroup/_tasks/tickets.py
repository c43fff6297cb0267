"""A task's place in line for a lock or an event, which it loses if its loop closes."""

from __future__ import annotations

import math
import threading
import weakref
from asyncio import get_running_loop
from contextvars import Context
from threading import get_ident
from typing import Any

from .._bridge.waiter import Waiter, is_trio_task, running_task
from .tree import LoopTasks, running_tasks


class Ticket(Waiter):
    """Made by the task that is about to wait, which calls `end()` afterwards."""

    __slots__ = ("_registry", "tasks")

    tasks: LoopTasks | None  # Of its loop, if that has our backend. It never changes.
    _registry: set[Ticket] | None

    def begin(self) -> None:
        self.prepare(None)
        self.tasks = running_tasks()
        if self.tasks is not None:
            self._registry = self.tasks.tickets
        else:  # A trio run does not end before its tasks have.
            self._registry = None if is_trio_task() else _registry_of(get_running_loop())
        if self._registry is not None:
            self._registry.add(self)

    def end(self) -> None:
        if self._registry is not None:
            self._registry.discard(self)

    def wake_from(self, loop_thread_id: int) -> None:
        # Before it is parked, this is a signal handler that may have broken into wait() itself.
        if self.is_parked_on(loop_thread_id):
            self.resume()
        else:
            self.wake()

    def give_up(self) -> None:
        """Leave the line, and pass on whatever it was handed. It may be called twice."""
        raise NotImplementedError


def give_up_all(tickets: set[Ticket]) -> None:
    """For a loop that has closed. Its tasks will never run, and must not hold up the others."""
    while tickets:
        tickets.pop().give_up()


def waking_thread() -> int:
    """The argument for `wake_from()`: this thread, if its tasks can be woken with no post.

    Outside a task this may be a signal handler, under a select that only a post would end.
    """
    tasks = running_tasks()
    if tasks is not None and not tasks.callbacks.waker.asleep:
        return get_ident()
    return 0 if running_task() is None else get_ident()


class _CloseWatch:
    """Another loop tells nobody that it has closed, but it does drop its timers' callbacks."""

    def __init__(self, tickets: set[Ticket]) -> None:
        self._tickets = tickets

    def __call__(self) -> None:
        """Only a virtual clock gets this far, and its loop is still open."""
        _registries.by_loop.pop(get_running_loop(), None)
        self._tickets = set()

    def __del__(self) -> None:
        give_up_all(self._tickets)


class _Registries(threading.local):
    def __init__(self) -> None:
        self.by_loop: weakref.WeakKeyDictionary[Any, set[Ticket]] = weakref.WeakKeyDictionary()


_registries = _Registries()


def _registry_of(loop: Any) -> set[Ticket]:
    tickets = _registries.by_loop.get(loop)
    if tickets is None:
        tickets = _registries.by_loop[loop] = set()
        loop.call_later(math.inf, _CloseWatch(tickets), context=Context())
    return tickets
