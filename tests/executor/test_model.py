"""Any mix of submitting, scheduling, cancelling and shutting down, against a simple model."""

import collections
import contextlib
import threading

import anyio
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, rule, run_state_machine_as_test
from support import BACKSTOP, parked

import loopgroup
from loopgroup.testing import ManualClock

indexes = st.integers(0, 1)


class Executor(RuleBasedStateMachine):
    futures = Bundle("futures")

    def __init__(self, **options):
        super().__init__()
        self.clock = ManualClock()
        self.group = loopgroup.EventLoopGroup(
            2, clock=self.clock, max_sleep=None, max_pending=3, shutdown_timeout=1e6, **options
        )
        self.parking = contextlib.ExitStack()
        self.parked = set()
        self.is_closing = False
        self.lock = threading.Lock()
        self.starts, self.ends = collections.Counter(), collections.Counter()
        self.accepted, self.due, self.withdrawn, self.disturbed = {}, {}, set(), set()
        self.tickets = 0

    def count(self, counter, ticket):
        with self.lock:
            counter[ticket] += 1

    def plain(self, ticket):
        self.count(self.starts, ticket)
        self.count(self.ends, ticket)
        return ticket

    async def asynchronous(self, ticket):
        self.count(self.starts, ticket)
        try:
            return await self.group.run(abs, ticket)
        finally:
            self.count(self.ends, ticket)

    @rule(
        target=futures, index=indexes, is_async=st.booleans(), delay=st.none() | st.integers(0, 3)
    )
    def offer(self, index, is_async, delay):
        self.tickets += 1
        ticket, loop = self.tickets, self.group.loops[index]
        fn = self.asynchronous if is_async else self.plain
        try:
            future = loop.submit(fn, ticket) if delay is None else loop.schedule(delay, fn, ticket)
        except loopgroup.QueueFullError:
            assert delay is None
        except loopgroup.LoopClosedError:
            assert self.is_closing
        else:
            assert not self.is_closing
            self.accepted[ticket] = future
            if delay is not None:
                self.due[ticket] = self.clock.now() + delay
                self.disturbed.add(ticket)  # Until the clock has reached it.
        return ticket

    @rule(ticket=futures, insist=st.booleans())
    def cancel(self, ticket, insist):
        if future := self.accepted.get(ticket):
            self.due.pop(ticket, None)
            self.disturbed.add(ticket)
            if insist:
                future.request_cancel()
            elif future.cancel() and not self.starts[ticket]:
                self.withdrawn.add(ticket)

    @rule(index=indexes)
    def park(self, index):
        if not self.is_closing and index not in self.parked:
            with contextlib.suppress(loopgroup.QueueFullError):
                self.parking.enter_context(parked(self.group.loops[index]))
                self.parked.add(index)

    @rule()
    def release(self):
        self.parking.close()
        self.parked.clear()

    @rule(seconds=st.integers(0, 2))
    def advance(self, seconds):
        if self.is_closing:
            return
        self.release()
        anyio.run(self.clock.advance, seconds)
        for ticket, due in self.due.items():
            assert self.accepted[ticket].done() == (due <= self.clock.now())

    @rule()
    def shut_down(self):
        self.is_closing = True
        self.group.shutdown_gracefully()

    def teardown(self):
        self.release()
        self.group.shutdown_gracefully().result(BACKSTOP)
        self.group.shutdown()
        assert self.starts == self.ends and set(self.starts) <= set(self.accepted)
        for ticket, future in self.accepted.items():
            assert self.starts[ticket] <= (ticket not in self.withdrawn)
            if future.cancelled():
                assert ticket in self.disturbed
            else:
                assert (future.result(0), self.starts[ticket]) == (ticket, 1)


@pytest.mark.parametrize("library", ["asyncio", "trio"])
def test_accepted_work_runs_once_or_is_cancelled(selector, library):
    run_state_machine_as_test(
        lambda: Executor(selector=selector, library=library),
        settings=settings(max_examples=25, stateful_step_count=25),
    )
