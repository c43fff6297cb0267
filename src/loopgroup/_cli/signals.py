"""Hearing signals in a process whose main thread may belong to the app."""

import asyncio
import collections
import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

Handler = Callable[[int, FrameType | None], object]

_ENDING = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def handling(numbers: Iterable[signal.Signals], handler: Handler) -> Iterator[None]:
    """From the main thread."""
    with contextlib.ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def unclaimed(*numbers: signal.Signals) -> list[signal.Signals]:
    """Those that the app has no handler for, and that nohup has not had ignored."""
    return [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]


def pass_to_app(received: Iterable[signal.Signals]) -> None:
    """After a drain, uvicorn repeats the signal for the handler that it had displaced."""
    for number in set(received).intersection(_ENDING):
        handler = signal.getsignal(number)
        if callable(handler) and handler is not signal.default_int_handler:
            handler(number, None)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SignalRelay:
    """Calls `on_signal` on the thread of `loop`, once for each signal.

    A signal comes by two routes, and the first counts. Python's handler does not run while the
    main thread is blocked in C, and the wake-up descriptor is lost if the app calls
    `add_signal_handler()`.
    """

    def __init__(
        self, loop: asyncio.AbstractEventLoop, on_signal: Callable[[signal.Signals], None]
    ) -> None:
        self._loop = loop
        self._on_signal = on_signal
        self._restore = contextlib.ExitStack()  # The main thread only.
        # The loop's thread only: how many more came by the handler than by the descriptor.
        self._lead: collections.Counter[int] = collections.Counter()

    @contextlib.contextmanager
    def installed(self, handler: Handler) -> Iterator[None]:
        """While the loop does not run. `handler` must call `forward()`.

        Only the main thread can handle signals, so on any other this does nothing.
        """
        reader, writer = socket.socketpair()
        with reader, writer, self._restore as restore:
            if _is_main_thread():
                numbers = [*_ENDING, *unclaimed(signal.SIGHUP, signal.SIGUSR1)]
                restore.enter_context(handling(numbers, handler))
                writer.setblocking(False)
                self._loop.add_reader(reader, self._read, reader, handler)
                previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
                restore.callback(signal.set_wakeup_fd, previous)
                # Or a signal to a child of the app's would end this process, and not the child.
                os.register_at_fork(after_in_child=restore.close)
            yield

    def take_back(self, handler: Handler) -> None:
        """Install it again where the app has replaced it. The app's is restored at the end."""
        for number in _ENDING if _is_main_thread() else ():
            if (theirs := signal.signal(number, handler)) != handler:
                # Beneath the callback that would restore an older one.
                rest = self._restore.pop_all()
                self._restore.callback(signal.signal, number, theirs)
                self._restore.enter_context(rest)

    def forward(self, number: int) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed: the process is ending.
            self._loop.call_soon_threadsafe(self._count, number, 1)

    def _read(self, reader: socket.socket, handler: Handler) -> None:
        for number in reader.recv(256):
            if signal.getsignal(number) == handler:
                self._count(number, -1)

    def _count(self, number: int, route: int) -> None:
        self._lead[number] += route
        if self._lead[number] * route > 0:
            self._on_signal(signal.Signals(number))
