"""Telling a subscriber that is slow from one whose loop is."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import Context

from .._bridge.lag import waiting_senders
from .._bridge.waiter import Host, current_host, in_trio, running_task
from .._clock import monotonic
from .._compat.asyncio import running_loop

SAMPLE_EVERY = 0.004  # Seconds, at the most often.
_TURNS = 8  # A subscriber that takes nothing in this many of its host's is waiting for something.
_PATIENCE = 0.25  # Seconds that it may be found so, while others are held back for it.
_FORGIVEN = 0.1  # Of that, for each second in which it is not.
_LONGEST_SAMPLE = 0.05  # Any more than this is the host's doing.


class Pace:
    """How a subscriber keeps up. Any thread, holding its source's lock."""

    __slots__ = (
        "_check_at",
        "_counted_at",
        "_debt",
        "_task_id",
        "_unread",
        "host",
        "is_slow",
        "taken",
    )

    def __init__(self) -> None:
        self.taken = self._task_id = self._unread = self._check_at = 0
        self.is_slow = False
        self._debt = self._counted_at = 0.0
        self.host: Host | None = None
        if in_trio() or running_loop() is not None:  # Until it first receives, a guess.
            self.note_reader()

    def note_reader(self) -> None:
        """The calling task is the one to watch. This needs no lock."""
        self.host, self._task_id = current_host(), id(running_task())

    def note_sample(self, taken_before: int, seconds: float) -> None:
        waits_for_loop = waiting_senders.get(self._task_id)
        if self.taken == taken_before and not (waits_for_loop and waits_for_loop()):
            self._forgive(monotonic() - seconds)
            self._debt += min(seconds, _LONGEST_SAMPLE)
            self._counted_at = monotonic()
            self.is_slow |= self._debt > _PATIENCE

    def expect_gain(self, unread: int, margin: int) -> None:
        """By when it has taken these and `margin` more, it should have fewer left than now."""
        self._unread, self._check_at = unread, self.taken + unread + margin

    def check_gain(self, unread: int, margin: int) -> None:
        if self.taken < self._check_at:
            return
        if unread < self._unread:
            self.expect_gain(unread, margin)
        else:
            self.note_outrun()

    def note_outrun(self) -> None:
        """A source that no pause stops keeps it behind, so a pause would never end."""
        self.is_slow, self._debt, self._counted_at = True, _PATIENCE, monotonic()

    def note_caught_up(self) -> None:
        self._forgive(monotonic())
        self.is_slow &= self._debt > _PATIENCE / 2

    def _forgive(self, until: float) -> None:
        if until > self._counted_at:
            self._debt = max(self._debt - _FORGIVEN * (until - self._counted_at), 0.0)
            self._counted_at = until


class Sample:
    """A few turns of one host, which is blocked for as long as they take. Any thread."""

    def __init__(self, host: Host, paces: list[Pace], on_end: Callable[[Sample], None]) -> None:
        self.host = host
        self._before = [(pace, pace.taken) for pace in paces]
        self._on_end = on_end
        self._began_at = monotonic()
        self._turns_left = _TURNS  # Whichever thread has the next step.

    def step(self) -> None:
        self._turns_left -= 1
        if self._turns_left < 0 or not self._call_soon():
            self._on_end(self)

    def _call_soon(self) -> bool:
        token = self.host.token()
        if token is None or self.has_lost_host():
            return False
        try:
            if self.host.is_trio:
                token.run_sync_soon(self.step)
            else:
                token.call_soon_threadsafe(self.step, context=Context())
        except RuntimeError:  # It has ended.
            return False
        return True

    def has_lost_host(self) -> bool:
        """An asyncio loop may stop with our callback queued. Trio runs all that it has accepted."""
        token = self.host.token()
        return token is None or not (self.host.is_trio or token.is_running())

    def judge(self) -> None:
        """Holding the source's lock."""
        seconds = SAMPLE_EVERY + monotonic() - self._began_at
        for pace, taken in self._before:
            pace.note_sample(taken, seconds)
