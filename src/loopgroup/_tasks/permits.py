"""The working part of `Lock`, `Semaphore` and `CapacityLimiter`: a count, and a line."""

from __future__ import annotations

from asyncio import current_task
from collections.abc import Awaitable
from typing import Any

from anyio import WouldBlock, lowlevel

from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import running_task
from .._locks import DeferringLock, Lock, is_interpreted
from .checkpoints import NO_WAIT, ShieldedYield
from .tickets import Ticket, waking_thread
from .tree import node_of, running_tasks

_IS_INTERPRETED = is_interpreted(lambda: None)
_MOST = 2**62  # More than can ever be taken, and it fits a C integer.

CALLER: Any = object()
"""As a borrower, the calling task."""


class Permits:
    """Any thread may use it. A permit that is given back goes straight to the first in line.

    So tasks wait only while none is free, and nobody can overtake them. The mutex is held for
    arithmetic and the line's links alone: borrowers are hashed, and tasks are woken, outside it.
    """

    __slots__ = (
        "_already_held",
        "_claims",
        "_deferring",
        "_least_taken",
        "_limit",
        "_line",
        "_mutex",
        "_taken",
        "_total",
        "_yields",
    )

    _mutex: Lock

    def __init__(
        self, total: float, yields: bool, already_held: str | None, surplus: float = 0
    ) -> None:
        """With `already_held`, each permit has a borrower, and that is the error for a second.

        Without, `surplus` more may be given back than were taken.
        """
        self._deferring = DeferringLock() if _IS_INTERPRETED else None
        if _IS_INTERPRETED:  # Compiled, it is a C mutex.
            setattr(self, "_mutex", self._deferring)  # noqa: B010
        self._yields = yields
        self._already_held = already_held
        self._least_taken = -int(min(surplus, _MOST))
        # Any thread, holding _mutex. The numbers may be read without it, as a snapshot.
        self._limit = total  # As it was given. Never read without the mutex.
        self._total = int(min(total, _MOST))
        self._taken = 0
        self._line = ParkingLot(self._deferring)
        # Any thread, one dict operation at a time. Each claim is an object of its own, so that
        # setdefault() tells who was first. A borrower that had to wait has its ticket.
        self._claims: dict[object, object] | None = {} if already_held else None

    def count_taken(self) -> int:
        return self._taken

    def count_waiting(self) -> int:
        return len(self._line)

    def borrowers(self) -> list[object]:
        claims = self._claims.copy() if self._claims else {}
        return [borrower for borrower, claim in claims.items() if _is_held(claim)]

    def limit(self) -> float:
        with self._mutex:
            limit = self._limit
        return limit

    def resize(self, total: float) -> None:
        size = int(min(total, _MOST))
        with self._mutex:
            self._limit, self._total = total, size
        self._serve(0, False)

    def take(self, borrower: object) -> Awaitable[None]:
        """A checkpoint under any backend, which takes nothing if it raises. Await it at once."""
        tasks = running_tasks()
        task = None if tasks is None else current_task(tasks.loop)
        if task is None:
            return self._take_by_public_calls(self._resolve(borrower))
        if borrower is CALLER:
            borrower = task
        node = node_of(tasks, task)
        if node is not None and node.is_cancelled:
            return self._take_by_public_calls(borrower)
        if not self.try_take(borrower):
            return self._wait(borrower)
        if not self._yields:
            return NO_WAIT
        taken = _YieldWithPermit.__new__(_YieldWithPermit)
        taken.node, taken.has_yielded, taken.permits, taken.borrower = node, False, self, borrower
        return taken

    async def _take_by_public_calls(self, borrower: object) -> None:
        if self._taken < self._total:  # Otherwise the wait is the checkpoint.
            await lowlevel.checkpoint_if_cancelled()
        if not self.try_take(borrower):
            await self._wait(borrower)
        elif self._yields:
            try:
                await lowlevel.cancel_shielded_checkpoint()
            except BaseException:
                self.give_back(borrower)
                raise

    async def _wait(self, borrower: object) -> None:
        while True:
            ticket = self._join_line(borrower)
            try:
                await ticket.wait()
            except BaseException:
                ticket.give_up()
                raise
            finally:
                ticket.end()
            if ticket.is_granted:
                return
            ticket.give_up()  # A signal handler took it for cancelled: see _serve().

    def take_nowait(self, borrower: object) -> None:
        if not self.try_take(self._resolve(borrower)):
            raise WouldBlock

    def try_take(self, borrower: object) -> bool:
        claims = self._claims
        if claims is not None and borrower in claims:  # It raises for one that has no hash.
            raise RuntimeError(self._already_held)
        with self._mutex:
            if not self._is_free():
                return False
            self._taken += 1
        if claims is not None:
            claim = object()
            if claims.setdefault(borrower, claim) is not claim:  # Another thread has just asked.
                self._serve(1, False)
                raise RuntimeError(self._already_held)
        return True

    def give_back(self, borrower: object) -> bool:
        """False if the borrower has no permit, or if there would be too many."""
        if self._claims is None:
            return self._serve(1, True)
        borrower = self._resolve(borrower)
        claim = self._claims.get(borrower, self)
        if claim is self or not _is_held(claim) or self._claims.pop(borrower, self) is self:
            return False
        return self._serve(1, False)

    def _resolve(self, borrower: object) -> object:
        if borrower is not CALLER or self._claims is None:
            return borrower
        tasks = running_tasks()
        task = None if tasks is None else current_task(tasks.loop)
        return running_task() if task is None else task

    def _is_free(self) -> bool:
        """Holding the mutex. Only in the middle of _serve() is one free while tasks wait."""
        return self._taken < self._total and self._line.is_empty()

    def _serve(self, returned: int, is_bounded: bool) -> bool:
        """Take `returned` permits back, and hand all that are free to those in line."""
        if self._deferring is not None and self._deferring.defers(
            _serve, self, returned, is_bounded
        ):
            return True
        while True:
            ticket: _PermitTicket | None = None  # The last is let go of outside the mutex.
            with self._mutex:
                if is_bounded and self._taken <= self._least_taken:
                    return False
                self._taken -= returned
                if self._taken < self._total and not self._line.is_empty():
                    ticket = self._line.pop()  # type: ignore[assignment]
                if ticket is None:
                    return True
                self._taken += 1
                ticket.is_granted = True
                is_last = self._taken >= self._total
            returned, is_bounded = 0, False
            if ticket.is_known_cancelled():
                returned = self._revoke(ticket)
                ticket.wake()  # In case this is a signal handler, and its wait has yet to begin.
                continue
            thread = waking_thread()
            if not ticket.is_parked_on(thread) and ticket.has_lost_loop():
                returned = self._revoke(ticket)  # A forked child's loops close with no notice.
                ticket.drop_claim()
            else:
                ticket.wake_from(thread)
                if is_last:
                    return True

    def _revoke(self, ticket: _PermitTicket) -> int:
        """Take it out of line, and return how many permits it had been handed."""
        self._line.leave(ticket)
        with self._mutex:  # If _serve() had it first, this waits until it has been granted.
            was_granted, ticket.is_granted = ticket.is_granted, False
        return 1 if was_granted else 0

    def _join_line(self, borrower: object) -> _PermitTicket:
        ticket = _PermitTicket.__new__(_PermitTicket)
        ticket.permits, ticket.borrower, ticket.is_granted = self, borrower, False
        if self._claims is not None and self._claims.setdefault(borrower, ticket) is not ticket:
            raise RuntimeError(self._already_held)
        ticket.begin()
        with self._mutex:
            if self._is_free():  # Another thread has just given one back.
                self._taken += 1
                ticket.is_granted = ticket.woken = True
            else:
                self._line.append(ticket)
        return ticket


class _PermitTicket(Ticket):
    __slots__ = ("borrower", "is_granted", "permits")

    permits: Permits
    borrower: object
    is_granted: bool  # Any thread, holding the permits' mutex. It may be read as a snapshot.

    def give_up(self) -> None:
        returned = self.permits._revoke(self)
        self.drop_claim()
        if returned:
            self.permits._serve(returned, False)

    def drop_claim(self) -> None:
        claims = self.permits._claims
        if claims is not None and claims.get(self.borrower) is self:
            claims.pop(self.borrower, None)


class _YieldWithPermit(ShieldedYield):
    __slots__ = ("borrower", "permits")

    permits: Permits
    borrower: object

    def undo(self) -> None:
        self.permits.give_back(self.borrower)


def _serve(permits: Permits, returned: int, is_bounded: bool) -> None:
    permits._serve(returned, is_bounded)


def _is_held(claim: object) -> bool:
    if not isinstance(claim, _PermitTicket):
        return True
    ticket = claim
    return ticket.is_granted
