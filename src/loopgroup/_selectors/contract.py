"""What a turn needs from a selector."""

from collections.abc import Callable
from socket import socket
from typing import Any, Protocol, TypeAlias

# Interest in a descriptor. The native selector uses the same values.
READ = 1
WRITE = 2
# With READ, on a stream socket: do not just report that it is readable, read it.
RECEIVE = 4

# The most that one socket gives in one turn, so that a busy peer cannot starve others.
READ_LIMIT = 256 * 1024
# The most that all sockets together give in one turn.
TURN_READ_LIMIT = 4 * 1024 * 1024
# So a datagram socket that pauses has at most 2 MiB read ahead.
DATAGRAMS_PER_CALL = 32

Buffer: TypeAlias = bytes | bytearray | memoryview
# A list goes in one vectored call.
Payload: TypeAlias = Buffer | list[Buffer]
# Sockets and their payloads, alternating.
Sends: TypeAlias = list[Any]

# In place of a descriptor: the kernel reports one that was closed while it was watched, and that
# lives on in a duplicate. Only a new selector is rid of it.
STALE = -1

# Local and remote, as the socket module has them.
Addresses: TypeAlias = tuple[Any, Any]

# With an address as the socket module has them, or None for the connected peer.
Datagram: TypeAlias = tuple[bytes, Any]

# Descriptors and their events, alternating. An event is the bytes received (empty at EOF),
# a mask of READ and WRITE, or a negated errno.
Events: TypeAlias = list[int | bytes]


class Selector(Protocol):
    """Everything but wake() belongs to the loop's thread."""

    @property
    def name(self) -> str: ...

    @property
    def waited(self) -> float:
        """Seconds that the last exchange() spent waiting, as opposed to working."""

    @property
    def interrupted(self) -> bool:
        """Whether a signal ended the last exchange()'s wait."""

    def watch(self, fd: int, before: int, interest: int, sock: socket | None, /) -> None:
        """Change the interest in `fd`; 0 is none. RECEIVE needs `sock`."""

    def send(self, sends: Sends, /) -> None:
        """Try each payload once, and put in its place the count sent, or a negated errno."""

    def send_one(self, sock: socket, payload: Payload, /) -> int:
        """The same, for a send that cannot wait for the others."""

    def exchange(self, sends: Sends, timeout: float | None, /) -> Events:
        """send(), then wait, then read. It does not wait if a send fell short."""

    @property
    def accept(self) -> Callable[[int], tuple[int, Addresses] | None] | None:
        """Gives an IP listener's next connection, if any: non-blocking, and with TCP_NODELAY.

        A selector that has no such call leaves accepting to the socket module.
        """

    def receive_datagrams(self, sock: socket, most: int, /) -> list[Datagram]:
        """Some of those that wait on an IP socket, or none. An error is raised on its own."""

    def send_datagrams(self, sock: socket, family: int, batch: tuple[Datagram, ...], /) -> int:
        """Count those that were sent, from the first. If the first fails, raise its error.

        0 means that the first cannot be sent this way, and is left to `sendto()`.
        """

    def wake(self) -> None:
        """End the current wait, or else the next. The caller keeps close() away."""

    def close(self) -> None: ...
