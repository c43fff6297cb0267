"""One listener in front of a worker on each loop."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import ssl
import stat
import sys
import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import anyio

from .._channel.channel import Channel
from .._checks import require_count, require_seconds
from .._errors import logger
from .._group.group import EventLoopGroup
from .._locks import gil_is_on
from .._loop.current import current_loop
from .._loop.event_loop import thread_of
from .._services import listeners
from .._services.options import ServeOptions
from .._services.server import Server
from .._services.service import Service
from .._socket import sockets
from ._app_state import AppStateWatch
from ._proxied import BehindProxy
from ._uvicorn import Config
from ._worker import Worker

_DUAL_STACK = (socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)


@dataclass(frozen=True)
class Endpoint:
    """Where and how to listen."""

    host: str | None = None
    port: int = 0
    uds: str | os.PathLike[str] | None = None
    socks: Sequence[socket.socket] = ()
    tls: ssl.SSLContext | None = None
    backlog: int | None = None
    max_connections: int | None = None
    proxy_protocol: bool = False
    is_dual_stack: bool = False
    """Whether a listener on an IPv6 address takes IPv4 clients too."""

    def __post_init__(self) -> None:
        if bool(self.port) + (self.uds is not None) + bool(self.socks) > 1:
            raise ValueError("port, uds and sock each say where to listen: pass only one")
        if self.backlog is not None:
            require_count(self.backlog, "backlog", least=0)
        if self.max_connections is not None:
            require_count(self.max_connections, "max_connections")

    async def listen(self, at_end: contextlib.ExitStack) -> list[socket.socket]:
        if self.socks:
            socks = list(self.socks)
            for sock in socks:
                listeners.adopt(sock, self.backlog)
        elif self.uds is not None:
            path = os.fspath(self.uds)
            sock, remove_file = listeners.listen_unix(path, self.backlog, _mode_for(path))
            at_end.callback(remove_file)
            socks = [sock]
        else:
            options = [_DUAL_STACK] if self.is_dual_stack and ":" in (self.host or "") else []
            socks = await listeners.listen_tcp(self.host, self.port, self.backlog, False, options)
        for sock in socks:
            at_end.callback(sockets.release, sockets.claim(sock), sock)
            at_end.enter_context(sock)
        return socks


class AppService:
    """An app on a group, with a loaded `Config` for each loop. The host's thread only."""

    def __init__(self, configs: Sequence[Config], group: EventLoopGroup, endpoint: Endpoint):
        self._configs = configs
        self._group = group
        self._endpoint = endpoint
        self._workers: list[Worker] = []  # The loops read it, once it is filled.

    async def serve(self, on_started: Callable[[Server], object]) -> None:
        group, workers = self._group, self._workers
        _check(self._configs[0], group, self._endpoint)
        options = ServeOptions(
            protocol_factory=self._create_protocol,
            tls=self._endpoint.tls or self._configs[0].ssl,
            proxy_protocol=self._endpoint.proxy_protocol,
            max_connections=self._endpoint.max_connections,
            on_error=_log_failure,
        )
        await anyio.lowlevel.checkpoint_if_cancelled()
        with contextlib.ExitStack() as at_end:
            # Before the lifespans, so that a port in use costs no start-up.
            socks = await self._endpoint.listen(at_end)
            service = Service(socks, options, group.loops, group.next, group.loops[0])
            for config, loop in zip(self._configs, group.loops, strict=True):
                workers.append(Worker(config, loop, service))
            service.dependents += workers
            try:
                await self._run(service, on_started)
            except BaseException:
                for worker in workers:
                    if worker.failure is not None:
                        logger.error("%s", worker.failure, exc_info=worker.failure.__cause__)
                raise
        if failures := [worker.failure for worker in workers if worker.failure is not None]:
            for other in failures[1:]:
                failures[0].add_note(str(other))
            raise failures[0]

    async def retire(self, within: float) -> None:
        """Return when every HTTP connection has closed, which each does after its next response.

        Closing an idle connection instead could fail a request that is on its way into it.
        HTTP/2 clients are asked to leave at random times `within` so many seconds.
        """
        async with self._group.create_task_group() as tasks:
            for worker in self._workers:
                tasks.start_soon(worker.retire, within, loop=worker.loop)

    def _create_protocol(self) -> asyncio.Protocol:
        """On the connection's loop."""
        protocol = self._workers[current_loop().index].protocols.create()
        return BehindProxy(protocol) if self._endpoint.proxy_protocol else protocol

    async def _run(self, service: Service, on_started: Callable[[Server], object]) -> None:
        failure = None
        watch = AppStateWatch()
        async with self._group.create_task_group() as tasks:
            try:
                # One at a time, because lifespans are written for a process of their own.
                for worker in self._workers:
                    app = await tasks.start(worker.run, self._workers[0], loop=worker.loop)
                    watch.started(app, worker.loop.name)
                if len(self._workers) > 1:
                    _warn_if_gil_came_back()
                await service.serve(lambda: on_started(Server(service)))
            except Exception as error:
                failure = error  # Kept from the task group, which would wrap it.
                service.abort()
        if failure is not None:
            raise failure


def _mode_for(path: str) -> int:
    """That of the socket file that is being replaced, as uvicorn has it."""
    try:
        return stat.S_IMODE(os.stat(path).st_mode)
    except (OSError, ValueError):  # The second is for an abstract name.
        return 0o666  # The proxy in front is usually another user.


def _check(config: Config, group: EventLoopGroup, endpoint: Endpoint) -> None:
    if thread_of(group.loops[0]).options.library != "asyncio":
        raise ValueError(
            'uvicorn runs apps on asyncio: open the group without library="trio" '
            "(the host can still be trio)"
        )
    if endpoint.tls is not None and config.ssl is not None:
        raise ValueError("tls and the ssl_* options both set up TLS: pass only one")
    if config.timeout_graceful_shutdown is not None:
        require_seconds(config.timeout_graceful_shutdown, "timeout_graceful_shutdown")


def _log_failure(error: BaseException, channel: Channel) -> None:
    """uvicorn catches what the app raises, so this is its own, and costs one connection."""
    logger.error("the HTTP protocol failed on %r", channel, exc_info=error)


def _gil_was_asked_for() -> bool:
    return getattr(sys.flags, "gil", None) == 1


def _warn_if_gil_came_back() -> None:
    if sysconfig.get_config_var("Py_GIL_DISABLED") and gil_is_on() and not _gil_was_asked_for():
        logger.warning(
            "an import has turned the GIL back on, so the loops cannot run Python in parallel: "
            "upgrade or remove the extension that Python's RuntimeWarning names, "
            "or set PYTHON_GIL=0 if you know it to be thread-safe"
        )
