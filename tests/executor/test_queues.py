"""max_pending."""

import threading
import time

import anyio
import pytest
from support import BACKSTOP, block_until, parked, until

import loopgroup
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


def test_a_full_queue_refuses_submit_and_execute_but_not_timers(make_group):
    with make_group(1, max_pending=2) as group, parked(group.loops[0]):
        first = group.submit(int)
        group.execute(int)
        for offer in (group.submit, group.execute):
            with pytest.raises(loopgroup.QueueFullError, match="max_pending"):
                offer(int)
        assert group.schedule(3600, int).cancel()
        first.cancel()
        group.execute(int)


async def test_timers_that_are_due_take_no_room(make_group):
    clock = ManualClock()
    async with make_group(1, max_pending=1, clock=clock) as group:
        first = group.schedule(1, group.submit, abs, -1)
        group.schedule(1, int)
        await clock.advance(1)
        assert await (await first) == 1


def test_running_async_functions_take_no_room(make_group):
    with make_group(1, max_pending=1) as group:
        sleepers = []
        for _ in range(5):
            sleepers.append(group.submit(anyio.sleep_forever))
            block_until(sleepers[-1].running)
        with parked(group.loops[0]):
            group.execute(int)
            for sleeper in sleepers:
                sleeper.request_cancel()
    assert all(sleeper.cancelled() for sleeper in sleepers)


def test_on_rejected_runs_on_the_submitters_thread_until_there_is_room(make_group):
    calls = []

    def make_room_at_last(loop, attempt):
        calls.append((loop, attempt, threading.current_thread()))
        if attempt == 3:
            occupant.cancel()

    with make_group(1, max_pending=1, on_rejected=make_room_at_last) as group:
        with parked(group.loops[0]):
            occupant = group.submit(int)
            future = group.submit(abs, -7)
        assert future.result(BACKSTOP) == 7
    assert calls == [(group.loops[0], n, threading.current_thread()) for n in (1, 2, 3)]


def test_backoff_sleeps_its_retries_but_never_on_a_loop(make_group, monkeypatch):
    sleeps = []
    monkeypatch.setattr("time.sleep", sleeps.append)
    with make_group(max_pending=1, on_rejected=loopgroup.backoff(3, 0.5)) as group:
        full, other = group.loops
        with parked(full):
            full.execute(int)
            refusal = other.submit(full.execute, int).exception(BACKSTOP)
            assert isinstance(refusal, loopgroup.QueueFullError) and sleeps == []
            with pytest.raises(loopgroup.QueueFullError):
                full.execute(int)
    assert sleeps == [0.5] * 3


async def test_run_waits_for_room_in_order_and_can_leave_the_line(make_group):
    ran, scopes = [], [anyio.CancelScope() for _ in range(6)]

    async def run(number):
        with scopes[number]:
            await group.run(ran.append, number)

    async with make_group(1, max_pending=1) as group, anyio.create_task_group() as tasks:
        with parked(group.loops[0]):
            for number in range(6):
                tasks.start_soon(run, number)
                await anyio.wait_all_tasks_blocked()
            assert group.statistics()[0].pending_jobs == 1
            scopes[0].cancel()
            scopes[3].cancel()
            await until(lambda: group.statistics()[0].unfinished_jobs == 5)
    assert ran == [1, 2, 4, 5]


def test_map_waits_for_room(make_group):
    drawn = []

    def items():
        for number in range(200):
            drawn.append(number)
            yield number

    def lead(number):
        return len(drawn) - number

    with make_group(1, max_pending=2) as group:
        group.execute(time.sleep, 0.01)  # Time enough to draw them all, if nothing held it back.
        leads = list(group.map(lead, items()))
    assert len(leads) == 200
    assert max(leads) <= 4  # One running, two queued and one waiting for room.
