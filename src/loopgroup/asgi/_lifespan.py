"""The ASGI lifespan protocol.

uvicorn's own driver cannot be cancelled, and logs a failure where a caller needs it raised.
"""

from __future__ import annotations

import asyncio
import logging
import sysconfig
import traceback
from typing import Any

from .._errors import logger
from .._loop.current import current_loop
from ._uvicorn import Config


class LifespanError(RuntimeError):
    """The app's start-up or shutdown failed. The message is one line."""


class Lifespan:
    """One run of the app's lifespan. Its loop's thread only."""

    def __init__(self, config: Config) -> None:
        self.state: dict[str, Any] = {}
        self.has_started = False  # The host reads it once start() has returned.
        self._config = config
        versions = {"version": config.asgi_version, "spec_version": "2.0"}
        self._scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        self._events: asyncio.Queue[dict[str, str]] = asyncio.Queue()
        self._task: asyncio.Task[None] | None = None
        self._phase = "startup"
        self._answered = asyncio.Event()
        self._refusal: str | None = None
        self._error: BaseException | None = None

    @property
    def app(self) -> object:
        """The framework's app object, which puts itself in the scope from behind any middleware."""
        return self._scope.get("app", self._config.app)

    async def start(self, is_known: bool) -> None:
        """`is_known` says that the app has run its lifespan on another loop."""
        if self._config.lifespan == "off":
            return
        self._task = asyncio.create_task(self._call_app(), name="lifespan")
        await self._ask("startup")
        is_optional = self._config.lifespan == "auto" and not is_known
        if self._error and self._refusal is None and is_optional:
            # Raising is how the specification lets an app say that it has no lifespan.
            if current_loop().index == 0:
                logger.info(
                    "serving without a lifespan, for which the app raised %r%s",
                    self._error,
                    _place_of(self._error),
                    exc_info=self._error if logger.isEnabledFor(logging.DEBUG) else None,
                )
            self._error = None
        else:
            self._raise_failure()
            self.has_started = True

    async def stop(self) -> None:
        if self._task is not None and not self._task.done():
            await self._ask("shutdown")
        self._raise_failure()

    async def cancel(self) -> None:
        """End the app's call, if it has not returned."""
        if self._task is not None and self._task.cancel():
            await asyncio.wait([self._task])

    async def _ask(self, phase: str) -> None:
        self._phase = phase
        self._answered.clear()
        self._events.put_nowait({"type": f"lifespan.{phase}"})
        await self._answered.wait()

    async def _call_app(self) -> None:
        try:
            await self._config.loaded_app(self._scope, self._events.get, self._send)
        except BaseException as error:  # sys.exit() is a common way to refuse to start.
            self._error = error
            is_serving = self._phase == "startup" and self._answered.is_set()
            if is_serving and self._refusal is None and isinstance(error, Exception):
                logger.error("the app's lifespan failed while it was serving", exc_info=error)
        finally:
            self._answered.set()

    async def _send(self, message: dict[str, Any]) -> None:
        kind = message["type"]
        # Starlette reports a background task's crash as a failed shutdown, unasked.
        if kind in ("lifespan.startup.failed", "lifespan.shutdown.failed"):
            self._refusal = str(message.get("message", ""))
        elif kind != f"lifespan.{self._phase}.complete":
            raise RuntimeError(f"expected lifespan.{self._phase}.complete or .failed, not {kind!r}")
        if self._answered.is_set() and self._refusal is not None:
            logger.error("the app's lifespan failed while it was serving:\n%s", self._refusal)
        self._answered.set()

    def _raise_failure(self) -> None:
        if self._error is not None:
            cause = f"{type(self._error).__name__}: {self._error}{_place_of(self._error)}"
        elif self._refusal is not None:
            cause = self._refusal.strip() or "it gave no reason"
        else:
            return
        has_died = self._phase == "startup" and self.has_started
        if not self.has_started and current_loop().index:
            cause += (
                " (it had started on the first loop: put what a process can do only once in "
                "loopgroup.asgi.once(), or serve on one loop)"
            )
        what = "lifespan" if has_died else f"lifespan {self._phase}"
        failure = LifespanError(
            f"the app's {what} failed on {current_loop().name}: " + " ".join(cause.split())
        )
        if self._error is None and "\n" in cause:
            failure.add_note(cause)  # Often a traceback, which one line makes hard to read.
        raise failure from self._error


def _place_of(error: BaseException) -> str:
    """The last line of the app's own that it passed through, or else the line that raised it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("loopgroup.")
    ]
    libraries = ("<", *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    places = [place for place in frames if not place[0].startswith(libraries)] or frames
    return " (at {}:{})".format(*places[-1]) if places else ""
