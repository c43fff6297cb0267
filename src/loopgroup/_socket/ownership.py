"""Whether anyone else may hold the socket of an asyncio transport.

asyncio's close() only drops its own descriptor, and libraries count on that to go on with a
copy. shutdown(), reading and socket options act on every copy, and no system call says whether
there is one. So this keeps track of the ways in which one could have been made.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import socket

# A process with more descriptors than this is not searched for a copy, and may well have one.
_MOST_SEARCHED = 1024

_fork_count = 0  # Any thread may change it, and it is only compared.


def _note_fork() -> None:
    global _fork_count
    _fork_count += 1


os.register_at_fork(before=_note_fork)


class Ownership:
    """Loop thread only, except for share()."""

    __slots__ = ("_forks", "_has_copy", "_is_shared", "is_borrowed")

    def __init__(self) -> None:
        self.is_borrowed = False  # The program made the socket, and may have copied it.
        self._is_shared = False  # Any thread may set it, and none clears it.
        self._forks = _fork_count
        self._has_copy: bool | None = None

    def share(self) -> None:
        """The descriptor is being handed out."""
        self._is_shared = True

    def is_sole(self) -> bool:
        """Whether there can be no copy."""
        return not (self.is_borrowed or self._is_shared) and self._forks == _fork_count

    def seems_sole(self, sock: socket.socket) -> bool:
        """Whether there is no sign of one. It can be slow: ask only if a reply is at stake."""
        if self._is_shared or self._forks != _fork_count:
            return False
        if self.is_borrowed and self._has_copy is None:
            self._has_copy = _may_have_copy_here(sock.fileno())
        return not self._has_copy


def _may_have_copy_here(fd: int) -> bool:
    try:
        ours = os.fstat(fd)
        with os.scandir("/dev/fd") as entries:
            numbers = [int(each.name) for each in itertools.islice(entries, _MOST_SEARCHED + 1)]
    except OSError:
        return True
    if len(numbers) > _MOST_SEARCHED:
        return True
    for number in numbers:
        with contextlib.suppress(OSError):  # Closed since.
            if number != fd and os.path.samestat(os.fstat(number), ours):
                return True
    return False
