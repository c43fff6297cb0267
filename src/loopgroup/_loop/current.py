"""Which loop this thread runs, and the values that it keeps."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from .._checks import require_plain_function
from .._errors import logger

if TYPE_CHECKING:
    from .._group.group import EventLoopGroup
    from .event_loop import EventLoop

T = TypeVar("T")


class _ThisThread(threading.local):
    # Not context variables, which would travel with a job to other threads.
    loop: EventLoop | None = None
    group: EventLoopGroup | None = None
    values: dict[LoopLocal[Any], Any]


this_thread = _ThisThread()


def current_loop() -> EventLoop:
    """The loop whose thread this is. Raises `RuntimeError` on any other thread."""
    if this_thread.loop is None:
        raise RuntimeError(
            "this thread is not one of a group's loops: call this from work given to group.run()"
        )
    return this_thread.loop


def current_group() -> EventLoopGroup:
    """The group of this thread's loop, or the one that the anyio backend opened."""
    if this_thread.group is None:
        raise RuntimeError(
            "this thread belongs to no group: call this from work given to group.run(), "
            'or under anyio.run(backend="loopgroup")'
        )
    return this_thread.group


class LoopLocal(Generic[T]):
    """One value for each loop, made by `factory()` at that loop's first `get()`.

    When a loop ends it calls `on_remove(value)` on its own thread, newest value first.
    """

    def __init__(
        self, factory: Callable[[], T], on_remove: Callable[[T], object] | None = None
    ) -> None:
        require_plain_function(factory, "factory")
        if on_remove is not None:
            require_plain_function(on_remove, "on_remove")
        self._factory = factory
        self._on_remove = on_remove

    def get(self) -> T:
        """This loop's value. Raises `RuntimeError` on any other thread."""
        current_loop()
        values = this_thread.values
        if self not in values:
            values[self] = self._factory()
        value: T = values[self]
        return value


def clear_loop_locals() -> None:
    while this_thread.values:
        local, value = this_thread.values.popitem()
        if local._on_remove is not None:
            try:
                local._on_remove(value)
            except BaseException:
                logger.exception("a LoopLocal's on_remove failed")
