"""trio's private names: for driving a guest without a thread, and for noticing a shared object."""

import contextlib
import functools
import sys
from collections.abc import Callable
from threading import get_ident
from typing import Any

import outcome
import trio
from sniffio import thread_local as running_library

from . import log_missing

# ---- Driving a guest ----


class _Interrupted(list[Any]):
    """No events. To trio, a false result means that the whole of its wait has passed."""

    def __bool__(self) -> bool:
        return True


_INTERRUPTED = _Interrupted()


class _Wakeup:
    """In place of the socket pair by which trio would interrupt its helper thread."""

    def __init__(self, sockets: Any, wake: Callable[[], None]) -> None:
        _require(sockets, "wakeup_thread_and_signal_safe")
        self.wakeup_thread_and_signal_safe = wake
        self.drain, self.close = sockets.drain, sockets.close


class GuestRun:
    """A guest run, taken over from trio's driver, which waits on a helper thread. Its thread only.

    `first_tick` is the callback that `start_guest_run` has just given its host. `wake` is
    called when something outside the run makes a task runnable, or moves a deadline forward.
    """

    def __init__(self, first_tick: Any, wake: Callable[[], None]) -> None:
        guest = first_tick.__self__
        self._passes = guest.unrolled_run_gen
        self._runner = guest.runner
        self._io = io = guest.runner.io_manager
        _require(guest.runner, "runq", "guest_tick_scheduled", "main_task_outcome")
        _require(io, "get_events")
        self.fd: int = (io._epoll if sys.platform == "linux" else io._kqueue).fileno()
        """Readable when the run has I/O."""
        self.ending: outcome.Outcome[Any] | None = None
        io._force_wakeup = _Wakeup(io._force_wakeup, wake)  # Last, since it is the only change.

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


def take_over(first_tick: Any, wake: Callable[[], None]) -> GuestRun | None:
    """None, with the run left as it was, if this trio's guest cannot be driven."""
    try:
        return GuestRun(first_tick, wake)
    except AttributeError as missing:
        _log_once(missing.name, "each trio loop waits on a helper thread, which is slower")
        return None


# ---- Noticing a shared object ----


class RescheduleGuard:
    """Fails the wait of a task that another thread wakes. Its caller's lock guards it."""

    def __init__(self, make_error: Callable[[str], Exception]) -> None:
        self._make_error = make_error
        self._stock_reschedule = trio.lowlevel.reschedule
        self._checked_reschedule = self._reschedule
        self._watched: list[object] = []  # A run is listed once for each call that watches it.

    def watch_current_run(self) -> object:
        """Return what to give to unwatch(), or None if this trio cannot be watched."""
        task: Any = trio.lowlevel.current_task()
        try:
            runner = task._runner
            _require(task, "_next_send_fn", "_abort_func")
            _require(runner, "reschedule", "tasks", "trio_token")
            _require(trio._core, "reschedule")
            if runner not in self._watched:
                runner.__class__ = _guarded(type(runner), get_ident(), self._fail_wait)
        except (AttributeError, TypeError) as missing:
            name = getattr(missing, "name", "Runner")
            _log_once(name, "sharing a trio object between threads goes unnoticed")
            return None
        self._watched.append(runner)
        _install(self._checked_reschedule)
        return runner

    def unwatch(self, runner: Any) -> None:
        self._watched.remove(runner)
        if runner not in self._watched:
            runner.__class__ = type(runner).__base__
        if not self._watched:
            _install(self._stock_reschedule)

    @trio.lowlevel.enable_ki_protection
    def _reschedule(self, task: Any, *args: Any, **kwargs: Any) -> None:
        """Trio's own goes through the caller's run, and raises too late on a thread with none."""
        caller = get_ident()
        if getattr(task._runner, "loopgroup_thread_id", caller) == caller:
            self._stock_reschedule(task, *args, **kwargs)
        else:
            self._fail_wait(task)

    def _fail_wait(self, task: Any) -> None:
        """Raising in the caller would strand the other tasks that it has taken out of line."""

        def refuse_to_abort(_raise_cancel: object) -> trio.lowlevel.Abort:
            return trio.lowlevel.Abort.FAILED

        def deliver() -> None:
            if task._next_send_fn is None and task in task._runner.tasks:
                self._stock_reschedule(task, outcome.Error(self._make_error(task.name)))

        task._abort_func = refuse_to_abort  # Its own would look for it in the line, and fail.
        with contextlib.suppress(trio.RunFinishedError):
            task._runner.trio_token.run_sync_soon(deliver)


def _install(reschedule: Callable[..., None]) -> None:
    vars(trio._core)["reschedule"] = vars(trio.lowlevel)["reschedule"] = reschedule


def _guarded(stock: Any, thread_id: int, fail_wait: Callable[[Any], None]) -> type:
    stock_reschedule = stock.reschedule

    @trio.lowlevel.enable_ki_protection
    def reschedule(runner: Any, task: Any, *args: Any, **kwargs: Any) -> None:
        if task._runner is runner and get_ident() == thread_id:
            stock_reschedule(runner, task, *args, **kwargs)
        else:
            fail_wait(task)

    members = {"__slots__": (), "reschedule": reschedule, "loopgroup_thread_id": thread_id}
    return type(stock.__name__, (stock,), members)


def _require(owner: object, *names: str) -> None:
    for name in names:
        getattr(owner, name)


_log_once = functools.cache(functools.partial(log_missing, "trio"))
