"""Which descriptors a loop watches, and which have bytes to send. Loop thread only."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from collections.abc import Callable
from typing import Any

from .. import _clock
from .._selectors.contract import READ, STALE, WRITE, Payload, Selector
from .callbacks import Callbacks, Handle, Runnable

# Compiled, this name is the C function, which an import could not assign to.
monotonic: Callable[[], float]
globals()["monotonic"] = _clock.monotonic

# Flushed bytes wait for the next select, to share its system calls, but no longer than this.
SEND_DELAY = 0.001

_NO_SENDS: list[Any] = []  # Never changed.


_describe = functools.cache(os.strerror)


def os_error(code: int) -> OSError:
    return OSError(code, _describe(code))


class Watch(Runnable):
    """The owner of one descriptor.

    The poller calls these methods while no callback is running. They only take notes and
    queue work, so a callback that closes a socket, and reuses its number, cannot get at
    an event that was meant for the old one.
    """

    __slots__ = ("fd", "interest", "sock")

    def __init__(self, fd: int, sock: Any) -> None:
        self.fd = fd
        self.sock = sock
        self.interest = 0

    def collect(self, event: Any) -> None:
        """Take what the selector found; contract.Events says what that can be."""
        raise NotImplementedError

    def lose(self, error: OSError) -> None:
        """The descriptor was closed behind the loop's back, and is no longer watched."""

    def next_payload(self) -> Payload | None:
        return None

    def awaits_send(self) -> bool:
        """Whether there is more to do once that payload has gone, so the loop may not sleep."""
        return False

    def note_sent(self, count: int) -> None:
        """How much of it went, or a negated errno."""

    def send_now(self) -> None:
        pass


class ReadinessWatch(Watch):
    """The callbacks of add_reader() and add_writer()."""

    __slots__ = ("_callbacks", "file", "handles")

    def __init__(self, fd: int, file: Any, callbacks: Callbacks) -> None:
        Watch.__init__(self, fd, None)
        self.file = file
        self._callbacks = callbacks
        self.handles: dict[int, Handle] = {}

    def collect(self, event: Any) -> None:
        for direction in (READ, WRITE):
            if event & direction and direction in self.handles:
                self._callbacks.ready.append(self.handles[direction])

    def lose(self, error: OSError) -> None:
        self.collect(READ | WRITE)  # Its owner meets the error on its next system call.


class Poller:
    __slots__ = (
        "_callbacks",
        "_flushes",
        "_flushes_before",
        "_lone_fd",
        "_open",
        "flushed",
        "flushed_at",
        "lingering",
        "rebuilds",
        "selector",
        "watches",
    )

    def __init__(
        self, selector: Selector, open_selector: Callable[[], Selector], callbacks: Callbacks
    ) -> None:
        self.selector = selector
        self._open = open_selector
        self._callbacks = callbacks
        self.watches: dict[int, Watch] = {}
        self.flushed: list[Watch] = []
        self.flushed_at = 0.0
        self.lingering: set[Watch] = set()  # Sockets that have outlived their channels.
        self.rebuilds = 0
        self._lone_fd = -1  # The only descriptor that had an event, when any last did.
        self._flushes = 0  # Since then.
        self._flushes_before = 0  # After the last event that led to any.

    def set_interest(self, watch: Watch, interest: int) -> None:
        if interest == watch.interest:
            return
        if interest and watch.sock is not None and watch.sock.fileno() != watch.fd:
            raise OSError(errno.EBADF, "the socket was closed while its channel was open")
        if not watch.interest:
            self._evict_stale(watch.fd)
        self.selector.watch(watch.fd, watch.interest, interest, watch.sock)
        watch.interest = interest
        if interest:
            self.watches[watch.fd] = watch
        else:
            del self.watches[watch.fd]

    def _evict_stale(self, fd: int) -> None:
        previous = self.watches.get(fd)
        if previous is None:
            return
        if previous.sock is not None and previous.sock.fileno() == fd:
            raise RuntimeError(f"descriptor {fd} belongs to a channel: close or detach that first")
        self.set_interest(previous, 0)
        previous.lose(os_error(errno.EBADF))

    def _number_of(self, file: Any) -> int:
        fd: int = file if isinstance(file, int) else file.fileno()
        if fd >= 0:
            return fd
        for watch in self.watches.values():  # A closed socket can still be unregistered.
            if isinstance(watch, ReadinessWatch) and watch.file is file:
                return watch.fd
        raise ValueError(f"Invalid file descriptor: {fd}")

    def add_callback(self, file: Any, direction: int, handle: Handle) -> None:
        fd = self._number_of(file)
        watch = self.watches.get(fd)
        if not isinstance(watch, ReadinessWatch):
            watch = ReadinessWatch(fd, file, self._callbacks)
        self.set_interest(watch, watch.interest | direction)
        if direction in watch.handles:
            watch.handles[direction].cancel()
        watch.handles[direction] = handle

    def remove_callback(self, file: Any, direction: int) -> bool:
        watch = self.watches.get(self._number_of(file))
        if not isinstance(watch, ReadinessWatch) or direction not in watch.handles:
            return False
        watch.handles.pop(direction).cancel()
        try:
            self.set_interest(watch, watch.interest & ~direction)
        except OSError:  # Closed already, so the other direction is gone too.
            self.set_interest(watch, 0)
        return True

    def send_soon(self, watch: Watch) -> None:
        if not self.flushed:
            self.flushed_at = monotonic()  # noqa: F821
        self.flushed.append(watch)

    def note_flush(self, watch: Watch) -> bool:
        """Return whether it is likely to be the only one, so that a batch would merely delay it."""
        self._flushes += 1
        return watch.fd == self._lone_fd and self._flushes == 1 and self._flushes_before == 1

    def exchange(self, timeout: float | None, select: bool) -> int:
        """Send what was flushed; with `select`, also wait and read. Count the events.

        A send that needs following up counts as one, since it cuts the wait short.
        """
        if not self.flushed:
            return self._hand_out(self.selector.exchange(_NO_SENDS, timeout)) if select else 0
        sends: list[Any] = []
        found = count = 0
        senders, self.flushed = self.flushed, []
        for watch in senders:
            payload = watch.next_payload()
            if payload is not None:
                senders[count] = watch
                count += 1
                sends.append(watch.sock)
                sends.append(payload)
            if watch.awaits_send():
                timeout = 0.0
                found = 1
        try:
            if not select:
                self.selector.send(sends)
                return found
            events = self.selector.exchange(sends, timeout)
        finally:
            for index in range(count):
                watch, result = senders[index], sends[2 * index + 1]
                if type(result) is int:
                    watch.note_sent(result)
        return found + self._hand_out(events)

    def _hand_out(self, events: list[Any]) -> int:
        found = 0
        has_stale = False
        target = None
        for index in range(0, len(events), 2):
            target = self.watches.get(events[index])
            if target is not None:
                target.collect(events[index + 1])
                found += 1
            elif events[index] == STALE:
                has_stale = True
        if found:
            self._lone_fd = target.fd if found == 1 and target is not None else -1
            if self._flushes:
                self._flushes_before, self._flushes = self._flushes, 0
        if has_stale:
            with contextlib.suppress(OSError):  # Short of descriptors: it will be reported again.
                self.rebuild()
        return found

    def rebuild(self) -> None:
        """Move every registration to a new selector."""
        fresh = self._open()
        for watch in list(self.watches.values()):
            try:
                if watch.sock is not None and watch.sock.fileno() != watch.fd:
                    raise os_error(errno.EBADF)
                os.fstat(watch.fd)  # select() and poll() would accept a closed descriptor.
                fresh.watch(watch.fd, 0, watch.interest, watch.sock)
            except OSError as error:
                del self.watches[watch.fd]
                watch.interest = 0
                watch.lose(error)
        with self._callbacks.waker.lock:
            self._callbacks.waker.redirect(fresh.wake)
            stale, self.selector = self.selector, fresh
        self.rebuilds += 1
        stale.close()

    def switch_to(self, open_selector: Callable[[], Selector]) -> None:
        self._open = open_selector
        self.rebuild()

    def close(self) -> None:
        for watch in self.watches.values():
            watch.interest = 0
        self.watches.clear()
        self.flushed = []
        self._callbacks.waker.redirect(lambda: None)  # A producer may be on its way to wake it.
        self.selector.close()
