"""What a worker thread needs from the cancel scopes of the task that it works for."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

from .._compat.anyio import innermost_scope, is_cancelled, task_under


class Caller:
    """The scopes that the calling task is in now. Make it before any shield for the wait."""

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._scope = innermost_scope()

    def raise_if_cancelled(self) -> None:
        """From any thread."""
        if is_cancelled(self._scope):
            raise asyncio.CancelledError(f"Cancelled via cancel scope {id(self._scope):x}")

    @contextlib.contextmanager
    def adopt(self) -> Iterator[None]:
        """Put a new task of `loop` under those scopes. Their cancellation leaves the block."""
        with task_under(self._scope):
            yield
