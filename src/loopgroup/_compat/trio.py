"""The private names of trio's that driving a guest relies on. _turn/trio_guard.py has the rest."""

from collections.abc import Callable
from typing import Any

import outcome
from sniffio import thread_local as running_library


class _Interrupted(list[Any]):
    """No events. To trio, a false result means that the whole of its wait has passed."""

    def __bool__(self) -> bool:
        return True


_INTERRUPTED = _Interrupted()


class _Wakeup:
    """In place of the socket pair by which trio would interrupt its helper thread."""

    def __init__(self, sockets: Any, wake: Callable[[], None]) -> None:
        self.wakeup_thread_and_signal_safe = wake
        self.drain, self.close = sockets.drain, sockets.close


class GuestRun:
    """A guest run, taken over from trio's driver, which waits on a helper thread.

    `first_tick` is the callback that `start_guest_run` has just given its host. `wake` is
    called when something outside the run makes a task runnable, or moves a deadline forward.
    """

    def __init__(self, first_tick: Any, wake: Callable[[], None]) -> None:
        guest = first_tick.__self__
        self._passes = guest.unrolled_run_gen
        self._runner = guest.runner
        self._io = io = guest.runner.io_manager
        io._force_wakeup = _Wakeup(io._force_wakeup, wake)
        self.fd: int = (io._epoll if hasattr(io, "_epoll") else io._kqueue).fileno()
        """Readable when the run has I/O."""
        self.ending: outcome.Outcome[Any] | None = None

    def has_runnable_task(self) -> bool:
        return bool(self._runner.runq)

    def tick(self, has_io: bool, timed_out: bool) -> float:
        """One pass of trio's scheduler. Return how long it may wait, or else set `ending`."""
        runner = self._runner
        runner.guest_tick_scheduled = True
        outer, running_library.name = running_library.name, "trio"
        try:
            try:
                events = self._io.get_events(0) if has_io or timed_out else None
            except OSError as error:
                self._passes.throw(error)  # It releases its descriptors, and raises.
            timeout: float = self._passes.send(events or ([] if timed_out else _INTERRUPTED))
        except StopIteration:
            self.ending, timeout = runner.main_task_outcome, 0.0
        except BaseException as error:
            self.ending, timeout = outcome.Error(error), 0.0
        finally:
            running_library.name = outer
        runner.guest_tick_scheduled = timeout <= 0
        return timeout
