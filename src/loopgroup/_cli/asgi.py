"""`loopgroup asgi` and `loopgroup.asgi.run`: from the flags to the processes that serve."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import sys
from collections.abc import Callable

import anyio

from ..asgi import _uvicorn
from ..asgi._service import Endpoint
from ..asgi._uvicorn import Config
from . import failures, logs, roles
from .asgi_flags import Flags
from .link import ToSupervisor
from .process import Process, count_loops
from .signals import handling, unclaimed
from .supervisor import Supervisor

# Seconds that requests get under --reload, by default. Somebody is waiting to see their edit,
# and their browser may hold a stream open.
_RELOAD_DRAIN = 2


def run(flags: Flags) -> int:
    """Return the exit status."""
    return failures.explaining(flags, lambda: _start(flags), has_logging=False)


def _start(flags: Flags) -> int:
    # First, or a file that is opened could take a descriptor that was not inherited.
    socks = [_inherit(flags.uvicorn["fd"])] if "fd" in flags.uvicorn else []
    config = _configure(flags)
    return failures.explaining(flags, lambda: _serve(flags, config, socks))


def _serve(flags: Flags, config: Config, socks: list[socket.socket]) -> int:
    is_supervised = config.workers > 1 or (flags.is_command and "workers" in flags.uvicorn)
    has_children = is_supervised or config.reload
    if has_children and not isinstance(flags.app, str):
        raise TypeError('workers and reload import the app afresh: name it as "module:attribute"')
    endpoint = Endpoint(
        host=config.host,
        port=0 if socks or config.uds is not None else config.port,
        uds=None if socks else config.uds,
        socks=socks,
        backlog=flags.uvicorn.get("backlog"),
        max_connections=flags.max_connections,
        proxy_protocol=flags.proxy_protocol,
        is_dual_stack=has_children,  # As uvicorn has it.
    )
    loops = count_loops(flags, 1 if config.reload else config.workers)
    if not has_children:
        return Process(flags, config, endpoint, loops, roles.Alone(config, flags.is_command)).run()
    with contextlib.ExitStack() as at_end:
        listeners = anyio.run(endpoint.listen, at_end)
        child = functools.partial(_child, flags, config, loops)
        if config.reload:
            return _reload(config, child, listeners)
        supervisor = Supervisor(child, listeners, config.workers, config.timeout_worker_healthcheck)
        at_end.callback(supervisor.close)
        # A copy of this process is like a new one only if nothing of the user's has run in it.
        if flags.is_command and not {"env_file", "log_config"} & set(flags.uvicorn):
            supervisor.fork_first_workers()
        if flags.metrics_port is not None:
            from . import metrics  # It needs an extra.

            collect = functools.partial(metrics.of_workers, supervisor.scrape)
            at_end.enter_context(metrics.exposed(collect, flags.metrics_host, flags.metrics_port))
        how = f"{config.workers} worker(s) of {loops} loop(s)"
        address = listeners[0].getsockname()
        return supervisor.run(lambda: roles.announce(config, address, how))


def _reload(config: Config, child: Callable[..., None], listeners: list[socket.socket]) -> int:
    if config.timeout_graceful_shutdown is None:
        config.timeout_graceful_shutdown = _RELOAD_DRAIN
    reloader = _uvicorn.ChangeReload(config, child, listeners)

    def pass_on(number: int, frame: object) -> None:
        if number == signal.SIGHUP:
            reloader.should_exit.set()
        else:
            for process in multiprocessing.active_children():
                assert process.pid is not None
                os.kill(process.pid, number)

    with handling(unclaimed(signal.SIGHUP, signal.SIGUSR1), pass_on):
        reloader.run()
    return 0


def _child(
    flags: Flags,
    config: Config,
    loops: int,
    sockets: list[socket.socket],
    link: ToSupervisor | None = None,
) -> None:
    """Where a process of --workers, which has a link, or of --reload begins."""
    # The parent hears a Ctrl-C too, and ends this process if it is not serving at the time.
    signal.signal(signal.SIGINT, lambda number, frame: None)
    if link is not None:
        config.configure_logging()
    logs.follow_uvicorn()
    # New objects, because a forked worker's are claimed already, by its copy of the supervisor.
    socks = [socket.socket(fileno=sock.detach()) for sock in sockets]
    for sock in socks:
        sock.set_inheritable(False)
    endpoint = Endpoint(
        socks=socks, max_connections=flags.max_connections, proxy_protocol=flags.proxy_protocol
    )
    role = roles.Reloaded(config) if link is None else roles.Supervised(config, link)

    def serve() -> int:
        process = Process(flags, config, endpoint, loops, role)
        # After a Ctrl-C, the reloader's SIGTERM can come when the process has drained already.
        signal.signal(
            signal.SIGTERM, lambda number, _: process.is_leaving or sys.exit(128 + number)
        )
        return process.run()

    sys.exit(failures.explaining(flags, serve))


def _inherit(fd: int) -> socket.socket:
    try:
        sock = socket.socket(fileno=fd)
    except OSError as error:
        raise ValueError(
            f"--fd {fd} is not an inherited socket ({error.strerror}): systemd's first is 3"
        ) from None
    sock.set_inheritable(False)  # The app's children must not keep the port open.
    return sock


def _configure(flags: Flags) -> Config:
    options = flags.uvicorn
    for name in ("log_config", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs"):
        path = options.get(name)
        if isinstance(path, str | os.PathLike) and not os.access(path, os.R_OK):
            flag = name.replace("_", "-")
            raise ValueError(f"cannot read --{flag} {path}: check the path and its mode")
    workers = os.environ.get("WEB_CONCURRENCY", "1")
    if "workers" not in options and not workers.strip().isdecimal():
        raise ValueError(f"WEB_CONCURRENCY is {workers!r}: set it to a whole number, or unset it")
    if flags.app_dir is not None:
        sys.path.insert(0, os.path.abspath(flags.app_dir))
    config = _uvicorn.configure(flags.app, options)
    logs.follow_uvicorn()
    return config
