"""anyio's own backend as the reference for ours: repeatable, and without three faults of its own.

test_cancel_scopes.py has a test of the right result for each fault.
"""

import asyncio
import contextlib
import random

import pytest
from anyio._backends import _asyncio as stock


class ShuffledSet(dict):
    """anyio cancels tasks in the order of a set, so any order is one that it may take."""

    chance = random.Random()

    def add(self, member):
        self[member] = None

    def discard(self, member):
        self.pop(member, None)

    remove = dict.__delitem__

    def __iter__(self):
        return iter(self.chance.sample(list(self.keys()), len(self)))


class Scope(stock.CancelScope):
    def __exit__(self, *ending):
        """A child's count of cancellations goes to its parent task, which loses a Task.cancel()."""
        parent = self._parent_scope
        is_outermost = parent is not None and parent._host_task is not self._host_task
        if is_outermost and (not self.cancel_called or self._parent_cancellation_is_visible_to_us):
            self._pending_uncancellations = 0
        return super().__exit__(*ending)


class TaskGroup(stock.TaskGroup):
    def _spawn(self, *args, **options):
        """A child is not cancelled if its group was, while all its other tasks had shields."""
        before = set(self._tasks)
        handle = super()._spawn(*args, **options)
        [task] = set(self._tasks) - before
        below = Scope()
        below._parent_scope = stock._task_states[task].cancel_scope
        below._restart_cancellation_in_parent()
        return handle


async def checkpoint_if_cancelled():
    """It spins for ever if a shield goes up while it waits for its cancellation."""
    state = stock._task_states.get(asyncio.current_task())
    while state and state.cancel_scope and state.cancel_scope._effectively_cancelled:
        await asyncio.sleep(0)


@contextlib.contextmanager
def in_use(seed):
    ShuffledSet.chance.seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOOPGROUP_ANYIO", "stock")
        patch.setattr(stock, "CancelScope", Scope)
        patch.setattr(stock, "TaskGroup", TaskGroup)
        patch.setattr(stock, "set", ShuffledSet, raising=False)
        patch.setattr(
            stock.AsyncIOBackend, "checkpoint_if_cancelled", staticmethod(checkpoint_if_cancelled)
        )
        yield
