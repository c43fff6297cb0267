"""Sending a file through handlers that have to see its bytes. Loop thread only."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from .._socket.file_region import FileRegion
from .mailbox import Mailbox
from .weights import size_of, snapshot


class FileWriter:
    """It holds the channel's later calls back, so that the file keeps its place among them."""

    def __init__(self, mailbox: Mailbox, region: FileRegion, write: Callable[[Any], None]) -> None:
        self._mailbox = mailbox
        self.region = region
        self._write = write
        self._held: deque[tuple[Callable[..., object], tuple[Any, ...], int]] = deque()

    def hold(self, fn: Callable[..., object], *args: Any) -> None:
        self._held.append((fn, args, -1))

    def hold_write(self, fn: Callable[..., object], message: Any, *args: Any) -> None:
        size = size_of(message, 0)
        self._held.append((fn, (snapshot(message), *args), size))
        self._mailbox.count_held(size, 1)

    def write_chunk(self) -> None:
        """Call it each time that the connection has drained, until the region is done."""
        region = self.region
        if data := region.read():
            try:
                self._write(data)
            except Exception as error:
                region.failure = error
                region.end(error)
            else:
                region.advance(len(data))
        if region.failure is not None and region.sent:
            self._mailbox.connection.abort(region.failure)

    def release(self) -> None:
        while self._held:
            fn, args, size = self._held.popleft()
            fn(*args)
            self._mailbox.count_held(size, -1)
