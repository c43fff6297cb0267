"""Scopes and task groups that anyio's own backend made, when they are entered on our loops.

Two trees of scopes on one loop could not see each other's shields. So such an object hands its
work to a twin of ours, just as ours do to a twin of anyio's or trio's on any other loop. On those
loops, anyio's classes keep their own methods.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from .._compat.anyio import (
    SCOPE_SPARE_SLOT,
    AsyncIOBackend,
    StockScope,
    StockTaskGroup,
    is_entered,
    reason_of,
)
from .._tasks.checkpoints import cancel_shielded_checkpoint, checkpoint_if_cancelled
from .._tasks.scope import new_scope
from .._tasks.task_group import TaskGroup
from .table import OnOurLoops

_stock_exit = StockScope.__exit__
_stock_aexit = StockTaskGroup.__aexit__


def _forwarded(name: str) -> property:
    def assign(scope: _Forwarder, value: object) -> None:
        setattr(scope.twin, name, value)

    return property(operator.attrgetter(f"twin.{name}"), assign)


class _Forwarder:
    """What the class of one of anyio's scopes gains, once that scope has a twin."""

    __slots__ = ()

    twin: Any

    cancel_called = _forwarded("cancel_called")
    cancelled_caught = _forwarded("cancelled_caught")
    deadline = _forwarded("deadline")
    shield = _forwarded("shield")

    def cancel(self, reason: str | None = None) -> None:
        self.twin.cancel(reason)

    def __enter__(self) -> Any:
        self.twin.__enter__()
        return self

    def __exit__(self, *ending: Any) -> Any:
        return self.twin.__exit__(*ending)


@functools.cache
def _forwarding(kind: type) -> type:
    return type(kind.__name__, (_Forwarder, kind), {"__slots__": (), "twin": SCOPE_SPARE_SLOT})


def _forward(scope: Any, twin: Any) -> None:
    kind: Any = type(scope)
    twin.deadline, twin.shield = scope.deadline, scope.shield
    SCOPE_SPARE_SLOT.__set__(scope, twin)
    scope.__class__ = _forwarding(kind)
    if kind.cancel_called.fget(scope):  # Last, so that a cancel() meanwhile is not lost.
        twin.cancel(reason_of(scope))


def _enter_scope(scope: Any) -> Any:
    if not isinstance(scope, _Forwarder):
        if is_entered(scope):
            raise RuntimeError("Each CancelScope may only be used for a single 'with' block")
        _forward(scope, new_scope())
    return _Forwarder.__enter__(scope)


def _exit_scope(scope: Any, *ending: Any) -> Any:
    return (_Forwarder.__exit__ if isinstance(scope, _Forwarder) else _stock_exit)(scope, *ending)


async def _enter_group(group: Any) -> Any:
    if isinstance(group.cancel_scope, _Forwarder) or is_entered(group.cancel_scope):
        raise RuntimeError("TaskGroup cannot be entered more than once")
    twin = group.twin = TaskGroup()
    _forward(group.cancel_scope, twin.cancel_scope)
    group.create_task, group.start = twin.create_task, twin.start
    await twin.__aenter__()
    return group


async def _exit_group(group: Any, *ending: Any) -> Any:
    twin = getattr(group, "twin", None)
    return await (_stock_aexit(group, *ending) if twin is None else twin.__aexit__(*ending))


def install() -> None:
    for owner, name, ours in [
        (StockScope, "__enter__", _enter_scope),
        (StockScope, "__exit__", _exit_scope),
        (StockTaskGroup, "__aenter__", _enter_group),
        (StockTaskGroup, "__aexit__", _exit_group),
        # Its locks, and what we inherit, call these by that class's name.
        (AsyncIOBackend, "checkpoint_if_cancelled", staticmethod(checkpoint_if_cancelled)),
        (AsyncIOBackend, "cancel_shielded_checkpoint", staticmethod(cancel_shielded_checkpoint)),
    ]:
        setattr(owner, name, OnOurLoops(ours, vars(owner)[name]))
