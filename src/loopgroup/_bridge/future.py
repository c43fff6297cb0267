"""A concurrent.futures.Future that trio and asyncio can await."""

from __future__ import annotations

import concurrent.futures
import contextlib
import math
import time
from collections.abc import Callable, Generator
from typing import Any, Protocol, Self, TypeVar

import outcome

from .._errors import LoopClosedError
from .._locks import Lock, longest_wait
from .cancellation import Ending, wait_for
from .waiter import Waiter, checkpoint

T = TypeVar("T")


class Source(Protocol):
    """Whatever will settle a future."""

    def withdraw(self) -> bool: ...

    def request_cancel(self) -> None: ...

    def is_running(self) -> bool: ...

    def refuse_deadlock(self, call: str) -> None: ...

    def note_failure(self, future: Future[Any]) -> None: ...

    def report_unseen(self, error: BaseException) -> None: ...


class _Executes(Protocol):
    def _execute_unbounded(self, fn: Callable[..., object], *args: Any) -> None: ...


class _Failure:
    """Reports its error when it is collected, unless somebody looked.

    The future itself has no finalizer, because a Ctrl-C that lands in one is lost.
    """

    def __init__(self, source: Source, error: BaseException) -> None:
        self._source = source
        self.error = error
        self.seen = False  # Any thread may set it, and none clears it.

    def __del__(self) -> None:
        if not self.seen:
            self._source.report_unseen(self.error)


class Future(concurrent.futures.Future[T]):
    """The result of work on a loop. Any thread may use it, and any async code await it.

    It is never done while its work still runs. Cancelling `await future` calls
    `request_cancel()` and waits for the work to end.
    """

    # The base class stays "pending" until the work has ended, because it cannot go from
    # "running" to "cancelled".

    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source
        self._waiter_lock = Lock()
        # Any thread, holding _waiter_lock.
        self._task_waiters: set[Waiter] | None = set()
        # Set once, by the settling thread, before the future is done.
        self._failure: _Failure | None = None

    def cancel(self) -> bool:
        """Withdraw the work if it is not running. True only if nothing runs and nothing will."""
        return self._source.withdraw() or self.cancelled()

    def request_cancel(self) -> None:
        """Like `cancel()`, but also stop running async or periodic work.

        `cancelled()` turns true once that work has cleaned up.
        """
        self._source.request_cancel()

    def running(self) -> bool:
        return not self.done() and self._source.is_running()

    def result(self, timeout: float | None = None) -> T:
        """Block for the result. Raises `DeadlockError` on a loop that it would wait for."""
        self._block("result()", timeout)
        try:
            return super().result(0)
        except BaseException as error:
            if self._failure is not None and error is self._failure.error:
                self._mark_seen()
            raise
        finally:
            del self  # The traceback holds this frame; the future holds the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block for the failure. Raises `DeadlockError` on a loop that it would wait for."""
        self._block("exception()", timeout)
        error = super().exception(0)
        self._mark_seen()
        return error

    def add_done_callback(
        self, fn: Callable[[Self], object], *, loop: _Executes | None = None
    ) -> None:
        """Call `fn(future)` when it is done, on `loop` if one is given.

        If that loop has stopped by then, `fn` runs on the thread that finished the work.
        """

        def call(future: Any) -> None:
            if loop is not None:
                try:
                    return loop._execute_unbounded(fn, future)
                except LoopClosedError:
                    pass
            fn(future)

        super().add_done_callback(call)

    async def wait(self) -> None:
        """Wait until it is done. Cancelling this ends only the wait."""
        waiter = Waiter()
        if not self._subscribe(waiter):
            await checkpoint()
            return
        try:
            await waiter.wait()
        finally:
            with self._waiter_lock:
                if self._task_waiters is not None:
                    self._task_waiters.discard(waiter)

    def __await__(self) -> Generator[Any, None, T]:
        waiter = Waiter()
        if not self._subscribe(waiter):
            waiter.resume()
        return wait_for(_Awaited(self), waiter).__await__()

    def __repr__(self) -> str:
        return super().__repr__().replace("pending", "running" if self.running() else "pending", 1)

    def _mark_seen(self) -> None:
        if self._failure is not None:
            self._failure.seen = True

    def _refuse_deadlock(self, call: str) -> None:
        if not self.done():
            self._source.refuse_deadlock(call)

    def _block(self, call: str, timeout: float | None) -> None:
        self._refuse_deadlock(call)
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                super().exception(min(left, longest_wait()))

    def _subscribe(self, waiter: Waiter) -> bool:
        with self._waiter_lock:
            if self._task_waiters is None:
                return False
            self._task_waiters.add(waiter)
            return True

    def _settle(self, ending: Ending) -> None:
        try:
            if ending is None:
                super().cancel()
                # Only this tells concurrent.futures.wait() and as_completed().
                self.set_running_or_notify_cancel()
            elif isinstance(ending, outcome.Error):
                self._failure = _Failure(self._source, ending.error)
                self._source.note_failure(self)
                self.set_exception(ending.error)
            else:
                self.set_result(ending.value)
        finally:  # The base class lets a done callback's BaseException through.
            with self._waiter_lock:
                waiters, self._task_waiters = self._task_waiters, None
            for waiter in waiters or ():
                waiter.wake()

    def _get_snapshot(self) -> Any:
        # Since Python 3.15, asyncio.wrap_future() reads the failure through this.
        self._mark_seen()
        return super()._get_snapshot()  # type: ignore[misc]


class ScheduledFuture(Future[T]):
    """The future of delayed or periodic work.

    Periodic work ends only by failing or being cancelled. `cancel()` during a run
    returns false, and still stops the repetition.
    """


class _Awaited:
    def __init__(self, future: Future[Any]) -> None:
        self._future = future

    def request_cancel(self) -> None:
        self._future.request_cancel()

    def take_ending(self) -> Ending:
        if self._future.cancelled():
            return None
        error = self._future.exception()
        return outcome.Value(self._future.result()) if error is None else outcome.Error(error)


class _Inevitable:
    def __init__(self, refuse_deadlock: Callable[[str], None]) -> None:
        self._refuse_deadlock = refuse_deadlock

    def withdraw(self) -> bool:
        return False

    def request_cancel(self) -> None:
        pass

    def is_running(self) -> bool:
        return False

    def refuse_deadlock(self, call: str) -> None:
        self._refuse_deadlock(call)

    def note_failure(self, future: Future[Any]) -> None:
        pass

    def report_unseen(self, error: BaseException) -> None:
        pass  # A crash is logged where it happens.


class Milestone(Future[None]):
    """A termination or close future: nobody can cancel it, and awaiting only observes."""

    def __init__(self, refuse_deadlock: Callable[[str], None]) -> None:
        super().__init__(_Inevitable(refuse_deadlock))

    def __await__(self) -> Generator[Any, None, None]:
        yield from self.wait().__await__()
        return self.result()

    def _reach(self, error: BaseException | None = None) -> None:
        self._settle(outcome.Value(None) if error is None else outcome.Error(error))
