"""Signal handlers that raise something other than KeyboardInterrupt."""

import asyncio
import selectors
import signal
import sys
import threading

import anyio
import pytest
import trio
from support import BACKSTOP

import loopgroup


@pytest.fixture
def interrupt():
    """interrupt(error) sends the main thread a signal whose handler raises `error`."""

    def send(error):
        errors.append(error)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def handler(number, frame):
        raise errors.pop()

    errors = []
    before = signal.signal(signal.SIGUSR1, handler)
    yield send
    signal.signal(signal.SIGUSR1, before)


def start_endless(group):
    began = threading.Event()

    async def endless():
        began.set()
        await anyio.sleep_forever()

    future = group.submit(endless)
    assert began.wait(BACKSTOP)
    return future


def interrupt_shutdown(monkeypatch, interrupt, error):
    """The signal comes as the group starts its shutdown's thread."""
    start = threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        if thread.name == "loopgroup-shutdown":
            interrupt(error)

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)


def test_an_exit_at_a_blocks_end_waits_for_clean_up(make_group, monkeypatch, interrupt):
    interrupt_shutdown(monkeypatch, interrupt, SystemExit())
    with pytest.raises(SystemExit), make_group(1) as group:
        future = start_endless(group)
    assert future.cancelled() and group.termination_future.done()


def test_an_alarm_at_a_blocks_end_cancels_the_work_and_ends_the_wait(
    make_group, monkeypatch, interrupt
):
    interrupt_shutdown(monkeypatch, interrupt, TimeoutError("alarm"))
    release = threading.Event()
    with pytest.raises(TimeoutError, match="alarm"), make_group(2, shutdown_timeout=3600) as group:
        future = start_endless(group.loops[0])
        group.loops[1].execute(release.wait, BACKSTOP)
    release.set()
    group.termination_future.result(BACKSTOP)
    assert future.cancelled()


def test_an_alarm_in_a_select_is_not_taken_for_the_selectors_failure(interrupt):
    class Alarmed(selectors.PollSelector):
        def select(self, timeout=None):
            if alarms:
                interrupt(alarms.pop())
            return super().select(timeout)

    alarms = [TimeoutError("alarm")]
    loop = loopgroup.new_event_loop(selector=Alarmed)
    loop.call_later(0.01, loop.stop)
    try:
        with pytest.raises(TimeoutError, match="alarm"):
            loop.run_forever()
    finally:
        loop.close()


def test_a_runtime_error_in_a_wake_up_is_not_taken_for_the_hosts_end(host):
    posts = {
        trio.lowlevel.TrioToken.run_sync_soon.__code__,
        asyncio.BaseEventLoop.call_soon_threadsafe.__code__,
    }

    def raise_in_post(frame, event, arg):
        if frame.f_code in posts:
            raise RuntimeError("alarm")

    async def main():
        send, receive = loopgroup.create_memory_object_stream(1)
        with send, receive, anyio.fail_after(BACKSTOP):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(receive.receive)
                await anyio.wait_all_tasks_blocked()
                tracer = sys.gettrace()
                with pytest.raises(RuntimeError, match="alarm"):
                    sys.settrace(raise_in_post)
                    try:
                        send.send_nowait("item")
                    finally:
                        sys.settrace(tracer)

    anyio.run(main, backend=host)
