"""The group of loops."""

from __future__ import annotations

import concurrent.futures
import contextlib
import threading
from collections.abc import (
    AsyncIterable,
    Awaitable,
    Callable,
    Coroutine,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Literal, Self, TypeVar, TypeVarTuple, overload

import anyio
from anyio.abc import TaskStatus

from .._bridge.future import Future
from .._checks import require_count, require_function, require_plain_function, require_seconds
from .._interrupts import protected
from .._loop.dump import TaskDump
from .._loop.event_loop import EventLoop, LoopStatistics, thread_of
from .._loop.inspection import dump_tasks
from .._loop.options import Options, daemon_thread
from .._loop.registration import Registrar
from .._loop.rejection import reject
from .._selectors.choice import SelectorOption, selector_opener
from .._services.connecting import Connecting
from .._services.library_server import OpenServer
from .._services.listeners import listen_tcp
from .._services.server import Server
from .._services.serving import Serving
from .._services.socket_options import SocketOption, checked
from .._turn.clock import Clock, time_of
from .._turn.executor import Submitter, raise_if_cancelled, submit_when_room, turn_of
from .._turn.strategy import Select, wait_when_idle
from .._turn.turn import Turn
from .._turn.wrong_thread import WrongThreadPolicy
from . import fan_out, per_loop
from .choosers import round_robin, stable_hash
from .lifetime import Lifetime
from .pool import Pool, PoolOptions, open_pool
from .serve_per_loop import PerLoopService
from .sizing import default_loop_count
from .task_group import TaskGroup

T = TypeVar("T")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class EventLoopGroup(Submitter, Registrar, Serving, Connecting, concurrent.futures.Executor):
    """Threads that each run a selector loop. Open it with `with` or `async with`.

    Leaving the block lets accepted work finish, or cancels it if the block failed. Then
    channels close, hooks run, and every thread is joined.

    Args:
        loops: How many. By default `LOOPGROUP_LOOPS`, or else the usable CPUs, but at most
            2 while the GIL is on.
        name: The threads are `name-0`, `name-1` and so on.
        library: What async functions run under on the loops, whatever the host runs.
        chooser: `chooser(loops)` returns a function that picks the next loop.
        selector: "auto", "epoll", "portable", "poll", "select", or a function that
            returns a new `selectors.BaseSelector`.
        select_strategy: `select_strategy(has_jobs)` gives each turn a `Select`.
        io_ratio: The percentage of a busy loop's time that is kept for I/O and asyncio's
            callbacks. At 100, every queued job runs in each turn.
        max_pending: How many unstarted jobs each loop's queue holds.
        on_rejected: `on_rejected(loop, attempt)` is called by a `submit` or `execute` that
            finds the queue full. It raises, or returns to try again. Attempts count from 1.
        thread_factory: `thread_factory(target, name)` returns an unstarted thread.
        clock: A `testing.ManualClock`.
        rebuild_threshold: How many early, empty selects in a row get a loop a new selector.
            Below 3, never.
        max_sleep: The longest that a loop sleeps at a time. None is no limit.
        quiet_period: A closing group takes outside work until none has come for this long.
        shutdown_timeout: When a closing group cancels the work that is left.
        task_cancel: What an asyncio job gets when its waiter is cancelled by `Task.cancel()` or
            `asyncio.timeout`. With "repeat" it is cancelled at every `await`, as by anyio. With
            "once" it gets one `Task.cancel()`, so its clean-up may await, for up to
            `shutdown_timeout`.
        blocked_after: Log the stack of any callback that holds a loop for this long.
        wrong_thread: What becomes of a call on a loop or a transport from another thread:
            "warn" hands it over, and "raise" refuses it. By default `LOOPGROUP_WRONG_THREAD`,
            or else "warn".
    """

    @protected
    def __init__(
        self,
        loops: int | None = None,
        *,
        name: str = "loopgroup",
        library: Literal["asyncio", "trio"] = "asyncio",
        chooser: Callable[[Sequence[EventLoop]], Callable[[], EventLoop]] = round_robin,
        selector: SelectorOption = "auto",
        select_strategy: Callable[[bool], Select] = wait_when_idle,
        io_ratio: int = 50,
        max_pending: int | None = None,
        on_rejected: Callable[[EventLoop, int], object] = reject,
        thread_factory: Callable[[Callable[[], None], str], threading.Thread] | None = None,
        clock: Clock | None = None,
        rebuild_threshold: int = 512,
        max_sleep: float | None = 1.0,
        quiet_period: float = 0.0,
        shutdown_timeout: float = 15.0,
        task_cancel: Literal["repeat", "once"] = "repeat",
        blocked_after: float | None = None,
        wrong_thread: Literal["warn", "raise"] | None = None,
    ) -> None:
        count = default_loop_count() if loops is None else loops
        require_count(count, "loops")
        require_plain_function(chooser, "chooser")
        if blocked_after is not None:
            require_seconds(blocked_after, "blocked_after", allow_zero=False)
        self._name = name
        self._options = Options(
            library=library,
            open_selector=selector_opener(selector),
            select_strategy=select_strategy,
            io_ratio=io_ratio,
            max_pending=max_pending,
            on_rejected=on_rejected,
            thread_factory=thread_factory or daemon_thread,
            clock=time_of(clock),
            rebuild_threshold=rebuild_threshold,
            max_sleep=max_sleep,
            quiet_period=quiet_period,
            shutdown_timeout=shutdown_timeout,
            task_cancel=task_cancel,
            wrong_thread=WrongThreadPolicy(wrong_thread),
        )
        Submitter.__init__(self, self._choose_turn, on_rejected)
        Registrar.__init__(self, self._choose_turn)

        with contextlib.ExitStack() as rollback:
            built = []
            for index in range(count):
                built.append(EventLoop(f"{name}-{index}", index, self._options, self))
                rollback.callback(built[-1].shutdown_gracefully, 0)
            self._loops = tuple(built)
            self._threads = [thread_of(loop) for loop in built]
            self._choose = chooser(self._loops)
            require_function(self._choose, "what the chooser returns")
            self._lifetime = Lifetime(name, self._loops, self._options, blocked_after)
            rollback.pop_all()

    def __repr__(self) -> str:
        return f"<EventLoopGroup {self._name} of {len(self._loops)}>"

    # ---- Placement ----

    @property
    def name(self) -> str:
        return self._name

    @property
    def loops(self) -> tuple[EventLoop, ...]:
        return self._loops

    def next(self) -> EventLoop:
        """The loop that the chooser picks."""
        return self._choose()

    def loop_for(self, key: Hashable) -> EventLoop:
        """The same loop for the same key; for `str`, `bytes` and `int`, in every run."""
        return self._loops[stable_hash(key) % len(self._loops)]

    def statistics(self) -> tuple[LoopStatistics, ...]:
        """One entry for each loop. From any thread."""
        return tuple(loop.statistics() for loop in self._loops)

    def _choose_turn(self) -> Turn:
        return turn_of(self._choose())

    # ---- Across threads ----

    def time(self) -> float:
        """The one clock of all its loops, from any thread. A trio host's own clock differs."""
        return self._threads[0].turn.now()

    @overload
    async def run_on_host(self, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts) -> T: ...
    @overload
    async def run_on_host(self, fn: Callable[[*Ts], T], *args: *Ts) -> T: ...
    @protected
    async def run_on_host(self, fn: Callable[[*Ts], Any], *args: *Ts) -> Any:
        """Like `run`, on the trio run or asyncio loop where the `async with` block was opened."""
        require_function(fn)
        if self._lifetime.host is None:
            raise RuntimeError(
                f"{self._name} has no async host to run this on: open it with `async with`"
            )
        self._threads[0].jobs.refuse_if_forked()
        await raise_if_cancelled()
        return await self._lifetime.host.run(fn, args)

    def dump_tasks(self) -> TaskDump:
        """Every task of every loop, from any thread. Print it for a tree.

        It blocks until the loops answer, but waits only half a second for one that is blocked.
        """
        return dump_tasks(self._threads)

    # ---- Structured concurrency ----

    @overload
    async def run_on_each(
        self, fn: Callable[[*Ts], Coroutine[Any, Any, T]], *args: *Ts
    ) -> list[T]: ...
    @overload
    async def run_on_each(self, fn: Callable[[*Ts], T], *args: *Ts) -> list[T]: ...
    @protected
    async def run_on_each(self, fn: Callable[[*Ts], Any], *args: *Ts) -> list[Any]:
        """Call `fn(*args)` on all loops at once, and return the results in the order of `loops`.

        A failure cancels the other calls, and all failures are raised as an `ExceptionGroup`.
        Cancelling stops every call as it stops `run`, and waits for them.
        """
        require_function(fn)
        await raise_if_cancelled()
        return await fan_out.run_on_each(self._loops, fn, args)

    def create_task_group(self) -> TaskGroup:
        """A nursery whose children run on the loops."""
        return TaskGroup(self._choose)

    def open_per_loop(
        self, factory: Callable[[], AbstractAsyncContextManager[T]]
    ) -> AbstractAsyncContextManager[per_loop.PerLoop[T]]:
        """Enter `factory()` on all loops at once, each in one task, and leave it there.

        If one fails to start, the others are left again. Leaving is never cancelled, but
        may take no longer than `shutdown_timeout`. Failures come as an `ExceptionGroup`.
        If the group shuts down first, the contexts are left once its other work has ended.
        """
        require_function(factory, "factory")
        return per_loop.open_per_loop(self._loops, factory, self._options.shutdown_timeout)

    async def serve_per_loop(
        self,
        open_server: OpenServer,
        port: int = 0,
        *,
        host: str | None = "127.0.0.1",
        backlog: int | None = None,
        reuse_port: bool = False,
        max_connections: int | None = None,
        socket_options: Iterable[SocketOption] | None = None,
        task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
    ) -> None:
        """Run another library's server on every loop, on one port, until cancelled or drained.

        It binds as `serve_tcp` does, with the same options, and reports a `Server` through
        `task_status` once every loop has entered its context. A drain stops accepting and leaves
        each context. A failure on one loop ends them all, and is raised in an `ExceptionGroup`.

        Args:
            open_server: `open_server(sock)` is called on each loop with its own copy of each
                listening socket. It returns an async context manager, or an awaitable that gives
                one. If the library passes `sock` to `create_server`, connections are placed,
                counted and limited as by `serve_tcp`. Otherwise it accepts by itself.
        """
        require_function(open_server, "open_server")
        if backlog is not None:
            require_count(backlog, "backlog", least=0)
        options = checked(socket_options)
        service = PerLoopService(self._loops, self._choose, max_connections, options)
        await raise_if_cancelled()
        socks = await listen_tcp(host, port, backlog, reuse_port, options)
        await service.serve(open_server, socks, backlog, task_status.started)

    def open_pool(
        self,
        connect: Callable[[], Awaitable[T]],
        size: int = 10,
        *,
        idle_timeout: float | None = None,
        max_lifetime: float | None = None,
        check: Callable[[T], object] | None = None,
    ) -> AbstractAsyncContextManager[Pool[T]]:
        """Keep connections for reuse, each on the loop that made it, and close them at the end.

        Args:
            connect: An async function that gives a stream, or anything else with `aclose()`
                or `close()`. It is called as connections are needed.
            size: The most connections for each loop.
            idle_timeout: Close one that has been unused for this many seconds.
            max_lifetime: Close one that is this many seconds old, once it is unused.
            check: `check(connection)`, plain or async, runs before one is lent again. If it
                raises or returns False, that one is closed and another is tried.
        """
        options = PoolOptions(connect, size, idle_timeout, max_lifetime, check)
        return open_pool(self._loops, options, self._options.shutdown_timeout)

    @overload
    def as_completed(
        self,
        fn: Callable[[T], Coroutine[Any, Any, R]],
        items: Iterable[T] | AsyncIterable[T],
        *,
        limit: int = ...,
        key: Callable[[T], Hashable] | None = ...,
    ) -> AbstractAsyncContextManager[fan_out.Results[R]]: ...
    @overload
    def as_completed(
        self,
        fn: Callable[[T], R],
        items: Iterable[T] | AsyncIterable[T],
        *,
        limit: int = ...,
        key: Callable[[T], Hashable] | None = ...,
    ) -> AbstractAsyncContextManager[fan_out.Results[R]]: ...
    def as_completed(
        self,
        fn: Callable[[T], Any],
        items: Iterable[T] | AsyncIterable[T],
        *,
        limit: int = 100,
        key: Callable[[T], Hashable] | None = None,
    ) -> AbstractAsyncContextManager[fan_out.Results[Any]]:
        """Call `fn(item)` on the loops, and iterate over the results as they finish.

        At most `limit` are running or unread, and items are taken only as needed. With
        `key`, an item goes to `loop_for(key(item))`. Leaving the block cancels the rest.
        A failure cancels the block, which raises an `ExceptionGroup`.
        """
        require_function(fn)
        require_count(limit, "limit")
        if key is not None:
            require_plain_function(key, "key")

        def place(item: T) -> EventLoop:
            return self.next() if key is None else self.loop_for(key(item))

        return fan_out.as_completed(fn, fan_out.iterate(items), limit, place)

    # ---- concurrent.futures.Executor ----

    @overload
    def map(
        self, fn: Callable[..., Coroutine[Any, Any, T]], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[T]: ...
    @overload
    def map(
        self, fn: Callable[..., T], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[T]: ...
    def map(
        self, fn: Callable[..., Any], *iterables: Iterable[Any], **options: Any
    ) -> Iterator[Any]:
        """`Executor.map`, which here waits for room instead of calling `on_rejected`."""
        require_function(fn)
        self._lifetime.refuse_deadlock("map()")
        return _WaitingExecutor(self._choose_turn).map(fn, *iterables, **options)

    @protected
    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """`Executor.shutdown`: begin a graceful shutdown, and with `wait`, see it through.

        Queued jobs run, and submitted futures finish, however long that takes.
        `shutdown_timeout` counts from then, for whatever else is left.
        """
        if wait:
            self._lifetime.refuse_deadlock("shutdown()")
        self._lifetime.begin_shutdown(finishes_submitted=True)
        if cancel_futures:
            for thread in self._threads:
                thread.jobs.withdraw_all()
        if wait:
            self._lifetime.join()

    # ---- Ending ----

    @property
    def termination_future(self) -> Future[None]:
        """Done when every loop's thread has been joined, whether or not one crashed."""
        return self._lifetime.termination

    def shutdown_gracefully(
        self, quiet_period: float | None = None, timeout: float | None = None
    ) -> Future[None]:
        """Begin to end the group, and return `termination_future`. The first call's times win."""
        self._lifetime.begin_shutdown(quiet_period, timeout)
        return self._lifetime.termination

    def __enter__(self) -> Self:
        self._lifetime.enter_block()
        return self

    @protected
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._lifetime.exit_block(error)

    @protected
    async def __aenter__(self) -> Self:
        self._lifetime.enter_async_block()
        return self

    @protected
    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._lifetime.exit_async_block(error)


class _WaitingExecutor(concurrent.futures.Executor):
    """The stock `map`, over a `submit` that waits for room."""

    def __init__(self, choose: Callable[[], Turn]) -> None:
        self._choose = choose

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return submit_when_room(self._choose(), fn, *args)
