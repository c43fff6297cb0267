"""A service's open connections, and its counters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from .._locks import Lock, is_interpreted

_IS_INTERPRETED = is_interpreted(lambda: None)


class Member(Protocol):
    """Any thread may call these."""

    def drain(self) -> None: ...

    def abort(self) -> None: ...


class Registry:
    """Any thread, holding _lock. Numbers and flags may be read without it, as a snapshot.

    A connection has its place from the accept, and is a member once it has reached its loop.
    """

    _lock: Lock

    def __init__(self, limit: int | None, on_empty: Callable[[], None]) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self._limit = -1 if limit is None else limit
        self._on_empty = on_empty
        self._members: set[Member] = set()
        self.connections = self.accepted = self.refused = 0
        self.peer_errors = self.handler_errors = 0
        self.is_draining = self.is_aborting = False  # Whoever joins later looks at these.

    def take_place(self) -> bool:
        with self._lock:
            if self.connections == self._limit:
                self.refused += 1
                return False
            self.accepted += 1
            self.connections += 1
            return True

    def join(self, member: Member) -> None:
        with self._lock:
            self._members.add(member)

    def leave(self, member: Member | None, has_peer_failed: bool) -> None:
        with self._lock:
            self._members.discard(member)
            self.peer_errors += has_peer_failed
            self.connections -= 1
            is_last = not self.connections and (self.is_draining or self.is_aborting)
        if is_last:
            self._on_empty()

    def count_handler_error(self) -> None:
        with self._lock:
            self.handler_errors += 1

    def drain(self) -> None:
        members: list[Member] = []
        with self._lock:
            if not self.is_draining:
                members.extend(self._members)
            self.is_draining = True
        for member in members:
            member.drain()

    def abort(self) -> None:
        members: list[Member] = []
        with self._lock:
            if not self.is_aborting:
                members.extend(self._members)
            self.is_aborting = True
        for member in members:
            member.abort()
