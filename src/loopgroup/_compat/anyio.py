"""Every private name of anyio's that loopgroup relies on.

An anyio without them loses our backend, or the name "loopgroup", and nothing else.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

# What our backend needs. It is not even imported if one of these is missing.
try:
    from anyio._backends._asyncio import AsyncIOBackend as AsyncIOBackend
    from anyio._backends._asyncio import TaskState, _task_states
    from anyio._core import _eventloop
    from anyio._core._eventloop import claim_worker_thread as claim_worker_thread
    from anyio._core._eventloop import loaded_backends as _stock_table
    from anyio._core._eventloop import threadlocals as threadlocals
except ImportError as error:
    MISSING: str | None = str(error)
else:
    MISSING = None

_SCOPE_MESSAGE = "Cancelled via cancel scope "


def is_scope_cancellation(error: asyncio.CancelledError) -> bool:
    """Tell anyio's cancel scopes, which cancel again at each checkpoint, from Task.cancel()."""
    return bool(error.args) and str(error.args[0]).startswith(_SCOPE_MESSAGE)


def asyncio_checkpoint_if_cancelled() -> Callable[[], Coroutine[Any, Any, None]]:
    """The function behind the public one, which spends a microsecond on finding it."""
    try:
        from anyio._backends._asyncio import AsyncIOBackend
    except ImportError:
        return checkpoint_if_cancelled
    return AsyncIOBackend.checkpoint_if_cancelled


def register_backend(name: str, derive: Callable[[Any], type]) -> bool:
    """Enter `derive(anyio's asyncio backend)` in anyio's table. False if there is no table."""
    try:
        from anyio._backends._asyncio import AsyncIOBackend
        from anyio._core._eventloop import loaded_backends
    except ImportError:
        return False
    loaded_backends[name] = derive(AsyncIOBackend)
    return True


def backend_module(name: str) -> str:
    """The module that anyio imports for a backend that is not in its table."""
    return f"anyio._backends._{name}"


def replace_table(table: dict[str, Any]) -> None:
    """Have anyio look its backends up in `table`, which gains those that it has loaded."""
    table.update(_stock_table)
    _eventloop.loaded_backends = table


def innermost_scope() -> Any:
    state = _task_states.get(asyncio.current_task())  # type: ignore[arg-type]
    return state and state.cancel_scope


def is_cancelled(scope: Any) -> bool:
    return scope is not None and scope._effectively_cancelled


@contextlib.contextmanager
def task_under(scope: Any) -> Iterator[None]:
    task: Any = asyncio.current_task()
    if scope is None:
        yield
        return
    _task_states[task] = TaskState(None, scope)
    scope._tasks.add(task)
    try:
        yield
    finally:
        scope._tasks.discard(task)
