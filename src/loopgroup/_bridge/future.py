"""A concurrent.futures.Future that trio and asyncio can await."""

from __future__ import annotations

import concurrent.futures
import os
from collections.abc import Callable, Generator
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import outcome

from .._checks import require_function
from .._compat.futures import BaseFuture, has_stock_waiters
from .._errors import LoopClosedError
from .._interrupts import call_back, protected
from .._locks import global_lock
from .cancellation import Ending, TakesTaskCancel, wait_for
from .parking_lot import ParkingLot
from .waiter import Waiter, checkpoint

T = TypeVar("T")
# Has its argument called at some end. False if that has already come.
Subscribe: TypeAlias = Callable[[Callable[[], object]], bool]

_process = os.getpid()  # Only fork() changes it.
_lazy_lock = global_lock()


class Source(Protocol):
    """Whatever will settle a future."""

    def withdraw(self) -> bool: ...

    def request_cancel(self) -> None: ...

    def is_running(self) -> bool: ...

    def refuse_deadlock(self, call: str) -> None: ...

    def note_failure(self, failure: Failure) -> None: ...

    def report_unseen(self, error: BaseException) -> None: ...


class CallbackRunner:
    """What `add_done_callback` takes as its `loop`."""

    def __init__(self, queue_callback: Callable[[Callable[[Any], object], object], None]) -> None:
        self._queue_callback = queue_callback


class Failure:
    """Reports a future's error when it is collected, unless somebody looked.

    The future itself has no finalizer, because a Ctrl-C that lands in one is lost.
    """

    def __init__(self, source: Source, error: BaseException) -> None:
        self._source = source
        self.error = error
        self.seen = False  # Any thread may set it, and none clears it.

    def __del__(self) -> None:
        if not self.seen:
            self._source.report_unseen(self.error)


class Future(BaseFuture[T]):
    """The result of work on a loop. Any thread may use it, and any async code await it.

    It is never done while its work still runs. Cancelling `await future` calls
    `request_cancel()` and waits for the work to end.
    """

    # The base class stays "pending" until the work has ended, because it cannot go from
    # "running" to "cancelled".

    def __init__(self, source: Source, once: TakesTaskCancel | None = None) -> None:
        super().__init__()
        self._once = once
        self._source = source
        self._process = _process
        self._threads = ParkingLot()
        self._tasks = ParkingLot()
        # Set once, by the settling thread, before the future is done.
        self._ending: Ending = None
        self._failure: Failure | None = None
        super().add_done_callback(_wake_threads)  # First, as the base class wakes its own.

    def cancelled(self) -> bool:
        return self.done() and self._ending is None

    def running(self) -> bool:
        return not self.done() and self._source.is_running()

    def cancel(self) -> bool:
        """Withdraw the work if it is not running. True only if nothing runs and nothing will."""
        return (self._is_pending() and self._source.withdraw()) or self.cancelled()

    def request_cancel(self) -> None:
        """Like `cancel()`, but also stop running async or periodic work.

        `cancelled()` turns true once that work has cleaned up.
        """
        if self._is_pending():
            self._source.request_cancel()

    def result(self, timeout: float | None = None) -> T:
        """Block for the result. Raises `DeadlockError` on a loop that it would wait for."""
        error = self._error("result()", timeout)
        if error is None:
            return self._ending.value  # type: ignore[no-any-return, union-attr]
        try:
            raise error
        finally:
            del self, error  # The traceback holds this frame; the error holds the traceback.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Block for the failure. Raises `DeadlockError` on a loop that it would wait for."""
        return self._error("exception()", timeout)

    @protected
    def add_done_callback(
        self, fn: Callable[[Self], object], *, loop: CallbackRunner | None = None
    ) -> None:
        """Call `fn(future)` when it is done, on `loop` if one is given.

        If that loop has stopped by then, `fn` runs on the thread that finished the work.
        """
        require_function(fn)

        def call(future: Any) -> None:
            if loop is not None:
                try:
                    return loop._queue_callback(fn, future)
                except LoopClosedError:
                    pass
            call_back(fn, future)

        if self._process != _process and not self._is_pending():
            call(self)
        else:
            super().add_done_callback(call)

    @protected
    async def wait(self) -> None:
        """Wait until it is done. Cancelling this ends only the wait."""
        await (self._tasks.wait(self._subscribe()) if self._is_pending() else checkpoint())

    def __await__(self) -> Generator[Any, None, T]:
        return self._outcome().__await__()

    @protected
    def __repr__(self) -> str:
        return super().__repr__().replace("pending", "running" if self.running() else "pending", 1)

    @protected
    async def _outcome(self) -> T:
        if self._is_pending():
            waiter = self._subscribe()
        else:
            waiter = Waiter()
            waiter.resume()
        result: T = await wait_for(_Awaited(self), waiter, once=self._once)
        return result

    def _is_pending(self) -> bool:
        if self.done():
            return False
        if self._process != _process:
            raise LoopClosedError(
                "this future was made before fork(), and its work lives in the parent: "
                "open a new EventLoopGroup in the child"
            )
        return True

    def _error(self, call: str, timeout: float | None) -> BaseException | None:
        if self._is_pending():
            self._block(call, timeout)
        if not self.done():
            raise TimeoutError
        if self.cancelled():
            raise concurrent.futures.CancelledError
        if self._failure is None:
            return None
        self._failure.seen = True
        return self._failure.error

    @protected
    def _block(self, call: str, timeout: float | None) -> None:
        self._source.refuse_deadlock(call)
        waiter = self._threads.enter_thread()
        try:
            if not self.done():  # Looked at after entering, so settling cannot slip between.
                waiter.block(timeout)
        finally:
            self._threads.leave(waiter)

    @protected
    def _subscribe(self) -> Waiter:
        waiter = self._tasks.enter()
        if self.done():
            self._tasks.unpark_all()
        return waiter


class ScheduledFuture(Future[T]):
    """The future of delayed or periodic work.

    Periodic work ends only by failing or being cancelled. `cancel()` during a run
    returns false, and still stops the repetition.
    """


def settle(future: Future[Any], ending: Ending) -> None:
    future._ending = ending
    try:
        if ending is None:
            try:
                concurrent.futures.Future.cancel(future)
            finally:  # Only this tells concurrent.futures.wait() and as_completed().
                future.set_running_or_notify_cancel()
        elif isinstance(ending, outcome.Error):
            future._failure = Failure(future._source, ending.error)
            future._source.note_failure(future._failure)
            future.set_exception(ending.error)
        else:
            future.set_result(ending.value)
    finally:  # The base class lets a done callback's BaseException through.
        future._tasks.unpark_all()


def _wake_threads(future: Any) -> None:
    future._threads.unpark_all()


def is_waited_for(future: Future[Any]) -> bool:
    return bool(len(future._tasks) or len(future._threads) or has_stock_waiters(future))


def refuse_deadlock(future: Future[Any], call: str) -> None:
    """Raise if this thread must not block on `future`."""
    if future._is_pending():
        future._source.refuse_deadlock(call)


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


class _Uncancellable:
    def __init__(self, refuse_deadlock: Callable[[str], None] | None) -> None:
        self._refuse_deadlock = refuse_deadlock

    def withdraw(self) -> bool:
        return False

    def request_cancel(self) -> None:
        pass

    def is_running(self) -> bool:
        return False

    def refuse_deadlock(self, call: str) -> None:
        if self._refuse_deadlock is not None:
            self._refuse_deadlock(call)

    def note_failure(self, failure: Failure) -> None:
        pass

    def report_unseen(self, error: BaseException) -> None:
        pass  # A crash is logged where it happens.


class _ObservedFuture(Future[None]):
    @protected
    async def _outcome(self) -> None:
        await self.wait()
        return self.result()


class LazyFuture(_ObservedFuture):
    """Like a promise's, but its state is made on first use. Most are returned, and dropped."""

    def __init__(self, subscribe: Subscribe, refuse_deadlock: Callable[[str], None]) -> None:
        self._subscribe_to_end, self._refuse_deadlock = subscribe, refuse_deadlock
        self._process = _process

    def __getattr__(self, name: str) -> Any:
        self._begin()
        return object.__getattribute__(self, name)

    @protected
    def _begin(self) -> None:
        promise = Promise(self._refuse_deadlock)
        state = vars(promise.future)
        state["_process"] = self._process
        with _lazy_lock:
            if "_source" in vars(self):
                return
            # It takes on its state whole, so that no thread finds it pending after the end.
            if self._process == _process and not self._subscribe_to_end(self._end):
                promise.succeed()
            vars(self).update(state)

    def _end(self) -> None:
        with _lazy_lock:  # It may still be taking on its state.
            pass
        settle(self, outcome.Value(None))


class Promise:
    """The settling end of a termination or close future, which awaiting only observes."""

    __slots__ = ("future",)

    def __init__(self, refuse_deadlock: Callable[[str], None] | None = None) -> None:
        self.future: Future[None] = _ObservedFuture(_Uncancellable(refuse_deadlock))

    def succeed(self) -> None:
        settle(self.future, outcome.Value(None))

    def fail(self, error: BaseException) -> None:
        settle(self.future, outcome.Error(error))


def _note_fork() -> None:
    global _process
    _process = os.getpid()


os.register_at_fork(after_in_child=_note_fork)
