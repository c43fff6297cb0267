"""Which work a loop admits, in each phase of its life."""

from __future__ import annotations

import enum
from collections.abc import Callable

from .._errors import LoopClosedError


class Phase(enum.IntEnum):
    """It only moves forward, and may skip any."""

    OPEN = enum.auto()
    CLOSING = enum.auto()  # Finishes the work that it has.
    ABORTING = enum.auto()  # Has cancelled that work, and lets it clean up.
    OVERDUE = enum.auto()  # The shutdown timeout has passed.
    SEALED = enum.auto()  # Tears down, because no work is left or it has crashed.
    ENDED = enum.auto()
    FORKED = enum.auto()  # This is a child process, and the thread stayed in the parent.


class Kind(enum.IntEnum):
    """Of work that is offered. These are the columns of the table below."""

    JOB = 0
    AWAITED_JOB = 1  # While aborting, that is cancelled work cleaning up.
    TIMER = 2
    DONE_CALLBACK = 3  # The end of accepted work, which a closing loop owes to any thread.
    INTERNAL_CALL = 4


class _Decision(enum.Enum):
    RUN = "it runs"
    CANCEL = "it is accepted, and ends as cancelled"
    REFUSE = "the caller gets LoopClosedError"


_RUN, _CANCEL, _REFUSE = _Decision
_ADMISSION = {
    Phase.OPEN: (_RUN, _RUN, _RUN, _RUN, _RUN),
    Phase.CLOSING: (_RUN, _RUN, _CANCEL, _RUN, _RUN),
    Phase.ABORTING: (_CANCEL, _RUN, _CANCEL, _RUN, _RUN),
    Phase.OVERDUE: (_CANCEL, _CANCEL, _CANCEL, _RUN, _RUN),
    Phase.SEALED: (_REFUSE, _REFUSE, _REFUSE, _REFUSE, _RUN),
    Phase.ENDED: (_REFUSE, _REFUSE, _REFUSE, _REFUSE, _CANCEL),
    Phase.FORKED: (_REFUSE, _REFUSE, _REFUSE, _REFUSE, _REFUSE),
}
_OPEN = Phase.OPEN


class Lifecycle:
    """Any thread, holding the job queue's lock. A field may be read without it, as a snapshot."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.phase = Phase.OPEN
        self.crash: BaseException | None = None
        # The timeout can also pass while the loop is sealed, and running its hooks.
        self.has_timed_out = False
        self.cut_work_short = False
        self.start_thread: Callable[[], None] | None = None  # None once there is a thread.
        self._admits_caller: Callable[[], bool] = lambda: False

    def admit(self, kind: Kind) -> bool:
        """Raise if the work is refused. Otherwise say whether it runs, and see to a thread."""
        if self.phase is not _OPEN:
            decision = _ADMISSION[self.phase][kind]
            if decision is _REFUSE or (kind < Kind.DONE_CALLBACK and not self._admits_caller()):
                raise self.closed_error()
            if decision is _CANCEL:
                if kind < Kind.TIMER:
                    self.note_cancelled()
                return False
        if self.start_thread is not None and kind is not Kind.INTERNAL_CALL:
            self._see_to_thread()
        return True

    def _see_to_thread(self) -> None:
        # Taken first, since a finalizer may offer work while the thread starts.
        start, self.start_thread = self.start_thread, None
        try:
            if start is not None:
                start()
        except BaseException:
            self.start_thread = start
            raise

    def repeats_timers(self) -> bool:
        return _ADMISSION[self.phase][Kind.TIMER] is _RUN

    def begin_closing(self, admits_caller: Callable[[], bool]) -> None:
        """From now on, `admits_caller()` says whether the calling thread may still offer work."""
        if self.phase is Phase.OPEN:
            self._admits_caller = admits_caller
            self.advance(Phase.CLOSING)

    def advance(self, phase: Phase) -> None:
        self.has_timed_out |= phase is Phase.OVERDUE
        self.phase = max(self.phase, phase)

    def note_crash(self, crash: BaseException) -> None:
        self.crash = self.crash or crash
        self.advance(Phase.SEALED)

    def note_cancelled(self) -> None:
        self.cut_work_short |= self.has_timed_out

    def closed_error(self) -> LoopClosedError:
        if self.phase is Phase.FORKED:
            reason = (
                "was made before fork(), and its thread lives in the parent: "
                "open a new EventLoopGroup in the child"
            )
        elif self.crash is not None:
            reason = f"crashed ({self.crash!r}): open a new EventLoopGroup"
        elif self.phase >= Phase.SEALED:
            reason = (
                "has shut down: submit work inside the group's block, or open a new EventLoopGroup"
            )
        else:
            reason = (
                "is shutting down and takes no new work: submit before leaving "
                "the group's block, or give the group a quiet_period"
            )
        error = LoopClosedError(f"{self._name} {reason}")
        error.__cause__ = self.crash
        return error
