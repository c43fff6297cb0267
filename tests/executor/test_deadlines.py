"""When timed jobs run, on the real clock: moving a manual one would itself wake the loop.

Nothing else wakes these loops, and the only other deadline is an hour off. So a job that is
late at all is late by that much, and no check here depends on how fast the machine is.
"""

import collections
import threading
import time

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from support import BACKSTOP, block_until

import loopgroup

SOON, FAR = [0, 0.001, 0.004], 3600
indexes = st.integers(0, 1)


def test_a_cancelled_timer_does_not_hide_a_later_one(loop):
    cancelled = loop.schedule(0.05, int)
    loop.submit(int).result()
    cancelled.cancel()
    time.sleep(0.06)
    assert loop.schedule(0.001, abs, -1).result(BACKSTOP) == 1


class Timers(RuleBasedStateMachine):
    def __init__(self, **options):
        super().__init__()
        self.group = loopgroup.EventLoopGroup(2, max_sleep=None, shutdown_timeout=FAR, **options)
        self.lock = threading.Lock()
        self.runs = collections.defaultdict(list)
        self.offered = []  # Each job's future, deadline and delay.
        self.withdrawn = set()
        self.is_closing = False

    def note_run(self, ticket):
        with self.lock:
            self.runs[ticket].append(time.monotonic())

    @precondition(lambda self: not self.is_closing)
    @rule(index=indexes, delay=st.sampled_from([None, *SOON, FAR]), from_loop=st.booleans())
    def offer(self, index, delay, from_loop):
        loop, deadline = self.group.loops[index], time.monotonic() + (delay or 0)
        call = (loop.submit,) if delay is None else (loop.schedule, delay)
        call += (self.note_run, len(self.offered))
        future = loop.submit(*call).result(BACKSTOP) if from_loop else call[0](*call[1:])
        self.offered.append((future, deadline, delay))

    @precondition(lambda self: self.offered)
    @rule(back=st.integers(1, 3))
    def cancel(self, back):
        ticket = max(len(self.offered) - back, 0)
        if self.offered[ticket][0].cancel():
            self.withdrawn.add(ticket)

    @rule()
    def idle(self):
        """Until every near deadline has passed, those of cancelled jobs too."""
        for future, deadline, delay in self.offered:
            if delay != FAR:
                time.sleep(max(deadline - time.monotonic(), 0) + 0.0002)
                block_until(future.done)

    @precondition(lambda self: len(self.offered) > 5)
    @rule()
    def shut_down(self):
        self.is_closing = True
        self.group.shutdown_gracefully()

    def teardown(self):
        try:
            self.idle()
        finally:
            self.group.shutdown_gracefully().result(BACKSTOP)
            self.group.shutdown()
        for ticket, (future, deadline, delay) in enumerate(self.offered):
            if future.cancelled():
                stopped_by_shutdown = delay == FAR or (self.is_closing and delay is not None)
                assert ticket in self.withdrawn or stopped_by_shutdown
                assert ticket not in self.runs
            else:
                [ran_at] = self.runs[ticket]
                assert ran_at >= deadline


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_each_job_runs_once_at_its_deadline_with_nothing_else_to_wake_the_loop(selector, library):
    run_state_machine_as_test(
        lambda: Timers(selector=selector, library=library),
        # Shrinking would wait out the backstop at each step.
        settings=settings(max_examples=20, stateful_step_count=30, phases=[Phase.generate]),
    )
