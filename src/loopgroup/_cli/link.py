"""The pipes between the supervisor and one worker process."""

from __future__ import annotations

import contextlib
import enum
import multiprocessing
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection

_HEARTBEAT = 0.25  # Seconds.
_SCRAPE_TIMEOUT = 2.0


class Report(enum.Enum):
    """What a worker tells the supervisor."""

    ALIVE = "its threads still run"
    SERVING = "its lifespans have started"
    LEAVING = "it takes no more connections"


class Order(enum.Enum):
    """What a process is told to do, by its supervisor or by a signal."""

    RETIRE = "leave new connections to others, let the open ones move over, and drain"
    DRAIN = "finish the requests in progress, and exit"
    STOP = "cancel them, and exit"
    DUMP = "log every task"


@dataclass(frozen=True)
class _Scrape:
    number: int


def open_link() -> tuple[ToWorker, ToSupervisor]:
    (ours, theirs), (metrics_in, metrics_out) = multiprocessing.Pipe(), multiprocessing.Pipe(False)
    return ToWorker(ours, metrics_in), ToSupervisor(theirs, metrics_out)


class ToWorker:
    """The supervisor's end. Its main thread reads `reports`, and any thread may do the rest."""

    def __init__(self, control: Connection, metrics: Connection) -> None:
        self.reports = control
        self._metrics = metrics
        self._sending = threading.Lock()
        self._scraping = threading.Lock()
        self._scrapes = 0  # Holding _scraping.

    def send(self, message: Order | _Scrape) -> None:
        with self._sending, contextlib.suppress(OSError):  # Its death is noticed elsewhere.
            self.reports.send(message)

    def scrape(self) -> object | None:
        """The worker's metrics, or None if it has died or does not answer."""
        with self._scraping, contextlib.suppress(OSError, EOFError):
            self._scrapes += 1
            self.send(_Scrape(self._scrapes))
            deadline = time.monotonic() + _SCRAPE_TIMEOUT
            while self._metrics.poll(max(deadline - time.monotonic(), 0)):
                answer: tuple[int, object] = self._metrics.recv()
                if answer[0] == self._scrapes:  # Or it answers one that was given up on.
                    return answer[1]
        return None

    def close(self) -> None:
        with self._scraping, self._sending:
            self.reports.close()
            self._metrics.close()


class ToSupervisor:
    """The worker's end. It is pickled to get there."""

    # On the class, because a lock does not pickle. A process has only one link.
    _sending = threading.Lock()
    _answering = threading.Lock()

    def __init__(self, control: Connection, metrics: Connection) -> None:
        self._control = control
        self._metrics = metrics

    def report(self, report: Report) -> None:
        """From any thread."""
        with self._sending, contextlib.suppress(OSError):
            self._control.send(report)

    def attend(self, obey: Callable[[Order], None], collect: Callable[[], object]) -> None:
        """Pass on orders and answer scrapes, until the supervisor has gone. It takes a thread."""
        with contextlib.suppress(OSError, EOFError):
            while True:
                self.report(Report.ALIVE)
                if not self._control.poll(_HEARTBEAT):
                    continue
                message = self._control.recv()
                if isinstance(message, Order):
                    obey(message)
                else:
                    # The app's collectors can be slow or fail, and the heartbeat must go on.
                    answer = threading.Thread(target=self._answer, args=(message, collect))
                    with contextlib.suppress(RuntimeError):  # No thread: this scrape goes without.
                        answer.start()

    def _answer(self, scrape: _Scrape, collect: Callable[[], object]) -> None:
        with self._answering, contextlib.suppress(BrokenPipeError):
            self._metrics.send((scrape.number, collect()))

    def close(self) -> None:
        self._control.close()
        self._metrics.close()
