"""The jobs that are waiting for their deadline."""

from __future__ import annotations

from collections.abc import Callable

from .callbacks import TimerHandle, TimerHeap, new_timer
from .job import Pace, Stage, TimedJob
from .waker import Waker


class Timers:
    """Any thread, holding the waker's lock. The counts may be read without it, as a snapshot."""

    __slots__ = ("_heap", "_now", "_waker")

    def __init__(self, waker: Waker, now: Callable[[], float]) -> None:
        self._waker = waker
        self._now = now
        self._heap = TimerHeap(None)

    def count(self) -> int:
        return self._heap.live

    def count_ever_armed(self) -> int:
        return self._heap.next_rank

    def add(self, job: TimedJob) -> None:
        job.rank = self._heap.next_rank
        self._arm(job)

    def repeat(self, job: TimedJob) -> None:
        """It keeps its rank, so that jobs with equal deadlines keep their order."""
        now = self._now()
        job.deadline = (now if job.pace is Pace.FIXED_DELAY else job.deadline) + job.period
        if job.pace is Pace.SKIP and job.deadline < now:
            job.deadline = now + (job.deadline - now) % job.period
        self._arm(job)

    def remove(self, job: TimedJob) -> None:
        assert job.timer is not None
        job.timer.cancel()

    def pop_due(self, now: float) -> list[TimedJob]:
        due: list[TimerHandle] = []
        self._heap.pop_due(now, due)
        return [timer.callback for timer in due]

    def next_deadline(self) -> float:
        return self._heap.next_deadline()

    def _arm(self, job: TimedJob) -> None:
        job.stage = Stage.TIMED
        job.timer = new_timer(self._heap, job.deadline, job, (), None)
        self._heap.push(job.timer, job.rank)
        self._waker.wake_by(job.deadline)
