"""A part of a file that waits its turn among a connection's writes."""

from __future__ import annotations

import errno
import io
import os
import socket
import stat
import sys
from collections.abc import Callable
from typing import IO, Any, Protocol, TypeAlias

from .._checks import require_count
from .._selectors.portable import send_once

CHUNK_SIZE = 64 * 1024
# One call of the kernel's copy, after which other connections get a turn.
_COPY_LIMIT = 4 * 1024 * 1024


class AsyncFile(Protocol):
    """What `anyio.open_file` and `trio.open_file` give."""

    @property
    def wrapped(self) -> IO[bytes]: ...


BinaryFile: TypeAlias = IO[bytes] | io.BufferedIOBase | AsyncFile


class FileRegion:
    """The channel's loop only, from when it is queued until it calls `on_done(error)`.

    That may come in the middle of a turn's sends, so it must only wake someone.
    """

    def __init__(self, file: BinaryFile, offset: int, count: int | None) -> None:
        require_count(offset, "offset", least=0)
        if count is not None:
            require_count(count, "count", least=0)
        self._file = _checked(getattr(file, "wrapped", file))
        self._file.seek(offset)
        self._offset = offset
        self._left = sys.maxsize if count is None else count
        # Neither of these is read at the file's position, so several loops may send one at once.
        self._is_on_disk = self.uses_kernel = _is_on_disk(self._file)
        self._content = self._file.getvalue() if type(self._file) is io.BytesIO else None
        self.on_done: Callable[[BaseException | None], None] | None = None
        self.sent = 0
        self.is_done = False
        self.failure: BaseException | None = None

    def read(self) -> bytes:
        """The next bytes, which stay until advance(). Empty once it is done."""
        data = b""
        size, position = min(self._left, CHUNK_SIZE), self._offset + self.sent
        try:
            if self.is_done or not size:
                pass
            elif self._is_on_disk:
                data = os.pread(self._file.fileno(), size, position)
            elif self._content is not None:
                data = self._content[position : position + size]
            else:
                self._file.seek(position)
                data = bytes(self._file.read(size))
        except Exception as error:
            self.failure = error
        if not data:
            self.end(self.failure)
        return data

    def advance(self, count: int) -> None:
        self.sent += count
        self._left -= count
        if not self._left:
            self.end(None)

    def send(self, sock: socket.socket) -> int:
        """Try once. Return the count that the kernel took, or a negated errno."""
        if self.uses_kernel and self._left and not self.is_done:
            return self._copy(sock)
        data = self.read()
        count = send_once(sock, data) if data else 0
        if count > 0:
            self.advance(count)
        return count

    def _copy(self, sock: socket.socket) -> int:
        size, position = min(self._left, _COPY_LIMIT), self._offset + self.sent
        try:
            # Asked for each time: if the file has been closed, its number may be another's.
            count = os.sendfile(sock.fileno(), self._file.fileno(), position, size)
        except (BlockingIOError, InterruptedError):
            return 0
        except (OSError, ValueError) as error:
            if isinstance(error, ConnectionError):
                return -(error.errno or errno.EIO)
            # A read and a send, made apart, will work or else show which side is at fault.
            self.uses_kernel = False
            return self.send(sock)
        if count:
            self.advance(count)
        else:
            self.end(None)
        return count

    def end(self, error: BaseException | None) -> None:
        """Send no more of it. The file is not touched again."""
        on_done, self.on_done, self.is_done = self.on_done, None, True
        if on_done is not None:
            on_done(error)

    def update_position(self) -> None:
        """Leave the file after the last byte sent, as `socket.sendfile` does."""
        if not getattr(self._file, "closed", False):
            self._file.seek(self._offset + self.sent)


def _checked(file: Any) -> Any:
    if not hasattr(file, "read") or hasattr(file, "encoding"):
        raise TypeError(f"expected a file opened in binary mode, with 'rb', not {file!r}")
    if not hasattr(file, "seek") or (hasattr(file, "seekable") and not file.seekable()):
        raise io.UnsupportedOperation(
            f"{file!r} is not seekable, and waiting for its bytes would block the loop: "
            "read it in a worker thread, and send() each piece"
        )
    return file


def _is_on_disk(file: IO[bytes]) -> bool:
    # Not any fileno() will do: a gzip file's holds other bytes than read() gives.
    if not isinstance(getattr(file, "raw", file), io.FileIO):
        return False
    file.flush()
    return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
