"""Serving an ASGI application on every loop of a group. It needs the `asgi` extra."""

from __future__ import annotations

import os
import socket
import ssl
from collections.abc import Callable
from typing import Any

import anyio
from anyio.abc import TaskStatus

from .._group.group import EventLoopGroup
from .._services.server import Server
from . import _service, _uvicorn
from ._once import once

__all__ = ["once", "serve"]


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
