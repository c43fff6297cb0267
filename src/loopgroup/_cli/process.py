"""One process that serves the app until it is signalled, or told by its supervisor.

The group's host has a thread of its own. That leaves the main thread to the first loop, where
the app can handle signals as under uvicorn, and lets the host act while any loop is blocked.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import enum
import functools
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import Protocol

import anyio
import outcome
from anyio.abc import TaskGroup

from .._errors import logger
from .._group.group import EventLoopGroup
from .._group.sizing import default_loop_count, usable_cpus
from .._interrupts import longest_wait
from .._locks import gil_is_on
from .._loop.borrowed import BorrowedThread
from .._loop.event_loop import EventLoop, thread_of
from .._loop.options import daemon_thread
from .._services.server import Server
from ..asgi import _uvicorn
from ..asgi._copies import AppModules, is_copied
from ..asgi._lifespan import LifespanError
from ..asgi._service import AppService, Endpoint
from ..asgi._uvicorn import Config
from . import failures, loading, logs
from .asgi_flags import Flags
from .link import Order
from .request_limit import RequestLimit
from .signals import SignalRelay, pass_to_app

_LAST_CHANCE = 1.0  # Seconds that clean-up gets after a second signal.
_AFTER_CRASH = 3.0  # And after a loop has crashed.
_LEFTOVERS = 2.0  # Seconds that the app's tasks and threads get once it has shut down.
_BLOCKED = 5.0  # Seconds past a limit until a loop that has not acted on it is given up.
_LEAST_SHUTDOWN = 15.0  # Seconds that a lifespan gets to shut down.


class Role(Protocol):
    """What depends on whether a process has a parent, and of which kind. The host calls it."""

    retiring_time: float
    """The most seconds that open connections get to move to another process."""

    exposes_metrics: bool

    is_whole_program: bool
    """Whether the process is to exit afterwards, and not to return to a caller."""

    def follow_parent(self, obey: Callable[[Order], None], collect: Callable[[], object]) -> None:
        """Start to take the parent's orders, and to give it metrics. From the main thread."""

    def order_for(self, number: signal.Signals, earlier: list[signal.Signals]) -> Order:
        """What SIGINT, SIGTERM or SIGHUP means, after the earlier ones."""

    def started(self, server: Server, loops: int) -> None: ...

    def leaving(self) -> None: ...


class _Stage(enum.Enum):
    IMPORTING = "no cancellation reaches it"
    STARTING = "in the lifespans"
    SERVING = "accepting connections"
    LEAVING = "retiring or draining"
    ENDED = "the lifespans have shut down, after a drain or a start that did not finish"


def count_loops(flags: Flags, processes: int) -> int:
    if flags.loops is not None:
        return usable_cpus() if flags.loops == "auto" else flags.loops
    if _is_count_in_environment():
        return default_loop_count()
    return usable_cpus() if flags.app_per_loop and processes == 1 and not gil_is_on() else 1


def _is_count_in_environment() -> bool:
    return bool(os.environ.get("LOOPGROUP_LOOPS", "").strip())


def _has_mode(flags: Flags, config: Config) -> bool:
    has_workers = config.workers > 1 or "workers" in flags.uvicorn
    return bool(flags.loops or flags.app_per_loop or has_workers or _is_count_in_environment())


class Process:
    """Made and run on the main thread. The rest is the host's, but any thread may give orders."""

    _service: AppService
    _server: Server

    def __init__(
        self, flags: Flags, config: Config, endpoint: Endpoint, loops: int, role: Role
    ) -> None:
        self._flags = flags
        self._endpoint = endpoint
        self._role = role
        self._earlier_threads = _awaited_threads()
        is_shared = loops > 1 and not flags.app_per_loop
        self._config = loading.load_shared(config) if is_shared else config
        self._main_thread = BorrowedThread()
        self._shutdown_timeout = max(config.timeout_graceful_shutdown or 0, _LEAST_SHUTDOWN)
        self._group = EventLoopGroup(
            loops,
            blocked_after=flags.blocked_after,
            shutdown_timeout=self._shutdown_timeout,
            thread_factory=self._thread_for,
        )
        self._host = asyncio.SelectorEventLoop()
        self._orders: asyncio.Queue[Order] = asyncio.Queue()
        self._relay = SignalRelay(self._host, self._on_signal)
        retire = functools.partial(self._order, Order.RETIRE)
        self._stand_in = _uvicorn.ServerStandIn(config, self._relay.forward, retire)
        self._deadline: asyncio.TimerHandle | None = None
        self._signals: list[signal.Signals] = []
        self._stage = _Stage.IMPORTING
        self._status = 0
        self._crash_status: int | None = None  # A crashed loop's thread sets it.
        self._has_returned = threading.Event()  # To a caller, whose program is to go on.

    @property
    def is_leaving(self) -> bool:
        return self._stage in (_Stage.LEAVING, _Stage.ENDED)

    def _thread_for(self, target: Callable[[], None], name: str) -> threading.Thread:
        is_first = name == self._group.loops[0].name
        return (self._main_thread.lend if is_first else daemon_thread)(target, name)

    def _order(self, order: Order) -> None:
        with contextlib.suppress(RuntimeError):  # The host has ended.
            self._host.call_soon_threadsafe(self._orders.put_nowait, order)

    def run(self) -> int:
        with contextlib.closing(self._host), contextlib.ExitStack() as at_end:
            if not self._role.is_whole_program:
                at_end.callback(self._has_returned.set)
            at_end.callback(self._group.shutdown)
            if self._flags.metrics_port is None:
                self._role.follow_parent(self._order, list)
                return self._run(lambda server: None)
            from . import metrics  # It needs an extra.

            ours = metrics.ProcessMetrics(self._group)
            if self._role.exposes_metrics:
                where = self._flags.metrics_host, self._flags.metrics_port
                at_end.enter_context(metrics.exposed(ours.collect, *where))
            self._role.follow_parent(self._order, ours.collect)
            return self._run(ours.add_server)

    def _run(self, on_started: Callable[[Server], None]) -> int:
        ending: list[outcome.Outcome[None]] = []  # The host's, until it is joined.

        def host() -> None:
            with asyncio.Runner(loop_factory=lambda: self._host) as runner:
                ending.append(runner.run(self._serve_and_obey(on_started)))

        in_our_context = functools.partial(contextvars.copy_context().run, host)
        thread = threading.Thread(target=in_our_context, name="loopgroup-host", daemon=True)
        with self._relay.installed(self._stand_in.on_signal):
            self._group.loops[0].execute(int)  # A loop's first job is what makes it take a thread.
            thread.start()
            self._main_thread.run()
            while thread.is_alive():
                thread.join(longest_wait())
        if self._crash_status is not None:
            return self._crash_status  # The loop has logged why.
        has_new_threads = not _awaited_threads() <= self._earlier_threads
        if self._role.is_whole_program and (self._stand_in.started or has_new_threads):
            gc.freeze()  # Collecting a framework's objects would be most of the time to exit.
            error = ending[0].error if isinstance(ending[0], outcome.Error) else None
            _after(_LEFTOVERS, _abandon_threads, _status_for(error) if error else self._status)
        ending[0].unwrap()
        logger.info("process %d stopped", os.getpid())
        pass_to_app(self._signals)
        return self._status

    # ---- Serving ----

    async def _serve_and_obey(self, on_started: Callable[[Server], None]) -> outcome.Outcome[None]:
        serving = anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._obey, serving, tasks)
            # Kept from the task group, which would wrap a failure.
            ending = await outcome.acapture(self._serve, serving, on_started)
            tasks.cancel_scope.cancel()
        return ending

    async def _serve(
        self, serving: anyio.CancelScope, on_started: Callable[[Server], None]
    ) -> None:
        def started(server: Server) -> None:
            self._server, self._stage = server, _Stage.SERVING
            logs.follow_uvicorn()
            on_started(server)
            self._stand_in.started = True
            self._role.started(server, len(self._group.loops))
            if not gil_is_on() and not _has_mode(self._flags, self._config):
                logger.info(
                    "one loop uses one core: for more, add --app-per-loop (a copy of the app for "
                    "each loop), --loops auto (loops that share the app) or --workers N (processes)"
                )

        with contextlib.ExitStack() as at_end:
            async with self._group:
                for loop in self._group.loops:
                    thread_of(loop).when_closing(functools.partial(self._exit_if_crashed, loop))
                    loop.execute(_let_exit_end, loop)
                try:
                    with serving:
                        configs = self._with_request_limit(await self._load(at_end))
                        logs.follow_uvicorn()
                        self._stage = _Stage.STARTING
                        self._service = AppService(configs, self._group, self._endpoint)
                        await self._service.serve(started)
                except Exception as failure:
                    self._limit_leftovers(failure)
                    raise
                self._limit_leftovers(None)

    async def _load(self, at_end: contextlib.ExitStack) -> list[Config]:
        loops, modules = self._group.loops, None
        if self._config.loaded:
            configs = [self._config] * len(loops)
        else:
            if len(loops) > 1:
                modules = at_end.enter_context(
                    AppModules(self._flags.app_dir or sys.path[0]).installed()
                )
            # A lone uvicorn imports the app first, and so its own handlers win.
            take_back = functools.partial(self._relay.take_back, self._stand_in.on_signal)
            configs = await loading.load_on_each(loops, self._config, take_back)
        self._stand_in.show_app(configs[0])
        if modules is None:
            return configs
        if not is_copied(module := str(self._flags.app).partition(":")[0]):
            logger.warning(
                "the loops share %s, because --app-per-loop copies only the Python modules under "
                "--app-dir (%s), outside any site-packages",
                module,
                modules.folder,
            )
        return [_uvicorn.with_middleware(config, modules.passing_to_threads) for config in configs]

    def _with_request_limit(self, configs: list[Config]) -> list[Config]:
        if (most := self._stand_in.limit_max_requests) is None:  # With this process's jitter.
            return configs

        def leave() -> None:
            logger.info("process %d has reached its limit of %d requests", os.getpid(), most)
            self._order(Order.RETIRE)

        limit = RequestLimit(most, leave)
        return [_uvicorn.with_middleware(config, limit.counting) for config in configs]

    # ---- Ending ----

    def _on_signal(self, number: signal.Signals) -> None:
        if number is signal.SIGUSR1:
            return self._orders.put_nowait(Order.DUMP)
        self._orders.put_nowait(self._role.order_for(number, self._signals))
        self._signals.append(number)

    async def _obey(self, serving: anyio.CancelScope, tasks: TaskGroup) -> None:
        retiring = anyio.CancelScope()
        while True:
            order = await self._orders.get()
            if order is Order.DUMP:
                level = max(logging.INFO, logger.getEffectiveLevel())  # It was asked for.
                dump = self._group.dump_tasks()
                logger.log(level, "tasks of process %d:\n%s", os.getpid(), dump)
            elif order is Order.STOP or self._stage is _Stage.IMPORTING:
                self._status = 128 + self._signals[-1] if self._signals else 1
                serving.cancel()
                # Cancellation does not reach code that blocks a loop or a worker thread.
                _after(_LAST_CHANCE, self._exit_unless_returned, self._status)
            elif self._stage is _Stage.STARTING:
                serving.cancel()
                self._limit_lifespans()
            elif self._stage is _Stage.SERVING:
                self._stage = _Stage.LEAVING
                tasks.start_soon(self._leave, order, retiring)
            elif order is Order.DRAIN:
                retiring.cancel()

    async def _leave(self, order: Order, retiring: anyio.CancelScope) -> None:
        self._role.leaving()
        if order is Order.RETIRE and (seconds := self._role.retiring_time):
            self._server.stop_accepting()
            with retiring, anyio.move_on_after(seconds):
                await self._service.retire(seconds / 2)
        elif seconds := self._config.timeout_lame_duck:
            with anyio.move_on_after(seconds):
                await self._service.retire(seconds / 2)
                await anyio.sleep_forever()
        self._stand_in.announce_exit()
        if (limit := self._config.timeout_graceful_shutdown) is not None:
            self._exit_in(limit + _BLOCKED, 1, "a loop is blocked past --timeout-graceful-shutdown")
        await self._server.drain()
        if self._stage is _Stage.LEAVING:
            self._limit_lifespans()

    def _limit_lifespans(self) -> None:
        self._exit_in(self._shutdown_timeout + _BLOCKED, 1, "a lifespan is blocking its loop")

    def _limit_leftovers(self, failure: Exception | None) -> None:
        """The group would wait for ever for a worker thread, or a task that blocks its loop."""
        if self._stage is _Stage.SERVING or self._crash_status is not None:
            return  # A crash has its own limit.
        has_failed_to_start = failure is not None and self._stage is not _Stage.LEAVING
        is_hurried = has_failed_to_start or self._config.timeout_graceful_shutdown is not None
        self._stage = _Stage.ENDED
        seconds = _LEFTOVERS + (0 if is_hurried else self._shutdown_timeout)
        status = 1 if failure else self._status
        self._exit_in(seconds, status, "the app has left tasks or threads running", failure)

    def _exit_in(
        self, seconds: float, status: int, cause: str, failure: Exception | None = None
    ) -> None:
        """Unless the host has ended by then. Each step of a drain replaces the last one's limit."""

        def give_up() -> None:
            try:
                logger.warning("exiting, because %s:\n%s", cause, self._group.dump_tasks())
                if isinstance(failure, LifespanError):
                    failures.report(failure, self._flags)
                elif failure is not None:
                    logger.error("process %d failed", os.getpid(), exc_info=failure)
            finally:
                _exit_now(status)

        if self._deadline is not None:
            self._deadline.cancel()
        self._deadline = self._host.call_later(seconds, give_up)

    def _exit_if_crashed(self, loop: EventLoop) -> None:
        """On any thread. The service ends by itself, but its clean-up may not."""
        if (crash := thread_of(loop).jobs.lifecycle.crash) is not None:
            logger.error("process %d is ending, because %s crashed", os.getpid(), loop.name)
            self._crash_status = _status_for(crash)
            _after(_AFTER_CRASH, self._exit_unless_returned, self._crash_status)

    def _exit_unless_returned(self, status: int) -> None:
        """On any thread."""
        if not self._has_returned.is_set():
            os._exit(status)


def _let_exit_end(loop: EventLoop) -> None:
    """A group's loops outlive `sys.exit()` in a task. An app's watchdog counts on its working."""
    thread_of(loop).turn.survives_exit = False


def _status_for(crash: BaseException) -> int:
    if isinstance(crash, SystemExit) and isinstance(crash.code, int | None):
        return crash.code or 0
    return 1


def _after(seconds: float, end: Callable[[int], object], status: int) -> None:
    last_resort = threading.Timer(seconds, end, [status])
    last_resort.daemon = True
    last_resort.start()


def _awaited_threads() -> set[threading.Thread]:
    return {each for each in threading.enumerate() if not each.daemon} - {threading.main_thread()}


def _abandon_threads(status: int) -> None:
    """Python would wait for them for ever. uvicorn does not, as it dies of its signal."""
    if names := sorted(each.name for each in _awaited_threads()):
        logger.warning("exiting without waiting for the app's threads: %s", ", ".join(names))
        _exit_now(status)


def _exit_now(status: int) -> None:
    try:
        sys.stdout.flush()
    finally:
        os._exit(status)
