"""Which loop this thread runs, and the values that it keeps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar, cast

from .._aio.workers import call_on_parent
from .._checks import require_plain_function
from .event_loop import EventLoop
from .this_thread import this_thread

T = TypeVar("T")


def current_loop() -> EventLoop:
    """The loop whose thread this is. Raises `RuntimeError` on any other thread."""
    loop = this_thread.loop
    if not isinstance(loop, EventLoop):
        raise RuntimeError(
            "this thread is not one of a group's loops: call this from work given to group.run()"
        )
    return loop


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
        """This loop's value; in a worker thread, that of the loop whose task started it.

        Raises `RuntimeError` on any other thread.
        """
        return call_on_parent(self._get) if this_thread.loop is None else self._get()

    def _get(self) -> T:
        current_loop()
        local = this_thread.local_values
        if self not in local.values:
            local.values[self] = self._factory()
            local.removals.append(lambda: self._remove(local.values.pop(self)))
        return cast(T, local.values[self])

    def _remove(self, value: object) -> None:
        if self._on_remove is not None:
            self._on_remove(cast(T, value))
