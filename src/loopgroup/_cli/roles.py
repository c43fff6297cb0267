"""The three ways in which a serving process is run: alone, by --reload, and by --workers."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable

from .._errors import logger
from .._locks import gil_is_on
from .._services.server import Server
from ..asgi._uvicorn import Config
from .link import Order, Report, ToSupervisor

_LONGEST_RETIREMENT = 5.0  # Seconds.


def announce(config: Config, address: object, how: str) -> None:
    if isinstance(address, tuple):
        host = f"[{address[0]}]" if ":" in address[0] else address[0]
        where = f"{'https' if config.is_ssl else 'http'}://{host}:{address[1]}"
    else:
        where = f"unix socket {address!r}"
    gil = "on" if gil_is_on() else "off"
    logger.info("serving on %s with %s, GIL %s, process %d", where, how, gil, os.getpid())


class Alone:
    retiring_time = 0.0  # There is no other process.
    exposes_metrics = True

    def __init__(self, config: Config, is_whole_program: bool = True) -> None:
        self.is_whole_program = is_whole_program
        self._config = config

    def follow_parent(self, obey: Callable[[Order], None], collect: Callable[[], object]) -> None:
        pass

    def order_for(self, number: signal.Signals, earlier: list[signal.Signals]) -> Order:
        if number is signal.SIGHUP:  # A terminal that closes can send two.
            logger.info("SIGHUP: draining; with --workers it would restart the workers instead")
        elif earlier:
            logger.warning("%s: stopping at once", number.name)
            return Order.STOP
        else:
            logger.info("%s: draining; a second signal stops at once", number.name)
        return Order.DRAIN

    def started(self, server: Server, loops: int) -> None:
        announce(self._config, server.address, f"{loops} loop(s)")

    def leaving(self) -> None:
        pass


class Reloaded(Alone):
    """uvicorn's reloader sends SIGTERM to restart it, and also after passing on a Ctrl-C."""

    retiring_time = 0.25  # Somebody is waiting to see their edit.

    def follow_parent(self, obey: Callable[[Order], None], collect: Callable[[], object]) -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        _drain_after(parent.join, obey)

    def order_for(self, number: signal.Signals, earlier: list[signal.Signals]) -> Order:
        if number is signal.SIGINT:
            return Order.STOP if number in earlier else Order.DRAIN
        return Order.RETIRE


class Supervised:
    exposes_metrics = False
    is_whole_program = True

    def __init__(self, config: Config, link: ToSupervisor) -> None:
        # By then, a connection that is not used again has timed out anyway.
        self.retiring_time = min(config.timeout_keep_alive + 0.5, _LONGEST_RETIREMENT)
        self._link = link

    def follow_parent(self, obey: Callable[[Order], None], collect: Callable[[], object]) -> None:
        _drain_after(lambda: self._link.attend(obey, collect), obey)

    def order_for(self, number: signal.Signals, earlier: list[signal.Signals]) -> Order:
        """A terminal signals the supervisor too, which counts the signals."""
        return Order.RETIRE if number is signal.SIGHUP else Order.DRAIN

    def started(self, server: Server, loops: int) -> None:
        self._link.report(Report.SERVING)
        logger.info("process %d started", os.getpid())

    def leaving(self) -> None:
        self._link.report(Report.LEAVING)


def _drain_after(outlast_parent: Callable[[], None], obey: Callable[[Order], None]) -> None:
    """An orphan would keep the port."""

    def follow() -> None:
        outlast_parent()
        obey(Order.DRAIN)

    threading.Thread(target=follow, name="loopgroup-parent", daemon=True).start()
