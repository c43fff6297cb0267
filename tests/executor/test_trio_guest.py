"""With library="trio", the loop's own selector and timers do all of trio's waiting."""

import os
import resource
import socket
import sys
import threading
import time
import traceback

import pytest
import trio
import trio.testing
from support import BACKSTOP, block_until

import loopgroup
from loopgroup import _trio_private


@pytest.fixture
def loop(make_group):
    with make_group(1, library="trio") as group:
        yield group.loops[0]


def start_and_let_idle(loop, fn):
    future = loop.submit(fn)
    loop.submit(trio.testing.wait_all_tasks_blocked).result(BACKSTOP)
    return future


def test_an_idle_guest_needs_no_thread(loop):
    loop.submit(trio.sleep, 0.002).result(BACKSTOP)
    time.sleep(0.02)
    stacks = [traceback.extract_stack(frame) for frame in sys._current_frames().values()]
    assert not [frame for stack in stacks for frame in stack if frame.name == "get_events"]


def test_an_idle_guest_lets_its_loop_sleep(loop):
    loop.submit(trio.sleep, 0.002).result(BACKSTOP)
    turns = loop.statistics().turns
    time.sleep(0.05)
    assert loop.statistics().turns - turns < 5


@pytest.mark.parametrize("is_busy", [False, True])
def test_a_guest_hears_its_own_sockets(loop, is_busy):
    async def spin():
        while is_busy:
            await trio.lowlevel.checkpoint()

    async def listen():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(spin)
            listening.set()
            await trio.lowlevel.wait_readable(ours)
            nursery.cancel_scope.cancel()
        return ours.recv(1)

    listening, (ours, theirs) = threading.Event(), socket.socketpair()
    with ours, theirs:
        heard = loop.submit(listen)
        assert listening.wait(BACKSTOP)
        theirs.send(b"x")
        assert heard.result(BACKSTOP) == b"x"


def test_an_idle_guest_hears_other_threads_and_plain_jobs(loop):
    events = trio.Event(), trio.Event()
    waits = [start_and_let_idle(loop, event.wait) for event in events]
    token = loop.submit(trio.lowlevel.current_trio_token).result(BACKSTOP)
    token.run_sync_soon(events[0].set)
    waits[0].result(BACKSTOP)
    loop.execute(events[1].set)
    waits[1].result(BACKSTOP)


def test_a_plain_job_can_bring_an_idle_guests_deadline_forward(loop):
    async def sleep():
        with scope:
            await trio.sleep(3600)
        return scope.cancelled_caught

    scope = trio.CancelScope()
    slept = start_and_let_idle(loop, sleep)
    loop.execute(setattr, scope, "deadline", time.monotonic() + 0.01)
    assert slept.result(BACKSTOP)


def test_a_tick_that_comes_early_is_not_taken_for_idleness(loop):
    async def wait_out_the_cushion():
        with trio.move_on_after(0.01):  # Leaves a timer behind, which ticks for nothing.
            await trio.to_thread.run_sync(time.sleep, 0.001)
        began = time.monotonic()
        await trio.testing.wait_all_tasks_blocked(0.05)
        return time.monotonic() - began

    assert loop.submit(wait_out_the_cushion).result(BACKSTOP) >= 0.05


# Trio drops its tasks unfinished when it fails, and they complain when they are collected.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_guest_that_fails_crashes_its_loop(logs):
    async def sabotage():
        trio.lowlevel.current_clock().deadline_to_sleep_time = lambda deadline: 1 / 0
        await trio.sleep_forever()

    with (
        pytest.raises(BaseException) as raised,
        loopgroup.EventLoopGroup(1, library="trio") as group,
    ):
        failure = group.submit(sabotage).exception(BACKSTOP)
    assert isinstance(failure, loopgroup.LoopClosedError)
    assert "TrioInternalError" in repr(raised.value) + repr(raised.value.__cause__)
    assert logs.take("crashed")


def test_a_guest_that_select_cannot_watch_costs_only_that_job(logs):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 1100:
        pytest.skip("descriptor 1024 cannot be reached")
    with loopgroup.EventLoopGroup(1, library="trio", selector="select") as group:
        hoard = [os.dup(1)]
        try:
            while hoard[-1] < 1024:
                hoard.append(os.dup(1))
            with pytest.raises(OSError, match="cannot watch"):
                group.submit(trio.sleep, 0).result(BACKSTOP)
        finally:
            for fd in hoard:
                os.close(fd)
        group.submit(trio.sleep, 0).result(BACKSTOP)
    assert logs.take("cannot watch")


def test_trios_private_names_have_not_moved():
    """If this fails, a new release of trio has moved a name: adapt _trio_private.py."""

    async def main():
        await event.wait()
        return "done"

    def tick_until(condition):
        block_until(lambda: condition(run.tick(has_io=True, timed_out=False)))

    event, ticks, wakes = trio.Event(), [], []
    trio.lowlevel.start_guest_run(
        main,
        run_sync_soon_threadsafe=ticks.append,
        done_callback=None,
        host_uses_signal_set_wakeup_fd=True,
    )
    run = _trio_private.GuestRun(ticks.pop(), lambda: wakes.append("woken"))
    tick_until(lambda timeout: timeout > 0)
    os.fstat(run.fd)
    assert not run.has_runnable_task() and not wakes
    event.set()
    assert run.has_runnable_task() and wakes == ["woken"]
    tick_until(lambda _: run.ending is not None)
    assert run.ending.unwrap() == "done"
