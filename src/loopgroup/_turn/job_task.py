"""The coroutine of an async job's task.

It is not compiled with the job, because `python -m asyncio ps` can read only Python's own.
"""

from __future__ import annotations

from collections.abc import Coroutine
from typing import Any, Protocol

import anyio
from outcome import Value

from .._bridge.cancellation import Ending


class AsyncJob(Protocol):
    def open_scope(self) -> anyio.CancelScope: ...

    def ending_of(self, error: BaseException) -> Ending: ...

    def end_task(self, ending: Ending) -> None: ...


async def drive(job: AsyncJob, coroutine: Coroutine[Any, Any, Any]) -> None:
    ending: Ending = None
    try:
        with job.open_scope():
            ending = Value(await coroutine)
    except BaseException as error:
        ending = job.ending_of(error)
    job.end_task(ending)
    del ending  # An error's traceback has this frame, and they would keep each other.
