"""The native selector. contract.py says what each call means.

send() and exchange() release the GIL once for all their system calls. The other calls
never block, and keep it. Only wake() may be called from a second thread.
"""

from socket import socket

from .contract import Events, Payload

class Epoll:
    def __init__(self, read_limit: int, turn_read_limit: int, /) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def waited(self) -> float: ...
    @property
    def interrupted(self) -> bool: ...
    def watch(self, fd: int, before: int, interest: int, sock: socket | None, /) -> None: ...
    def send(self, socks: list[socket], payloads: list[Payload], sent: list[int], /) -> None: ...
    def exchange(
        self,
        socks: list[socket],
        payloads: list[Payload],
        sent: list[int],
        timeout: float | None,
        /,
    ) -> Events: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...
