"""`loopgroup asgi`: from the flags to the processes that serve, and from a failure to a line."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import socket
import ssl
import sys
from collections.abc import Callable, Sequence
from types import TracebackType

import anyio

from .._errors import logger
from ..asgi import _uvicorn
from ..asgi._lifespan import LifespanError
from ..asgi._service import Endpoint
from ..asgi._uvicorn import Config
from . import asgi_flags, logs, roles
from .asgi_flags import Flags
from .link import ToSupervisor
from .process import Process, count_loops
from .signals import handling, unclaimed
from .supervisor import Supervisor


def run(arguments: Sequence[str]) -> int:
    flags = asgi_flags.parse(arguments)
    return _explaining_failure(flags, lambda: _start(flags))


def _start(flags: Flags) -> int:
    # First, or a file that is opened could take a descriptor that was not inherited.
    socks = [_inherit(flags.uvicorn["fd"])] if "fd" in flags.uvicorn else []
    config = _configure(flags)
    port = 0 if socks or config.uds is not None else config.port
    backlog = flags.uvicorn.get("backlog")
    endpoint = Endpoint(config.host, port, config.uds, socks, None, backlog, flags.max_connections)
    loops = count_loops(flags, 1 if config.should_reload else config.workers)
    if not (config.should_reload or config.workers > 1 or "workers" in flags.uvicorn):
        return Process(flags, config, endpoint, loops, roles.Alone(config)).run()
    with contextlib.ExitStack() as at_end:
        listeners = anyio.run(endpoint.listen, at_end)
        child = functools.partial(_child, flags, config, loops)
        if config.should_reload:
            return _reload(config, child, listeners)
        supervisor = Supervisor(child, listeners, config.workers, config.timeout_worker_healthcheck)
        if flags.metrics_port is not None:
            from . import metrics  # It needs an extra.

            collect = functools.partial(metrics.of_workers, supervisor.scrape)
            at_end.enter_context(metrics.exposed(collect, flags.metrics_host, flags.metrics_port))
        how = f"{config.workers} worker(s) of {loops} loop(s)"
        address = listeners[0].getsockname()
        return supervisor.run(lambda: roles.announce(config, address, how))


def _reload(config: Config, child: Callable[..., None], listeners: list[socket.socket]) -> int:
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
    for sock in sockets:
        sock.set_inheritable(False)
    endpoint = Endpoint(None, 0, None, sockets, None, None, flags.max_connections)
    role = roles.Reloaded(config) if link is None else roles.Supervised(config, link)

    def serve() -> int:
        process = Process(flags, config, endpoint, loops, role)
        # After a Ctrl-C, the reloader's SIGTERM can come when the process has drained already.
        signal.signal(
            signal.SIGTERM, lambda number, _: process.is_leaving or sys.exit(128 + number)
        )
        return process.run()

    sys.exit(_explaining_failure(flags, serve))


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
        if name in options and not os.access(options[name], os.R_OK):
            flag = name.replace("_", "-")
            raise ValueError(f"cannot read --{flag} {options[name]}: check the path and its mode")
    workers = os.environ.get("WEB_CONCURRENCY", "1")
    if "workers" not in options and not workers.strip().isdecimal():
        raise ValueError(f"WEB_CONCURRENCY is {workers!r}: set it to a whole number, or unset it")
    sys.path.insert(0, os.path.abspath(flags.app_dir))
    config = _uvicorn.configure(flags.app, options)
    logs.follow_uvicorn()
    return config


def _explaining_failure(flags: Flags, serve: Callable[[], int]) -> int:
    try:
        return serve()
    except KeyboardInterrupt:  # Before signals are ours.
        return 128 + signal.SIGINT
    except Exception as error:
        if (in_app := _part_in_app(error.__traceback__)) is not None:
            error.__traceback__ = in_app
            raise
        if not isinstance(error, ImportError | LifespanError | OSError | TypeError | ValueError):
            raise
        logger.debug("the failure in full:", exc_info=error)
        print(f"loopgroup: {_describe(error, flags)}", file=sys.stderr)
        return 1


def _part_in_app(trace: TracebackType | None) -> TracebackType | None:
    """The frames of the app's import or of its factory. A bug there needs its traceback."""
    while trace is not None:
        code, module = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__", "")
        if code is _uvicorn.call_factory.__code__:
            return trace
        if code.co_name == "<module>" and not module.startswith("loopgroup."):
            return trace
        trace = trace.tb_next
    return None


def _describe(error: Exception, flags: Flags) -> str:
    if isinstance(error, LifespanError) and error.__cause__ is not None:
        return f"{error} (--log-level debug shows the traceback)"
    if isinstance(error, socket.gaierror):
        host = flags.uvicorn.get("host")
        return f"cannot resolve --host {host!r}: {error.strerror}; give an address"
    if isinstance(error, ssl.SSLError):
        return f"cannot set up TLS: {error}; give a PEM certificate and the key that matches it"
    return getattr(error, "strerror", None) or str(error)
