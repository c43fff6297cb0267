"""A task's place in line for a lock or an event, which it loses if its loop closes."""

from __future__ import annotations

from threading import get_ident

from .._bridge.waiter import Waiter, running_task
from .tree import LoopTasks, running_tasks


class Ticket(Waiter):
    """Made by the task that is about to wait, which calls `end()` afterwards."""

    __slots__ = ("tasks",)

    tasks: LoopTasks | None  # Of its loop, if that has our backend. It never changes.

    def begin(self) -> None:
        self.prepare(None)
        self.tasks = running_tasks()
        self.on_loop_close(_give_up)

    def end(self) -> None:
        self.end_wait()

    def wake_from(self, loop_thread_id: int) -> None:
        # Before it is parked, this is a signal handler that may have broken into wait() itself.
        if self.is_parked_on(loop_thread_id):
            self.resume()
        else:
            self.wake()

    def give_up(self) -> None:
        """Leave the line, and pass on whatever it was handed. It may be called twice."""
        raise NotImplementedError


def _give_up(ticket: Ticket) -> None:
    ticket.give_up()


def waking_thread() -> int:
    """The argument for `wake_from()`: this thread, if its tasks can be woken with no post.

    Outside a task this may be a signal handler, under a select that only a post would end.
    """
    tasks = running_tasks()
    if tasks is not None and not tasks.callbacks.waker.asleep:
        return get_ident()
    return 0 if running_task() is None else get_ident()
