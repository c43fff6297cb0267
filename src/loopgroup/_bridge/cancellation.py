"""What happens to work on a loop when the task waiting for it is cancelled.

There are two kinds of cancellation. A cancel scope (trio's or anyio's) fires again at
every checkpoint, so it is safe to return a result instead. Task.cancel() and Ctrl-C fire
once, so they are held while the work ends and then raised.

Either kind reaches the work as a scope's. With task_cancel="once", a Task.cancel() is first
passed on as what it is, and any further cancellation turns it into a scope's.
"""

import asyncio
import concurrent.futures
import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, TypeAlias

import anyio
import outcome

from .._compat.anyio import is_scope_cancellation
from .._interrupts import protected
from .._trio import exception_types
from .waiter import Waiter, in_trio

# How work ended. None means that it was cancelled.
Ending: TypeAlias = "outcome.Value[Any] | outcome.Error | None"

_ABANDONED = "loopgroup: a second Ctrl-C ended the wait for work that is still running"


class Work(Protocol):
    def request_cancel(self) -> None: ...

    def take_ending(self) -> Ending: ...


class TakesTaskCancel(Protocol):
    """A user's work. Our own counts on shields, which Task.cancel() goes through."""

    def cancel_once(self, cause: BaseException) -> bool:
        """Pass on a waiter's Task.cancel(). False if the work has to be cancelled as usual."""

    def has_handled(self, cause: BaseException) -> bool:
        """Once it has ended: whether it got that cancellation, and no other."""


def cancellations() -> tuple[type[BaseException], ...]:
    return (asyncio.CancelledError, *exception_types("Cancelled"))


def interruptions(*others: type[BaseException]) -> tuple[type[BaseException], ...]:
    return (*cancellations(), KeyboardInterrupt, *others)


def contains(error: BaseException | None, test: Callable[[BaseException], bool]) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(test) is not None
    return error is not None and test(error)


def _was_abandoned(error: BaseException) -> bool:
    return _ABANDONED in getattr(error, "__notes__", ())


def is_ctrl_c(error: BaseException | None) -> bool:
    return contains(error, lambda leaf: isinstance(leaf, KeyboardInterrupt))


def is_task_cancel(error: BaseException) -> bool:
    return isinstance(error, asyncio.CancelledError) and not is_scope_cancellation(error)


def must_not_wait(error: BaseException | None) -> bool:
    """Whether a block that is being left with this error has to go at once."""
    return isinstance(error, GeneratorExit) or contains(error, _was_abandoned)


def mark_abandoned(error: BaseException) -> None:
    """Tell the user, and the enclosing blocks, that work was left behind."""
    error.add_note(_ABANDONED)


def cancel_requests() -> int:
    task = None if in_trio() else asyncio.current_task()
    return task.cancelling() if task else 0


def one_time_part(error: BaseException, requests_before: int) -> BaseException | None:
    """What has to be raised later, because it will not come again by itself."""
    if not isinstance(error, asyncio.CancelledError):
        return error if isinstance(error, KeyboardInterrupt) else None
    if not is_scope_cancellation(error):
        return error
    # asyncio merges a Task.cancel() into a scope's cancellation that is already on its
    # way; only the count shows that there were two.
    return asyncio.CancelledError() if cancel_requests() > requests_before + 1 else None


@protected
async def wait_regardless(
    waiter: Waiter, cause: BaseException | None, insist: Callable[[], None] | None = None
) -> BaseException | None:
    """Wait out the clean-up that `cause` began. Return any one-time cancellation met.

    `insist` is called at the next cancellation of either kind.
    """
    held: BaseException | None = None
    abandoned = False

    def look_for_second_ctrl_c() -> None:
        # asyncio.Runner turns the first Ctrl-C into Task.cancel(). The second escapes the
        # loop, and Runner cancels every task again while handling it. Only a plain
        # callback can see that, since a task has exceptions of its own.
        nonlocal abandoned
        if isinstance(sys.exception(), KeyboardInterrupt) and not waiter.woken:
            abandoned = True
            waiter.resume()

    with anyio.CancelScope(shield=insist is None) as scope:
        while not waiter.woken:
            requests = cancel_requests()
            try:
                await waiter.wait()
            except KeyboardInterrupt as interrupt:
                if is_ctrl_c(cause) or is_ctrl_c(held):
                    mark_abandoned(interrupt)
                    raise
                held = interrupt
            except asyncio.CancelledError as cancellation:
                held = cancellation if insist is None else one_time_part(cancellation, requests)
                asyncio.get_running_loop().call_soon(look_for_second_ctrl_c)
            if insist is not None and not waiter.woken:
                scope.shield = True
                insist()
                insist = None
    if abandoned and held is not None:
        mark_abandoned(held)
        raise held
    return held


def raise_alone(held: BaseException) -> NoReturn:
    """Before 4.16, anyio swallows a Task.cancel() whose context is a scope's cancellation."""
    try:
        raise held
    finally:
        held.__context__ = None


def arm_again(held: BaseException, error: BaseException | None) -> None:
    """Keep a one-time cancellation alive, although `error` or a result is about to leave."""
    if isinstance(held, KeyboardInterrupt):
        raise held from error
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()

    def cancel_unless_withdrawn() -> None:
        # By now the error may have left an asyncio.timeout block, which took its request
        # back. Cancelling at once would hit the code after that block.
        if requests and task.cancelling() >= requests:
            task.uncancel()
            task.cancel(*held.args[:1])

    task.get_loop().call_soon(cancel_unless_withdrawn)


@contextlib.contextmanager
def keeping(error: BaseException) -> Iterator[None]:
    """Around clean-up that awaits. No shield stops Task.cancel(), which would replace `error`."""
    try:
        yield
    except asyncio.CancelledError as late:
        if isinstance(error, cancellations()):
            raise
        arm_again(late, error)


@protected
async def wait_for(
    work: Work,
    waiter: Waiter,
    *,
    abandon: Callable[[], None] | None = None,
    discard: Callable[[Any], concurrent.futures.Future[None] | None] | None = None,
    once: TakesTaskCancel | None = None,
) -> Any:
    """Return the result of `work`, which wakes `waiter` when it has ended.

    With `abandon`, a cancellation calls that and does not wait. `discard` is given a
    result that has to be dropped, and may return a future to wait for.
    """
    requests = cancel_requests()
    try:
        await waiter.wait()
    except interruptions() as interruption:
        one_time = one_time_part(interruption, requests)
        if once is None or not (is_task_cancel(interruption) and once.cancel_once(interruption)):
            once = None
            work.request_cancel()
        if abandon is not None:
            abandon()
            raise
        insist = None if once is None else work.request_cancel
        held = await wait_regardless(waiter, interruption, insist)
        ending = work.take_ending()
        if once is not None and held is None and ending and once.has_handled(interruption):
            return ending.unwrap()  # As if it had been awaited directly.
        if one_time is not None and not is_ctrl_c(held):
            held = one_time
        if isinstance(ending, outcome.Error):
            if held is not None:
                arm_again(held, ending.error)
        elif ending is None or held is not None:
            if ending is not None and discard is not None and (gone := discard(ending.value)):
                waiter = Waiter()
                gone.add_done_callback(waiter.wake)
                await wait_regardless(waiter, held)
            if held is None or held is interruption:
                raise
            raise_alone(held)
    except GeneratorExit:
        work.request_cancel()
        raise
    else:
        ending = work.take_ending()
    if ending is None:
        raise concurrent.futures.CancelledError("the work was cancelled on its loop")
    try:
        return ending.value if type(ending) is outcome.Value else ending.unwrap()  # Saves calls.
    finally:
        del ending  # An error's traceback leads to this frame.


@protected
async def leave_block(
    waiter: Waiter,
    error: BaseException | None,
    cancel: Callable[[], None],
    find_failure: Callable[[], BaseException | None],
    cancel_once: Callable[[BaseException], bool] | None = None,
) -> None:
    """The `__aexit__` of a block that owns work on the loops, and is left with `error`.

    An error or a cancellation calls `cancel`. Either way it waits for `waiter`, and then
    raises what `find_failure` gives, or else a cancellation that arrived meanwhile.
    """
    requests = cancel_requests()
    cause = error
    if error is None:
        try:
            await waiter.wait()
        except interruptions(GeneratorExit) as interruption:
            cause = interruption
    held = one_time = None
    if cause is not None:
        one_time = one_time_part(cause, requests)
        if cancel_once is not None and is_task_cancel(cause) and cancel_once(cause):
            held = await wait_regardless(waiter, cause, cancel)
        else:
            cancel()
            if not must_not_wait(cause):
                held = await wait_regardless(waiter, cause)
    if waiter.woken:
        failure = find_failure()
        if failure is None and not isinstance(error, interruptions()):
            failure = error
        if failure is not None:
            if pending := held or one_time:
                arm_again(pending, failure)
            if failure is not error:
                raise failure
            return
    if pending := held or (None if one_time is cause else one_time):
        raise_alone(pending)
    if cause is not None and cause is not error:
        raise cause
