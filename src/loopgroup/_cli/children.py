"""Starting a worker process: as a new interpreter, or as a copy of this one."""

from __future__ import annotations

import contextlib
import gc
import logging
import multiprocessing
import os
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess

from .link import ToSupervisor, ToWorker, open_link

WorkerMain = Callable[[list[socket.socket], ToSupervisor], None]


def spawn(main: WorkerMain, listeners: list[socket.socket]) -> tuple[BaseProcess, ToWorker]:
    ours, theirs = open_link()
    context = multiprocessing.get_context("spawn")
    return _start(context.Process(target=_begin, args=(main, listeners, theirs)), ours, theirs)


def can_fork() -> bool:
    """Before Python 3.13, a forked worker would not run the app's `atexit` functions."""
    if sys.platform != "linux" or sys.version_info < (3, 13):
        return False
    return threading.active_count() == 1


def fork(
    main: WorkerMain, listeners: list[socket.socket], other_links: Sequence[ToWorker]
) -> tuple[BaseProcess, ToWorker]:
    ours, theirs = open_link()

    def begin() -> None:
        for link in (ours, *other_links):  # Or no worker would notice the supervisor's death.
            link.close()
        # What an app finds in a spawned worker, and so in uvicorn's.
        multiprocessing.set_start_method("spawn", force=True)
        process.name = process.name.replace("Fork", "Spawn")
        try:
            _begin(main, listeners, theirs)
        finally:
            logging.shutdown()  # The fork has dropped its `atexit` entry.

    gc.freeze()  # A collection writes to each object that it visits, which copies the page.
    process = multiprocessing.get_context("fork").Process(target=begin)
    return _start(process, ours, theirs)


def _start(
    process: BaseProcess, ours: ToWorker, theirs: ToSupervisor
) -> tuple[BaseProcess, ToWorker]:
    with contextlib.closing(theirs), contextlib.ExitStack() as on_failure:
        on_failure.callback(ours.close)
        process.start()
        on_failure.pop_all()
    return process, ours


def _begin(main: WorkerMain, listeners: list[socket.socket], link: ToSupervisor) -> None:
    # multiprocessing has replaced it with the null device, and a debugger needs it.
    if sys.__stdin__ is not None:
        with contextlib.suppress(OSError):
            sys.stdin = os.fdopen(0, closefd=False)
    main(listeners, link)
