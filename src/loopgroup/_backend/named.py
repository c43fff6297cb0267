"""`backend="loopgroup"`, which is our asyncio loop with a group open; and that loop alone."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, Literal

import sniffio

from .._aio.private import AsyncioLoop
from .._compat.anyio import backend_module, register_backend
from .._group.group import EventLoopGroup
from .._loop.this_thread import this_thread
from .._selectors.choice import SelectorOption, selector_opener
from .._turn.turn import Turn
from .._turn.wrong_thread import WrongThreadPolicy

NAME = "loopgroup"


def new_event_loop(
    *, selector: SelectorOption = "auto", wrong_thread: Literal["warn", "raise"] | None = None
) -> asyncio.AbstractEventLoop:
    """A complete asyncio loop with loopgroup's turn and transports, and no thread or group.

    Pass this function as the `loop_factory` of `asyncio.Runner`, anyio or uvicorn. The options
    are those of `EventLoopGroup`.
    """
    policy = WrongThreadPolicy(wrong_thread)
    return AsyncioLoop(Turn("loopgroup", selector_opener(selector), wrong_thread=policy))


def _split(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the options for anyio's asyncio backend, and those for the group."""
    known = [*inspect.signature(EventLoopGroup).parameters, "debug"]
    if unknown := sorted(set(options) - set(known)):
        raise ValueError(
            f"the loopgroup backend has no option {', '.join(map(repr, unknown))}: "
            f"it takes {', '.join(known)}"
        )
    for_group = dict(options)
    for_loop = {name: options[name] for name in ("selector", "wrong_thread") if name in options}
    for_asyncio = {
        "debug": for_group.pop("debug", None),
        "loop_factory": lambda: new_event_loop(**for_loop),
    }
    return for_asyncio, for_group


@contextlib.contextmanager
def _as_asyncio(group: EventLoopGroup) -> Iterator[None]:
    # anyio has set sniffio's variable to our name, which no library would recognise.
    library = sniffio.current_async_library_cvar.set("asyncio")
    outer_group, this_thread.group = this_thread.group, group
    try:
        yield
    finally:
        this_thread.group = outer_group
        sniffio.current_async_library_cvar.reset(library)


def _derive_backend(asyncio_backend: Any) -> type:
    class LoopGroupBackend(asyncio_backend):  # type: ignore[misc]
        @classmethod
        def run(
            cls, func: Callable[..., Any], args: Any, kwargs: Any, options: dict[str, Any]
        ) -> Any:
            for_asyncio, for_group = _split(options)
            group = EventLoopGroup(**for_group)

            async def main() -> Any:
                # Left on the running loop, so the group's work can still reach the host.
                async with group:
                    return await func(*args)

            main.__module__ = getattr(func, "__module__", main.__module__)
            main.__qualname__ = getattr(func, "__qualname__", main.__qualname__)
            try:
                with _as_asyncio(group):
                    return asyncio_backend.run(main, (), kwargs, for_asyncio)
            finally:
                group.shutdown(wait=False)  # For when main() never started.

        @classmethod
        def create_test_runner(cls, options: dict[str, Any]) -> Any:
            return _test_runner(asyncio_backend, *_split(options))

    return LoopGroupBackend


@contextlib.contextmanager
def _test_runner(
    asyncio_backend: Any, for_asyncio: dict[str, Any], for_group: dict[str, Any]
) -> Iterator[Any]:
    with (
        EventLoopGroup(**for_group) as group,
        _as_asyncio(group),
        contextlib.closing(for_asyncio["loop_factory"]()) as loop,
        asyncio_backend.create_test_runner({**for_asyncio, "loop_factory": lambda: loop}) as runner,
    ):
        loop.run_until_complete(group.__aenter__())
        yield runner
        # Ended on the running loop, so the group's work can still reach the host.
        loop.run_until_complete(group.__aexit__(None, None, None))


def register_name() -> None:
    if register_backend(NAME, _derive_backend):
        return

    def explain(attribute: str) -> Any:
        if "backend" not in attribute:  # Some tools probe everything in sys.modules.
            raise AttributeError(attribute)
        raise LookupError(
            'this version of anyio has no way to add backend="loopgroup": use backend="asyncio" '
            'with backend_options={"loop_factory": loopgroup.new_event_loop}'
        )

    stand_in = types.ModuleType(backend_module(NAME))
    vars(stand_in)["__getattr__"] = explain
    sys.modules[stand_in.__name__] = stand_in
