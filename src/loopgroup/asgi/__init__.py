"""Serving an ASGI application. It needs the `asgi` extra."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import sys
from collections.abc import Callable
from typing import Any, Literal

import anyio
from anyio.abc import TaskStatus

from .._group.group import EventLoopGroup
from .._services.server import Server
from . import _service, _uvicorn
from ._once import once

__all__ = ["once", "run", "serve"]


def run(
    app: Callable[..., Any] | str,
    *,
    loops: int | Literal["auto"] | None = None,
    app_per_loop: bool = False,
    **options: Any,
) -> None:
    """Serve `app` as `loopgroup asgi` does, until a signal has drained it. It is `uvicorn.run`.

    Where the command would exit with a status other than 0, this raises `SystemExit`. Off
    the main thread it handles no signals.

    Args:
        app: An ASGI application, or `"module:attribute"`. `workers`, `reload` and
            `app_per_loop` need the second form.
        loops: The number in each process, or `"auto"` for one for each usable CPU. By default,
            `LOOPGROUP_LOOPS` or 1.
        app_per_loop: Give each loop its own copy of the app's modules.
        options: Those of `uvicorn.run`.
    """
    from .._cli import asgi, asgi_flags  # They are built on this package's modules.

    flags = asgi_flags.of_call(app, loops, app_per_loop, options)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise RuntimeError("run() cannot be called from a running event loop: await serve() there")
    if status := asgi.run(flags):
        sys.exit(status)


async def serve(
    app: Callable[..., Any] | str,
    group: EventLoopGroup,
    port: int = 0,
    *,
    host: str | None = "127.0.0.1",
    uds: str | os.PathLike[str] | None = None,
    sock: socket.socket | None = None,
    tls: ssl.SSLContext | None = None,
    backlog: int | None = None,
    max_connections: int | None = None,
    task_status: TaskStatus[Server] = anyio.TASK_STATUS_IGNORED,
    **options: Any,
) -> None:
    """Report a `Server` through `task_status`, and serve `app` until cancelled or drained.

    The app's lifespan runs once on each loop. `Server.drain()` and the group's shutdown
    close idle connections and let requests finish; cancelling this cancels them. Either
    way the lifespans then shut down. A lifespan that fails raises `RuntimeError`.

    Args:
        app: An ASGI application, or `"module:attribute"`.
        group: Its chooser places each connection.
        port: 0 picks a free one; see `Server.port`.
        host: A name or address. None is every interface.
        uds: The path of a Unix socket to listen on instead.
        sock: A bound socket to listen on instead. It is closed at the end.
        tls: A server's `ssl.SSLContext`. uvicorn's `ssl_*` options work too.
        backlog: By default, the system's largest.
        max_connections: Past this many on all loops together, a new one is closed at once.
        options: Those of `uvicorn.Config`. Logging is left alone unless they ask otherwise.
    """
    if not isinstance(group, EventLoopGroup):
        raise TypeError(f"group must be an EventLoopGroup, not {type(group).__name__}")
    socks = [] if sock is None else [sock]
    endpoint = _service.Endpoint(host, port, uds, socks, tls, backlog, max_connections)
    configs = [_uvicorn.load(app, options)] * len(group.loops)
    await _service.AppService(configs, group, endpoint).serve(task_status.started)
