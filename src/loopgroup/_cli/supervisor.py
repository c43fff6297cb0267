"""`--workers`: keeping that many processes serving on one set of listeners.

uvicorn's `Multiprocess` can only run uvicorn's own server, and hears no signal while it waits
for a worker to drain. The signals here mean what they mean there.
"""

from __future__ import annotations

import contextlib
import enum
import multiprocessing.connection
import queue
import signal
import socket
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess

from .._errors import logger
from . import children
from .children import WorkerMain
from .link import Order, Report, ToWorker
from .signals import handling

_POLL = 0.1  # Seconds between looks at the signals and the reports.
_RETRY_PAUSE = 1.0  # Seconds before another try at a worker that could not start.
_STARTING_PATIENCE = 60.0  # The least silence allowed to imports, which can hold the GIL.
_LAST_CHANCE = 2.0  # Seconds from telling the workers to stop until they are killed.
_SIGNALS = [signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "HUP", "USR1", "TTIN", "TTOU")]
_IGNORED = [signal.SIGQUIT, signal.SIGUSR2]


class _Stage(enum.Enum):
    STARTING = "importing the app, or in its lifespans"
    SERVING = "accepting connections"
    OUTDATED = "accepting connections until its replacement does"
    LEAVING = "finishing with the connections that it has"


class _Phase(enum.Enum):
    STARTING = "waiting for the first workers"
    RUNNING = "replacing any that end"
    DRAINING = "waiting for all to end"
    STOPPING = "about to kill those that are left"


_ACCEPTING = (_Stage.SERVING, _Stage.OUTDATED)


class _Worker:
    def __init__(self, slot: int, process: BaseProcess, link: ToWorker) -> None:
        self.slot = slot
        self.process = process
        self.link = link
        self.stage = _Stage.STARTING
        self.has_served = False
        self.silence = 0.0  # Seconds since its last report.

    def __str__(self) -> str:
        return f"worker {self.slot} (process {self.process.pid})"

    def retire(self) -> None:
        self.stage = _Stage.LEAVING
        self.link.send(Order.RETIRE)


class Supervisor:
    """The main thread only, except for scrape()."""

    def __init__(
        self, main: WorkerMain, listeners: list[socket.socket], count: int, patience: float
    ) -> None:
        self._main = main
        self._listeners = listeners
        self._count = count
        self._patience = patience
        self._workers: tuple[_Worker, ...] = ()  # Replaced and never changed, for scrape().
        self._phase = _Phase.STARTING
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._next_try = 0.0
        self._kill_at = 0.0
        self._status = 0

    def scrape(self) -> dict[int, object]:
        """The metrics of the newest worker that serves in each slot. From any thread."""
        newest = {worker.slot: worker for worker in self._workers if worker.stage in _ACCEPTING}
        answers = {slot: worker.link.scrape() for slot, worker in newest.items()}
        return {slot: answer for slot, answer in answers.items() if answer is not None}

    def fork_first_workers(self) -> None:
        """Where that is safe, so that they share the memory of what has been imported so far.

        Any later worker is a new interpreter, which sees libraries that have been upgraded.
        """
        for slot in range(self._count) if children.can_fork() else ():
            links = [worker.link for worker in self._workers]
            self._workers += (_Worker(slot, *children.fork(self._main, self._listeners, links)),)

    def close(self) -> None:
        for worker in self._workers:  # Any are left only if the supervisor itself has failed.
            worker.link.close()
            worker.process.terminate()

    def run(self, on_started: Callable[[], None]) -> int:
        with handling(_SIGNALS + _IGNORED, lambda number, frame: self._signals.put(number)):
            while self._workers or self._phase in (_Phase.STARTING, _Phase.RUNNING):
                self._start_missing()
                waited = self._wait()
                while not self._signals.empty():  # First: the workers may have had it too.
                    self._obey(signal.Signals(self._signals.get()))
                self._look_at_workers(waited)
                if self._phase is _Phase.STARTING and self._all_serve():
                    self._phase = _Phase.RUNNING
                    on_started()
        return self._status

    def _in_stage(self, *stages: _Stage) -> list[_Worker]:
        return [worker for worker in self._workers if worker.stage in stages]

    def _all_serve(self) -> bool:
        return len(self._in_stage(*_ACCEPTING)) >= self._count

    def _start_missing(self) -> None:
        if self._phase in (_Phase.DRAINING, _Phase.STOPPING) or time.monotonic() < self._next_try:
            return
        filled = {worker.slot for worker in self._in_stage(_Stage.STARTING, *_ACCEPTING)}
        slots = [slot for slot in range(self._count) if slot not in filled]
        if not slots and not self._in_stage(_Stage.STARTING):
            # One at a time, so that a restart takes the memory of one more worker, not of all.
            slots = [worker.slot for worker in self._in_stage(_Stage.OUTDATED)[:1]]
        for slot in slots:
            try:
                self._workers += (_Worker(slot, *children.spawn(self._main, self._listeners)),)
            except OSError as error:
                return self._note_failed_start(f"cannot start worker {slot} ({error})")

    def _wait(self) -> float:
        began = time.monotonic()
        multiprocessing.connection.wait([w.process.sentinel for w in self._workers], _POLL)
        # Time for which the supervisor itself was suspended is not held against the workers.
        return min(time.monotonic() - began, _POLL)

    def _look_at_workers(self, waited: float) -> None:
        for worker in self._workers:
            has_ended = worker.process.exitcode is not None  # First, so that no report is missed.
            worker.silence += waited
            with contextlib.suppress(EOFError, OSError):
                while worker.link.reports.poll():
                    self._hear(worker, worker.link.reports.recv())
            patience = (
                self._patience if worker.has_served else max(self._patience, _STARTING_PATIENCE)
            )
            if has_ended:
                self._remove(worker)
            elif self._phase is _Phase.STOPPING and time.monotonic() > self._kill_at:
                worker.process.kill()
            elif worker.silence > patience:
                logger.error(
                    "%s has been silent for %g s, and is killed: if the app holds the GIL for "
                    "that long, raise --timeout-worker-healthcheck",
                    worker,
                    patience,
                )
                worker.silence = 0
                worker.process.kill()

    def _hear(self, worker: _Worker, report: Report) -> None:
        worker.silence = 0
        if report is Report.LEAVING:
            worker.stage = _Stage.LEAVING
        elif report is Report.SERVING and worker.stage is _Stage.STARTING:
            for other in self._in_stage(*_ACCEPTING):
                if other.slot == worker.slot:
                    other.retire()
            worker.stage, worker.has_served = _Stage.SERVING, True

    def _remove(self, worker: _Worker) -> None:
        self._workers = tuple(other for other in self._workers if other is not worker)
        worker.link.close()
        code = worker.process.exitcode or 0
        how = f"signal {-code}" if code < 0 else f"status {code}"
        # A signal to the whole process group ends a worker that has no handlers at the time.
        has_failed = worker.has_served and code not in (0, -signal.SIGTERM, -signal.SIGINT)
        if self._phase in (_Phase.DRAINING, _Phase.STOPPING):
            if has_failed:
                logger.error("%s ended with %s", worker, how)
                self._status = self._status or 1
        elif worker.stage is _Stage.STARTING:
            self._note_failed_start(f"{worker} could not start, and ended with {how}")
        elif has_failed or worker.stage is not _Stage.LEAVING:
            logger.error("%s died with %s", worker, how)

    def _note_failed_start(self, what: str) -> None:
        if self._phase is _Phase.STARTING or not self._in_stage(*_ACCEPTING):
            logger.error("%s: stopping", what)
            self._status = 1
            self._drain()
        elif outdated := self._in_stage(_Stage.OUTDATED):
            logger.error("%s: the restart is given up, and the old workers go on", what)
            for worker in outdated:
                worker.stage = _Stage.SERVING
        else:
            logger.error("%s: trying again in %g s", what, _RETRY_PAUSE)
            self._next_try = time.monotonic() + _RETRY_PAUSE

    def _obey(self, number: signal.Signals) -> None:
        is_ending = self._phase in (_Phase.DRAINING, _Phase.STOPPING)
        if number in _IGNORED:
            logger.info("%s is ignored", number.name)
        elif number is signal.SIGUSR1:
            for worker in self._workers:
                worker.link.send(Order.DUMP)
        elif number in (signal.SIGINT, signal.SIGTERM):
            if is_ending:
                self._stop(number)
            else:
                logger.info("%s: draining; a second signal stops at once", number.name)
                self._drain()
        elif is_ending:
            logger.info("%s is ignored while draining", number.name)
        elif number is signal.SIGHUP:
            logger.info("SIGHUP: replacing the workers, one at a time")
            for worker in self._in_stage(_Stage.SERVING):
                worker.stage = _Stage.OUTDATED
            for worker in self._in_stage(_Stage.STARTING):  # It may have read the old code.
                worker.retire()
        else:
            self._count = max(self._count + (1 if number is signal.SIGTTIN else -1), 1)
            logger.info("%s: %d worker(s) from now on", number.name, self._count)
            for worker in self._in_stage(_Stage.STARTING, *_ACCEPTING):
                if worker.slot >= self._count:
                    worker.retire()

    def _drain(self) -> None:
        self._phase = _Phase.DRAINING
        for listener in self._listeners:  # Or clients would queue for workers that never come.
            listener.close()
        for worker in self._workers:
            worker.link.send(Order.DRAIN)
            if not worker.has_served:  # It may not be reading its orders yet.
                worker.process.terminate()

    def _stop(self, number: signal.Signals) -> None:
        if self._phase is _Phase.DRAINING:
            logger.warning("%s: stopping at once", number.name)
            self._phase, self._status = _Phase.STOPPING, 128 + number
            self._kill_at = time.monotonic() + _LAST_CHANCE
            for worker in self._workers:
                worker.link.send(Order.STOP)
