"""Importing the app: inside each loop that has it to itself, or once for all."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import re
from collections.abc import Callable, Iterator, Sequence

import sniffio

from .._compat.asyncio import set_running_loop
from .._errors import logger
from .._loop.event_loop import EventLoop
from ..asgi import _uvicorn
from ..asgi._uvicorn import Config

# What asyncio, anyio, asgiref and Django say to code that must not be called on a running loop.
_NEEDS_NO_LOOP = re.compile(
    "from a running event loop|loop is already running|while another loop is running"
    "|^Already running asyncio|same thread as an async event loop|from an async context"
)


def load_shared(unloaded: Config) -> Config:
    """Outside any loop, because an app that loops share belongs to none of them."""
    try:
        return _uvicorn.with_app_loaded(unloaded)
    except RuntimeError as error:
        if "event loop" in str(error):
            error.add_note(
                "An app that loops share is loaded outside them. With --loops 1, --workers or "
                "--app-per-loop, it is loaded inside its own."
            )
        raise


async def load_on_each(
    loops: Sequence[EventLoop], unloaded: Config, after_import: Callable[[], None]
) -> list[Config]:
    """In turn. Context variables that the app sets meanwhile are set for the caller too."""
    configs: list[Config] = []
    for loop in loops:
        try:
            config, variables = await loop.run(_load, unloaded, after_import)
        except Exception as error:
            if configs:
                error.add_note(
                    f"The app was imported for {loops[0].name}, and failed for {loop.name}. Under "
                    "--app-per-loop its copies share each library's registries, and only one "
                    "thread can handle signals: move that step into loopgroup.asgi.once(), "
                    "or use --workers."
                )
            raise
        configs.append(config)
        for variable, value in variables:
            variable.set(value)
    return configs


def _load(
    unloaded: Config, after_import: Callable[[], None]
) -> tuple[Config, list[tuple[contextvars.ContextVar[object], object]]]:
    before = contextvars.copy_context()
    if not _import_inside_loop(unloaded):
        with _loop_hidden():
            _uvicorn.find(unloaded.app)
    after_import()
    config = _uvicorn.with_app_loaded(unloaded)
    after = contextvars.copy_context().items()
    return config, [(each, value) for each, value in after if before.get(each, before) is not value]


def _import_inside_loop(unloaded: Config) -> bool:
    """uvicorn imports inside its loop with --workers or --reload, and before it otherwise.

    So there are apps that need a running loop at import, and apps that need there to be none.
    """
    try:
        _uvicorn.find(unloaded.app)
    except Exception as error:
        if not _NEEDS_NO_LOOP.search(str(error)):
            raise
        logger.warning("importing the app again, outside the loop, because inside it: %s", error)
        return False
    return True


@contextlib.contextmanager
def _loop_hidden() -> Iterator[None]:
    loop, library = asyncio.get_running_loop(), sniffio.thread_local.name
    set_running_loop(None)
    sniffio.thread_local.name = None
    try:
        with contextlib.closing(asyncio.SelectorEventLoop()) as spare:
            asyncio.set_event_loop(spare)
            yield
    finally:
        set_running_loop(loop)
        asyncio.set_event_loop(loop)
        sniffio.thread_local.name = library
