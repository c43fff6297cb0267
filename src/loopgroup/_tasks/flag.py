"""The working part of `Event`."""

from __future__ import annotations

import sys
from typing import Any

from .._bridge.parking_lot import ParkingLot
from .._bridge.waiter import checkpoint
from .._compat.anyio import unsafe_user_of_events
from .._locks import DeferringLock, is_interpreted
from .._trio import enable_ki_protection
from .tickets import Ticket, waking_thread

_IS_INTERPRETED = is_interpreted(lambda: None)


class Flag:
    """Any thread may use it.

    `set()` raises the flag and then empties the line. A waiter joins the line and then looks at
    the flag. The line's mutex orders the two, so one of them sees the other.
    """

    __slots__ = ("_deferring", "_is_set", "_line")

    _deferring: DeferringLock | None
    _is_set: bool
    _line: ParkingLot

    def set(self) -> None:
        """Set the flag, and wake every task that waits. From any thread."""
        self._is_set = True
        if self._deferring is not None and self._deferring.defers(self.set):
            return
        first = self._line.pop()
        if first is not None:
            thread = waking_thread()
            first.wake_from(thread)
            self._line.unpark_all(thread)
            _check_sharing(first)  # type: ignore[arg-type]

    def is_set(self) -> bool:
        """Whether `set()` has been called."""
        return self._is_set


if _IS_INTERPRETED:
    enable_ki_protection(Flag.set)


class _FlagTicket(Ticket):
    __slots__ = ("line",)

    line: ParkingLot

    def give_up(self) -> None:
        self.line.leave(self)


def new_flag(cls: Any) -> Any:
    flag = Flag.__new__(cls)
    flag._deferring = DeferringLock() if _IS_INTERPRETED else None
    flag._is_set, flag._line = False, ParkingLot(flag._deferring)
    return flag


def count_waiting(flag: Flag) -> int:
    return len(flag._line)


def join_line(flag: Flag) -> _FlagTicket | None:
    """None if the flag is set already."""
    if flag._is_set:
        return None
    ticket = _FlagTicket.__new__(_FlagTicket)
    ticket.line = flag._line
    ticket.begin()
    flag._line.append(ticket)
    if flag._is_set:
        ticket.give_up()
        ticket.end()
        return None
    return ticket


async def wait_until_set(flag: Flag) -> None:
    ticket = join_line(flag)
    if ticket is None:
        await checkpoint()
        return
    try:
        await ticket.wait()
    except BaseException:
        ticket.give_up()
        raise
    finally:
        ticket.end()


def _check_sharing(ticket: Ticket) -> None:
    """anyio builds things on events that do not become safe across threads when events do."""
    if ticket.tasks is None or not ticket.tasks.callbacks.is_foreign():
        return
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__") == __name__:
        frame = frame.f_back
    if (call := unsafe_user_of_events(frame)) is not None:
        ticket.tasks.callbacks.complain(call)
