"""Our `anyio.abc.AsyncBackend`. What it does not list is inherited from anyio's asyncio backend.

choice.py imports this once it knows that the installed anyio suits it.
"""

from __future__ import annotations

from typing import Any

from .._compat.anyio import AsyncIOBackend, replace_table
from . import threads
from .table import BackendTable

_Inherited: Any = AsyncIOBackend  # Its methods are class methods, and ours need no class.


class LoopGroupBackend(_Inherited):  # type: ignore[misc]
    # ---- Cancel scopes, task groups and time ----

    # ---- Locks ----

    # ---- Worker threads ----

    run_sync_in_worker_thread: Any = classmethod(threads.run_sync_in_worker_thread)
    run_async_from_thread = staticmethod(threads.run_async_from_thread)
    check_cancelled = staticmethod(threads.check_cancelled)

    # ---- Sockets ----


def attach(loop: Any) -> None:
    """Have anyio use this backend whenever `loop` is running."""
    loop.loopgroup_backend = LoopGroupBackend


replace_table(BackendTable())
