"""Every private name of anyio's that loopgroup relies on.

An anyio without them loses our backend, or the name "loopgroup", and nothing else.
"""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from operator import attrgetter
from types import FrameType
from typing import Any

from anyio import lowlevel
from anyio.abc import SocketStream
from anyio.lowlevel import checkpoint_if_cancelled
from anyio.streams.tls import TLSAttribute, TLSStream

# What our backend needs. It is not used if one of these is missing.
try:
    from anyio import TaskHandle
    from anyio._backends._asyncio import AsyncIOBackend as AsyncIOBackend
    from anyio._backends._asyncio import CancelScope as _StockScope
    from anyio._backends._asyncio import TaskGroup as _StockTaskGroup
    from anyio._core import _eventloop, _tasks
    from anyio._core import _synchronization as _sync
    from anyio._core._eventloop import loaded_backends as _stock_table
    from anyio._core._eventloop import threadlocals as threadlocals
    from anyio.abc._tasks import call_for_coroutine as call_for_coroutine
    from anyio.abc._tasks import get_callable_name as get_callable_name
    from anyio.abc._tasks import get_coro_name as get_coro_name

    stock_lookup: Callable[[str | None], Any] = _eventloop.get_async_backend
    StockScope: Any = _StockScope
    StockTaskGroup: Any = _StockTaskGroup
    # A scope that is never entered under anyio's own backend has no use for this slot.
    SCOPE_SPARE_SLOT: Any = StockScope._child_scopes
    # For each, where it keeps the real thing, and the members that depend on whether it has one.
    ADAPTERS = [
        (_sync.LockAdapter, "_internal_lock", ["_lock"]),
        (_sync.EventAdapter, "_internal_event", ["_event", "set"]),
        (_sync.SemaphoreAdapter, "_internal_semaphore", ["_semaphore"]),
        (
            _sync.CapacityLimiterAdapter,
            "_internal_limiter",
            ["_limiter", "total_tokens"],
        ),
    ]
    for _owner, _names in [
        (StockScope, ["_active", "_cancel_reason"]),
        (TaskHandle, ["_coro", "_name", "_exception", "_cancel_scope"]),  # Since anyio 4.14
        (TaskHandle, ["_finished_event", "_run_coro", "_start_value"]),  # Since anyio 4.14
        *[(adapter, [slot, *members]) for adapter, slot, members in ADAPTERS],
    ]:
        attrgetter(*_names)(_owner)
except (ImportError, AttributeError) as error:
    MISSING: str | None = str(error)
else:
    MISSING = None

_BUILT_ON_EVENTS = ("MemoryObjectSendStream.", "MemoryObjectReceiveStream.", "Condition.")
SCOPE_MESSAGE = "Cancelled via cancel scope "


def real_limiter(limiter: Any) -> Any:
    """One that was made outside any loop is an adapter for another."""
    return limiter._limiter if type(limiter) is _sync.CapacityLimiterAdapter else limiter


def is_scope_cancellation(error: asyncio.CancelledError) -> bool:
    """Tell anyio's cancel scopes, which cancel again at each checkpoint, from Task.cancel()."""
    return bool(error.args) and str(error.args[0]).startswith(SCOPE_MESSAGE)


def asyncio_checkpoint_if_cancelled() -> Callable[[], Coroutine[Any, Any, None]]:
    """The function behind the public one, which spends a microsecond on finding it."""
    try:
        from anyio._backends._asyncio import AsyncIOBackend
    except ImportError:
        return checkpoint_if_cancelled
    # Not bound now: on our loops, that name comes to give our backend's function.
    return lambda: AsyncIOBackend.checkpoint_if_cancelled()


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


def replace_lookup(lookup: Callable[..., Any]) -> None:
    """In the modules that look the backend up most often. `lookup` must agree with the table."""
    for module in (lowlevel, _eventloop, _sync, _tasks):
        vars(module)["get_async_backend"] = lookup


def is_entered(stock_scope: Any) -> bool:
    return bool(stock_scope._active)


def reason_of(stock_scope: Any) -> str:
    """What was passed to its cancel()."""
    return str(stock_scope._cancel_reason).partition("; reason: ")[2]


def new_task_handle(coroutine: Any, name: str, scope: Any, finished: Any) -> Any:
    """`TaskHandle()`, which would spend two microseconds on an import and two lookups."""
    # Since anyio 4.14
    handle: Any = object.__new__(TaskHandle)
    handle._coro, handle._name, handle._exception = coroutine, name, None
    handle._cancel_scope, handle._finished_event = scope, finished
    return handle


def handle_coroutine(handle: Any) -> Any:
    """What its task runs: the user's coroutine in the handle's scope, with the result noted."""
    # Since anyio 4.14
    return handle._run_coro()


def set_start_value(handle: Any, value: object) -> None:
    # Since anyio 4.14
    handle._start_value = value


def end_unstarted(handle: Any, error: BaseException) -> None:
    """A task that gets Task.cancel() before its first step never tells its handle."""
    # Since anyio 4.14
    if not handle._finished_event.is_set():
        handle._coro.close()
        handle._exception = error
        with contextlib.suppress(AttributeError):
            handle._cancelled_exc_class = asyncio.CancelledError  # Since anyio 4.17
        handle._finished_event.set()


def unsafe_user_of_events(frame: FrameType) -> str | None:
    """The call that is setting an event, if it is of a class that one thread must keep."""
    name = frame.f_code.co_qualname
    is_anyios = frame.f_globals.get("__name__", "").startswith("anyio.")
    return f"anyio's {name}()" if is_anyios and name.startswith(_BUILT_ON_EVENTS) else None


def holds_input(stream: object) -> bool:
    """Whether anyio's own asyncio stream, or its TLS stream, has read what nobody has received."""
    if isinstance(stream, TLSStream):
        records = getattr(stream, "_read_bio", None)
        session = stream.extra(TLSAttribute.ssl_object)
        return bool(session.pending() or (records and records.pending))
    is_socket = isinstance(stream, SocketStream)
    return is_socket and bool(getattr(getattr(stream, "_protocol", None), "read_queue", None))
