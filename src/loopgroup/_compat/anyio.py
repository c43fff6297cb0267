"""Every private name of anyio's that loopgroup relies on.

They are imported where they are used, so that an anyio without them loses the named
backend and nothing else.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from anyio.lowlevel import checkpoint_if_cancelled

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
