"""The bytes that a connection has accepted and the kernel has not."""

from __future__ import annotations

from typing import Any

# Small chunks are joined up to this size, to go in one system call. Larger ones go alone,
# uncopied.
JOIN_LIMIT = 256 * 1024


class Outbound:
    """Loop thread only, except that any thread may read `size`."""

    __slots__ = ("_chunks", "_flushed_chunks", "flushed_size", "size")

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._flushed_chunks = 0
        self.flushed_size = 0
        self.size = 0

    def add(self, data: bytes) -> None:
        self._chunks.append(data)
        self.size += len(data)

    def flush(self) -> None:
        self._flushed_chunks = len(self._chunks)
        self.flushed_size = self.size

    def front(self) -> Any:
        """The next flushed bytes to send. There must be some."""
        chunks = self._chunks
        if self._flushed_chunks > 1:
            count = 1
            total = len(chunks[0])
            while count < self._flushed_chunks and total + len(chunks[count]) <= JOIN_LIMIT:
                total += len(chunks[count])
                count += 1
            if count > 1:
                chunks[:count] = [b"".join(chunks[:count])]
                self._flushed_chunks -= count - 1
        return chunks[0]

    def consume(self, count: int) -> None:
        """Drop `count` bytes, at most what front() gave."""
        chunks = self._chunks
        self.size -= count
        self.flushed_size -= count
        if count < len(chunks[0]):
            chunks[0] = memoryview(chunks[0])[count:]
        else:
            del chunks[0]
            self._flushed_chunks -= 1

    def drop_unflushed(self) -> None:
        del self._chunks[self._flushed_chunks :]
        self.size = self.flushed_size

    def clear(self) -> None:
        self._flushed_chunks = 0
        self.flushed_size = 0
        self.drop_unflushed()


def as_bytes(data: Any) -> bytes:
    """Copy, since the caller may reuse its buffer before it is sent."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    raise TypeError(
        f"a socket takes bytes, not {type(data).__name__}: encode it, "
        "or add an encoder such as codecs.TextCodec to the pipeline"
    )
