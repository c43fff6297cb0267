"""The calls that a loop and a group share."""

from __future__ import annotations

import functools
import itertools
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, TypeVarTuple, overload

import anyio
import trio

from .._bridge.cancellation import wait_for
from .._bridge.future import Future, ScheduledFuture
from .._bridge.waiter import Waiter, in_trio
from .._channel import claims
from .._channel.channel import Channel
from .._channel.opening import Initializer, open_channel, open_connection
from .._checks import require_function, require_number, require_plain_function, require_seconds
from .._locks import longest_wait
from .._turn.job import Job, TimedJob
from .._turn.jobs import Room
from .._turn.turn import Turn

if TYPE_CHECKING:
    from .options import Options

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
P = ParamSpec("P")


class Submitter:
    """Ways to give a loop work.

    `fn` is a function or an async function. It runs in a copy of the caller's context
    variables. Jobs from one thread to one loop start in order.
    """

    _options: Options

    def _next_turn(self) -> Turn:
        raise NotImplementedError

    @overload
    async def run(
        self, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts, abandon_on_cancel: bool = ...
    ) -> T: ...
    @overload
    async def run(self, fn: Callable[[*Ts], T], *args: *Ts, abandon_on_cancel: bool = ...) -> T: ...
    @trio.lowlevel.enable_ki_protection
    async def run(
        self, fn: Callable[[*Ts], Any], *args: *Ts, abandon_on_cancel: bool = False
    ) -> Any:
        """Call `fn(*args)` on a loop and return its result, waiting for room if need be.

        Cancelling withdraws a queued call, waits for a function that is running, and
        cancels an async function and waits for its clean-up. With `abandon_on_cancel` it
        does not wait, and a late error is logged.
        """
        require_function(fn)
        await _raise_if_cancelled()
        return await run_on(self._next_turn(), fn, args, abandon=abandon_on_cancel)

    @overload
    def submit(
        self, fn: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]: ...
    @overload
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue `fn(*args, **kwargs)`, from any thread. A full queue calls `on_rejected`."""
        require_function(fn)
        turn = self._next_turn()
        job = Job(turn.jobs, functools.partial(fn, **kwargs) if kwargs else fn, args)
        future = _future_of(job, Future(job))
        self._offer(turn, job)
        return future

    def execute(self, fn: Callable[[*Ts], object], *args: *Ts) -> None:
        """Like `submit`, with no future: a failure goes to the loop's exception handler."""
        require_function(fn)
        turn = self._next_turn()
        self._offer(turn, Job(turn.jobs, fn, args))

    @overload
    def schedule(
        self, delay: float, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts
    ) -> ScheduledFuture[T]: ...
    @overload
    def schedule(self, delay: float, fn: Callable[[*Ts], T], *args: *Ts) -> ScheduledFuture[T]: ...
    def schedule(self, delay: float, fn: Callable[[*Ts], Any], *args: *Ts) -> ScheduledFuture[Any]:
        """Call `fn(*args)` once, no sooner than `delay` seconds from now. From any thread."""
        require_function(fn)
        require_number(delay, "delay")
        return self._schedule(max(delay, 0), fn, args)

    def schedule_at_fixed_rate(
        self, initial_delay: float, period: float, fn: Callable[[*Ts], object], *args: *Ts
    ) -> ScheduledFuture[None]:
        """Call `fn(*args)` every `period` seconds, until it raises or is cancelled.

        Runs never overlap. After a slow one, those that were missed follow at once.
        """
        require_function(fn)
        require_seconds(initial_delay, "initial_delay")
        require_seconds(period, "period", allow_zero=False)
        return self._schedule(initial_delay, fn, args, period, fixed_rate=True)

    def schedule_with_fixed_delay(
        self, initial_delay: float, delay: float, fn: Callable[[*Ts], object], *args: *Ts
    ) -> ScheduledFuture[None]:
        """Call `fn(*args)` again `delay` seconds after each run ends."""
        require_function(fn)
        require_seconds(initial_delay, "initial_delay")
        require_seconds(delay, "delay", allow_zero=False)
        return self._schedule(initial_delay, fn, args, delay)

    @trio.lowlevel.enable_ki_protection
    async def register(
        self, sock: socket.socket, initializer: Initializer | None = None
    ) -> Channel:
        """Give a connected stream socket, or a datagram socket, to a loop.

        `initializer(channel)` runs there before the first read; if it raises, the socket
        is closed. If this is cancelled before it starts, the socket is still the caller's.
        """
        claims.require_open_socket(sock)
        if initializer is not None:
            require_plain_function(initializer, "initializer")
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            raise ValueError("this is a listening socket: pass it to group.serve_socket()")
        fd = claims.claim(sock)
        try:
            await _raise_if_cancelled()
            turn = self._next_turn()
            channel: Channel = await run_on(
                turn, _register, (turn, sock, initializer), discard=discard_channel
            )
        except BaseException:
            claims.release(fd, sock)
            raise
        return channel

    def _offer(self, turn: Turn, job: Job) -> None:
        if not turn.jobs.offer(job, Room.NEEDED):
            for attempt in itertools.count(1):
                self._options.on_rejected(turn.handle, attempt)
                if turn.jobs.offer(job, Room.NEEDED):
                    return

    def _submit_when_room(self, fn: Callable[..., T], *args: Any) -> Future[T]:
        jobs = self._next_turn().jobs
        job = Job(jobs, fn, args)
        future = _future_of(job, Future(job))
        admitted = threading.Event()
        jobs.offer(job, Room.AWAITED, admitted)
        while not admitted.wait(longest_wait()):
            pass
        return future

    def _execute_unbounded(self, fn: Callable[..., object], *args: Any) -> None:
        jobs = self._next_turn().jobs
        jobs.offer_callback(Job(jobs, fn, args))

    def _submit_unbounded(self, fn: Callable[[], T]) -> Future[T]:
        jobs = self._next_turn().jobs
        job = Job(jobs, fn, ())
        future = _future_of(job, Future(job))
        jobs.offer(job, Room.EXEMPT)
        return future

    def _schedule(
        self,
        delay: float,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        period: float = 0.0,
        fixed_rate: bool = False,
    ) -> ScheduledFuture[Any]:
        turn = self._next_turn()
        job = TimedJob(turn.jobs, fn, args)
        job.deadline = turn.now() + delay
        job.period, job.repeats, job.fixed_rate = period, bool(period), fixed_rate
        future: ScheduledFuture[Any] = ScheduledFuture(job)
        _future_of(job, future)
        turn.jobs.offer_timed(job)
        return future


def _raise_if_cancelled() -> Coroutine[Any, Any, None]:
    return (trio if in_trio() else anyio).lowlevel.checkpoint_if_cancelled()  # type: ignore[no-any-return]


def _future_of(job: Job, future: Future[Any]) -> Future[Any]:
    job.on_end = lambda job: future._settle(job.take_ending())
    return future


def run_on(
    turn: Turn,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    *,
    abandon: bool = False,
    discard: Callable[[Any], Any] | None = None,
) -> Coroutine[Any, Any, Any]:
    """Queue the job now. The caller must await what this returns."""
    waiter = Waiter()
    job = Job(turn.jobs, fn, args)
    job.on_end = waiter.wake
    turn.jobs.offer(job, Room.AWAITED)
    return wait_for(job, waiter, abandon=job.abandon if abandon else None, discard=discard)


def _register(turn: Turn, sock: socket.socket, initializer: Initializer | None) -> Channel:
    claims.require_open_socket(sock)
    return open_channel(open_connection(turn, sock), None, initializer)


def discard_channel(channel: Channel) -> Future[None]:
    channel.abort()
    return channel.close_future
