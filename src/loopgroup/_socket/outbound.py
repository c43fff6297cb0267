"""What a connection has accepted and the kernel has not: bytes and parts of files, in order."""

from __future__ import annotations

from typing import Any

from .file_region import FileRegion

# A write below this size is copied onto its neighbour, so that `size` is close to the memory
# held. Larger ones are kept as they are, and may be shared with other connections.
_SMALL = 2048
_BLOCK_SIZE = 64 * 1024
# The most that one vectored call is offered.
_MOST_CHUNKS = 64
_MOST_BYTES = 4 * 1024 * 1024
_NONE: list[Any] = []  # Never changed: it stands for the list of every empty queue.


class Outbound:
    """Loop thread only, except that any thread may read the counts."""

    __slots__ = ("_chunks", "_first", "flushed_size", "offered", "regions", "size")

    def __init__(self) -> None:
        # Not a deque, which would be the largest part of an idle connection.
        self._chunks: list[Any] = _NONE
        self._first = 0  # The places before it are spent.
        self.size = 0
        self.flushed_size = 0
        self.regions = 0
        self.offered = 0  # The size of what front() last gave.

    def add(self, data: bytes) -> None:
        chunks = self._chunks
        size = len(data)
        self.size += size
        if not size:
            return
        if chunks is _NONE:
            self._chunks = [data]
            return
        if size < _SMALL:
            last = chunks[-1]
            if type(last) is bytes and len(last) < _SMALL:
                last = chunks[-1] = bytearray(last)
            if type(last) is bytearray and len(last) < _BLOCK_SIZE:
                last += data
                return
        chunks.append(data)

    def add_region(self, region: FileRegion) -> None:
        self.flush()
        if self._chunks is _NONE:
            self._chunks = []
        self._chunks.append(region)
        self.regions += 1

    def flush(self) -> None:
        self.flushed_size = self.size

    def has_flushed(self) -> bool:
        return self.flushed_size > 0 or self.regions > 0

    def first(self) -> Any:
        """The oldest chunk or region. There must be one."""
        return self._chunks[self._first]

    def front(self) -> Any:
        """The next flushed bytes, as a buffer or a list of buffers; or the next region."""
        chunks = self._chunks
        chunk = chunks[self._first]
        if self.regions and type(chunk) is FileRegion:
            return chunk
        self.offered = len(chunk)
        if self.offered == self.flushed_size:
            return chunk
        parts = []
        total = 0
        for index in range(self._first, min(len(chunks), self._first + _MOST_CHUNKS)):
            chunk = chunks[index]
            if total == self.flushed_size or total >= _MOST_BYTES or type(chunk) is FileRegion:
                break
            if total + len(chunk) > self.flushed_size:
                chunk = chunk[: self.flushed_size - total]  # A block, with unflushed bytes.
            parts.append(chunk)
            total += len(chunk)
        self.offered = total
        return parts[0] if len(parts) == 1 else parts

    def consume(self, count: int) -> None:
        """Drop `count` bytes from the front."""
        chunks = self._chunks
        self.size -= count
        self.flushed_size -= count
        while count:
            chunk = chunks[self._first]
            size = len(chunk)
            if count >= size:
                count -= size
                self._drop_first()
            elif type(chunk) is bytearray:
                del chunk[:count]
                return
            else:
                chunks[self._first] = memoryview(chunk)[count:]
                return

    def remove_region(self, region: FileRegion) -> None:
        for index in range(self._first, len(self._chunks)):
            if self._chunks[index] is region:
                self.regions -= 1
                if index == self._first:
                    return self._drop_first()
                del self._chunks[index]
                return

    def _drop_first(self) -> None:
        self._chunks[self._first] = None
        self._first += 1
        if self._first == len(self._chunks):
            self._chunks, self._first = _NONE, 0
        elif 2 * self._first >= len(self._chunks):
            del self._chunks[: self._first]
            self._first = 0

    def drop_unflushed(self) -> None:
        while self.size > self.flushed_size:
            chunk = self._chunks.pop()
            excess = min(self.size - self.flushed_size, len(chunk))
            self.size -= excess
            if excess < len(chunk):
                self._chunks.append(chunk[:-excess])
        if self._first == len(self._chunks):
            self._chunks, self._first = _NONE, 0

    def clear(self, error: BaseException | None) -> None:
        chunks, self._chunks = self._chunks, _NONE
        self._first = self.size = self.flushed_size = self.regions = 0
        for chunk in chunks:
            if type(chunk) is FileRegion:
                chunk.end(error or ConnectionAbortedError("the connection was closed"))


def snapshot(message: Any) -> Any:
    """Copy a buffer, alone or in a datagram, since its owner may change it before it is used."""
    if type(message) is bytes:
        return message
    if isinstance(message, bytearray | memoryview):
        return bytes(message)
    if type(message) is tuple and len(message) == 2:
        return snapshot(message[0]), message[1]
    return message


def as_bytes(data: Any) -> bytes:
    """Copy, since the caller may reuse its buffer before it is sent."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(
        f"a socket takes bytes, not {type(data).__name__}: encode it, "
        "or add an encoder such as codecs.TextCodec to the pipeline"
    )
