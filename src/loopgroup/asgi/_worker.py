"""One loop's share of an ASGI service, from its lifespan's start-up to its shutdown."""

from __future__ import annotations

import asyncio

import anyio
from anyio.abc import TaskStatus

from .._bridge.future import Promise
from .._errors import logger
from .._loop.event_loop import EventLoop, thread_of
from .._services.service import Service
from .._turn.executor import turn_of
from ._hop import from_any_loop
from ._lifespan import Lifespan, LifespanError
from ._uvicorn import Config, Protocols, with_middleware

_TICK = 0.5  # Also how long a drain waits for a new connection's first request.
_CLEAN_UP = 1.0  # Seconds that a cancelled request gets to end.
_POLL = 0.02  # uvicorn does not say when a connection ends.


class Worker:
    """Its loop's thread only, except that any thread may call drain() and cut()."""

    def __init__(self, config: Config, loop: EventLoop, service: Service) -> None:
        self.loop = loop
        self._service = service
        self._requests_ended = Promise()
        self.drained = self._requests_ended.future
        self.failure: LifespanError | None = None  # The host reads it once run() has ended.
        self._config = config
        self.lifespan = Lifespan(config)
        hopping = with_middleware(config, lambda app: from_any_loop(app, loop))
        self.protocols = Protocols(hopping, self.lifespan.state)
        self._ticker: asyncio.TimerHandle | None = None
        self._drain_limit: asyncio.TimerHandle | None = None
        self._is_draining = False
        self._was_cut = asyncio.Event()

    def drain(self) -> None:
        turn_of(self.loop).jobs.post(self._drain)

    def abort(self) -> None:
        turn_of(self.loop).jobs.post(self._was_cut.set)

    async def retire(self, within: float) -> None:
        """Have HTTP connections close after their next response, and wait until all have."""
        self.protocols.retire(within)
        while self.protocols.has_http_connections():
            await anyio.sleep(_POLL)

    async def run(self, first: Worker, *, task_status: TaskStatus[object]) -> None:
        """It is a job throughout, so a closing group waits for requests and the lifespan."""
        has_started = False
        try:
            await self.lifespan.start(is_known=first.lifespan.has_started)
            has_started = True
            self._tick()
            task_status.started(self.lifespan.app)
            await self._service.ended.wait()
            await self._let_requests_finish()
        except anyio.get_cancelled_exc_class():
            self._service.abort()
            raise
        finally:
            with anyio.CancelScope(shield=True):
                await self._shut_down(has_started)

    async def _shut_down(self, has_started: bool) -> None:
        limit = thread_of(self.loop).options.shutdown_timeout
        if has_started:
            with anyio.move_on_after(limit):  # A loop that is blocked cannot close its connections.
                await self._service.ended.wait()
            await self._cancel_requests()
        self._note_requests_ended()
        with anyio.move_on_after(limit) as clean_up:
            if has_started:
                await self._stop_lifespan()
            await self.lifespan.cancel()
        if clean_up.cancelled_caught:
            self.failure = LifespanError(
                f"the app did not shut down on {self.loop.name} within {limit:g} s: shorten its "
                "clean-up, or raise the group's shutdown_timeout (for the command, "
                "--timeout-graceful-shutdown)"
            )
            with anyio.CancelScope(deadline=0):
                await self.lifespan.cancel()

    def _tick(self) -> None:
        self._ticker = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self.protocols.refresh_headers()
        if self._is_draining:
            self.protocols.dismiss()

    def _drain(self) -> None:
        if self._is_draining or self._ticker is None:
            return
        self._is_draining = True
        if (limit := self._config.timeout_graceful_shutdown) is not None:
            self._drain_limit = asyncio.get_running_loop().call_later(limit, self._service.abort)
        self._ticker.cancel()
        self._tick()

    async def _let_requests_finish(self) -> None:
        """Those that are left run background tasks, or have lost their clients."""
        async with anyio.create_task_group() as race:

            async def watch() -> None:
                while self.protocols.tasks:
                    await asyncio.wait(self.protocols.tasks)
                self._note_requests_ended()
                # Another loop's requests may be using what this loop's lifespan holds.
                for worker in self._service.dependents:
                    await worker.drained.wait()
                race.cancel_scope.cancel()

            race.start_soon(watch)
            await self._was_cut.wait()
            race.cancel_scope.cancel()

    async def _cancel_requests(self) -> None:
        """Their time is up already, so clean-up that waits must not keep the lifespan waiting."""
        if not (tasks := [task for task in self.protocols.tasks if task.cancel()]):
            return
        logger.warning("%s cancelled %d unfinished request(s)", self.loop.name, len(tasks))
        await asyncio.wait(tasks, timeout=_CLEAN_UP)
        if tasks := [task for task in tasks if task.cancel()]:
            logger.warning(
                "%s cancelled the clean-up of %d request(s), after %g s",
                self.loop.name,
                len(tasks),
                _CLEAN_UP,
            )
            await asyncio.wait(tasks, timeout=_POLL)

    def _note_requests_ended(self) -> None:
        for timer in (self._ticker, self._drain_limit):
            if timer is not None:
                timer.cancel()
        self._ticker = None
        if not self.drained.done():
            self._requests_ended.succeed()

    async def _stop_lifespan(self) -> None:
        try:
            await self.lifespan.stop()
        except LifespanError as error:
            self.failure = error  # Raised here, it would come out wrapped, once for each loop.
