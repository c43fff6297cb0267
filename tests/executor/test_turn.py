"""The turn: its order, its budget, its wake-ups and its selector."""

import asyncio
import itertools
import selectors
import socket
import threading
import time

import pytest
from support import BACKSTOP, block_until, parked, tcp_pair

import loopgroup
from loopgroup import Select


class Echo(loopgroup.ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)


def echo_peer(loop):
    ours, theirs = tcp_pair()
    loop.submit(loop.register, ours, lambda c: c.pipeline.add_last(Echo())).result(BACKSTOP)
    return theirs


def round_trip(peer):
    peer.sendall(b"x")
    return peer.recv(1) == b"x"


class Scripted(selectors.DefaultSelector):
    """A real selector that lets a test act before each select, and after it."""

    def __init__(self, before=None, after=None):
        super().__init__()
        self.before, self.after = before, after

    def select(self, timeout=None):
        if self.before and (ready := self.before(timeout)) is not None:
            return ready
        ready = super().select(timeout)
        if self.after:
            self.after(timeout)
        return ready


def test_a_turn_runs_callbacks_then_io_then_timers_then_jobs_then_tail_jobs(loop):
    order, done = [], threading.Event()
    readable, writer = socket.socketpair()

    def arrange():
        aio = asyncio.get_running_loop()
        loop.execute_after_turn(lambda: loop.execute_after_turn(note_tail))
        loop.schedule(0, order.append, "scheduled")
        loop.execute(order.append, "job")
        aio.call_later(0, order.append, "timer")
        aio.add_reader(readable, lambda: order.append("io") or aio.remove_reader(readable))
        aio.call_soon(order.append, "callback")

    def note_tail():
        order.append("tail")
        done.set()

    with readable, writer:
        writer.send(b"x")
        loop.execute(arrange)
        assert done.wait(BACKSTOP)
    assert order == ["callback", "io", "timer", "job", "scheduled", "tail"]


def test_a_callback_that_arrives_during_a_select_runs_before_its_events(make_group):
    order, arrivals = [], []
    readable, writer = socket.socketpair()

    def post_from_another_thread(timeout):
        if arrivals:
            producer = threading.Thread(target=arrivals.pop(), args=(order.append, "callback"))
            producer.start()
            producer.join()

    def arrange():
        aio = asyncio.get_running_loop()
        aio.add_reader(readable, lambda: order.append("io") or aio.remove_reader(readable))
        arrivals.append(aio.call_soon_threadsafe)

    group = make_group(1, selector=lambda: Scripted(after=post_from_another_thread))
    with readable, writer, group:
        writer.send(b"x")
        group.execute(arrange)
        block_until(lambda: len(order) == 2)
    assert order == ["callback", "io"]


def test_flushed_bytes_do_not_wait_for_the_end_of_a_slow_turn(loop):
    received = []

    def arrange():
        aio = asyncio.get_running_loop()
        aio.call_soon(channel.write_and_flush, b"x")
        aio.call_soon(time.sleep, 0.002)
        aio.call_soon(lambda: received.append(peer.recv(1)))

    ours, peer = tcp_pair()
    with peer:
        channel = loop.submit(loop.register, ours).result(BACKSTOP)
        loop.execute(arrange)
        block_until(lambda: received)
    assert received == [b"x"]


class Replies(loopgroup.ChannelHandler):
    """It flushes each byte of a message apart, and notes how many were left waiting."""

    def __init__(self):
        self.waiting = []

    def channel_read(self, ctx, message):
        for byte in message:
            ctx.write_and_flush(bytes([byte]))
        self.waiting.append(ctx.channel.pending_bytes)


def replying_peer(loop, handler):
    ours, theirs = tcp_pair()
    loop.submit(loop.register, ours, lambda c: c.pipeline.add_last(handler)).result(BACKSTOP)
    return theirs


def ask(peer, message):
    peer.sendall(message)
    reply = b""
    while len(reply) < len(message):
        reply += peer.recv(len(message))
    assert reply == message


def test_a_lone_reply_goes_at_once_and_one_in_parts_is_joined(loop):
    handler = Replies()
    with replying_peer(loop, handler) as peer:
        for message in [b"a", b"b", b"c", b"def", b"ghi", b"j", b"k"]:
            ask(peer, message)
    loop.submit(int).result(BACKSTOP)
    # Each is treated as the one before it would best have been.
    assert handler.waiting == [1, 0, 0, 2, 3, 1, 0]


def test_replies_to_several_peers_still_go_together(loop):
    handler = Replies()
    with replying_peer(loop, handler) as one, replying_peer(loop, handler) as other:
        ask(one, b"a")
        with parked(loop):
            one.sendall(b"b")
            other.sendall(b"c")
        assert (one.recv(1), other.recv(1)) == (b"b", b"c")
    assert handler.waiting == [1, 1, 1]


@pytest.mark.parametrize(("io_ratio", "expected"), [(99, [64, 64, 64]), (100, [192])])
def test_io_ratio_ends_a_batch_at_a_multiple_of_64_jobs(make_group, io_ratio, expected):
    turns = []

    def job():
        turns.append(loop.statistics().turns)
        if len(turns) % 64 == 1:
            time.sleep(0.02)  # Far past any budget, and noticed only at the 64th job.

    with make_group(1, io_ratio=io_ratio) as group:
        loop = group.loops[0]
        with parked(loop):
            for _ in range(192):
                loop.execute(job)
    assert [len(list(batch)) for _, batch in itertools.groupby(turns)] == expected


def test_time_spent_on_io_earns_jobs_a_longer_batch(make_group):
    turns = []

    def arrange():
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)
        loop.execute(time.sleep, 0.2)  # More than the I/O took, and far less than 99 times that.
        for _ in range(200):
            loop.execute(lambda: turns.append(loop.statistics().turns))

    with make_group(1, io_ratio=1) as group:
        loop = group.loops[0]
        loop.execute(arrange)
    assert len(turns) == 200 and len(set(turns)) == 1


def test_a_job_that_resubmits_itself_starves_neither_sockets_nor_timers(loop):
    stop, runs = threading.Event(), itertools.count()

    def again():
        next(runs)
        if not stop.is_set():
            loop.execute(again)

    with echo_peer(loop) as peer:
        loop.execute(again)
        assert round_trip(peer)
        loop.schedule(0.001, stop.set).result(BACKSTOP)
    assert next(runs) > 1


async def pass_items_until(condition):
    send, receive = loopgroup.create_memory_object_stream(1)
    with send, receive:
        while not condition():
            await send.send(None)
            await receive.receive()


def test_a_lone_task_that_passes_items_does_not_starve_sockets(loop):
    stop = threading.Event()
    with echo_peer(loop) as peer:
        passing = loop.submit(pass_items_until, stop.is_set)
        try:
            assert all(round_trip(peer) for _ in range(3))
        finally:
            stop.set()
        passing.result(BACKSTOP)


@pytest.mark.parametrize("has_company", [False, True])
def test_a_plain_yield_sees_io_at_once_although_items_are_being_passed(loop, has_company):
    async def main():
        aio, (ours, theirs), heard = asyncio.get_running_loop(), socket.socketpair(), []
        aio.add_reader(ours, lambda: heard.append(ours.recv(1)))
        company = aio.create_task(pass_items_until(lambda: not has_company or len(heard) == 200))
        with ours, theirs:
            try:
                for count in range(1, 201):
                    await pass_items_until([True, False].pop)
                    theirs.send(b"x")
                    await asyncio.sleep(0)  # This turn polls, and the reader runs after this task.
                    await asyncio.sleep(0)
                    assert len(heard) == count
            finally:
                aio.remove_reader(ours)
                company.cancel()

    loop.submit(main).result(BACKSTOP)


def test_a_busy_loop_is_not_woken_and_a_sleeping_one_once(make_group):
    asleep, resume = threading.Event(), threading.Event()

    def hold_in_select(timeout):
        if timeout is None and not resume.is_set():
            asleep.set()
            resume.wait(BACKSTOP)

    with make_group(1, selector=lambda: Scripted(hold_in_select)) as group:
        loop = group.loops[0]
        with parked(loop):
            for _ in range(100):
                loop.execute(int)
        assert asleep.wait(BACKSTOP)
        assert loop.statistics().wakeups == 0
        for _ in range(100):
            loop.execute(int)
        assert loop.statistics().wakeups == 1
        resume.set()


@pytest.mark.parametrize(
    ("moment", "real"),
    [("deciding", "epoll"), ("deciding", None), ("about to wait", None), ("just woken", None)],
)
@pytest.mark.parametrize("work", ["job", "timer", "tail job", "callback", "shutdown"])
def test_work_that_arrives_around_a_sleep_is_never_missed(moment, real, work):
    armed, done = threading.Event(), threading.Event()

    def produce():
        if work == "shutdown":
            group.shutdown_gracefully().add_done_callback(lambda _: done.set())
        elif work == "timer":
            loop.schedule(0.001, done.set)
        else:
            post = {"job": loop.execute, "tail job": loop.execute_after_turn}
            post.get(work, aio.call_soon_threadsafe)(done.set)

    def at(point, is_idle):
        if point == moment and is_idle and armed.is_set():
            armed.clear()
            producer = threading.Thread(target=produce)
            producer.start()
            producer.join()

    def strategy(has_jobs):
        at("deciding", not has_jobs)
        return Select.WAIT

    def scripted():
        return Scripted(
            lambda timeout: at("about to wait", timeout is None),
            lambda timeout: at("just woken", timeout != 0),
        )

    options = {"selector": real or scripted, "select_strategy": strategy, "max_sleep": None}
    with loopgroup.EventLoopGroup(1, **options) as group:
        loop = group.loops[0]
        aio = loop.submit(asyncio.get_running_loop).result(BACKSTOP)
        loop.execute(armed.set)
        if moment == "just woken":
            loop.execute(aio.call_later, 0.005, int)
        assert done.wait(BACKSTOP)


def test_no_wake_up_is_lost_under_many_producers(loop):
    def ping_pong():
        for number in range(500):
            answers.append(loop.submit(abs, number).result(BACKSTOP) == number)

    answers = []
    producers = [threading.Thread(target=ping_pong) for _ in range(4)]
    for producer in producers:
        producer.start()
    for producer in producers:
        producer.join()
    assert answers == [True] * 2000


def test_a_sleep_is_capped_at_one_second_by_default():
    timeouts = []
    with loopgroup.EventLoopGroup(1, selector=lambda: Scripted(timeouts.append)) as group:
        group.schedule(3600, int)
        block_until(lambda: any(timeouts))
    assert max(timeouts) == 1


def test_busy_polling_never_sleeps_and_needs_no_wake_up(make_group):
    with make_group(1, select_strategy=loopgroup.busy_poll) as group:
        for _ in range(5):
            group.submit(int).result(BACKSTOP)
        turns = group.statistics()[0].turns
        block_until(lambda: group.statistics()[0].turns > turns + 100)
        assert group.statistics()[0].wakeups == 0


def test_skipping_the_select_reads_nothing_but_still_sends(make_group):
    skipping = threading.Event()
    strategy = lambda has_jobs: Select.SKIP if skipping.is_set() else Select.POLL  # noqa: E731
    with make_group(1, select_strategy=strategy) as group:
        ours, peer = tcp_pair()
        with peer:
            add_echo = lambda channel: channel.pipeline.add_last(Echo())  # noqa: E731
            channel = group.submit(group.register, ours, add_echo).result(BACKSTOP)
            group.submit(skipping.set).result(BACKSTOP)
            peer.sendall(b"echo")
            for _ in range(3):
                group.submit(int).result(BACKSTOP)
            channel.write_and_flush(b"1")
            assert peer.recv(9) == b"1"
            skipping.clear()
            assert peer.recv(9) == b"echo"


@pytest.mark.parametrize("name", ["select", "poll", "epoll", "portable"])
def test_each_selector_serves(make_group, name):
    with make_group(1, selector=name) as group, echo_peer(group.loops[0]) as peer:
        assert round_trip(peer)
        assert group.loops[0].selector_name == name


def test_a_selector_that_spins_is_replaced_at_the_512th_early_return(make_group, logs):
    early_returns, made = [], []

    def spin(timeout):
        if timeout != 0 and len(made) == 1 and is_broken.is_set():
            early_returns.append(timeout)
            return []

    def scripted():
        made.append(Scripted(spin))
        return made[-1]

    is_broken = threading.Event()
    with make_group(1, selector=scripted) as group, echo_peer(group.loops[0]) as peer:
        group.execute(is_broken.set)
        logs.wait_for("512 times in a row")
        assert round_trip(peer)
        assert len(early_returns) == 512
        assert group.statistics()[0].selector_rebuilds == 1
        assert made[0].get_map() is None  # Closed.


def test_early_returns_count_only_in_a_row(make_group):
    early_returns = []

    def spin(timeout):
        if timeout != 0 and early_returns:
            return early_returns.pop()

    with make_group(1, selector=lambda: Scripted(spin)) as group:
        for _ in range(2):
            group.submit(early_returns.extend, [[]] * 400).result(BACKSTOP)
            block_until(lambda: not early_returns)
        assert group.submit(group.statistics).result(BACKSTOP)[0].selector_rebuilds == 0


def test_a_selector_that_fails_is_replaced(make_group, logs):
    failures = [OSError("out of order")]

    def fail_once(timeout):
        if failures:
            raise failures.pop()

    with make_group(1, selector=lambda: Scripted(fail_once)) as group:
        assert group.submit(int).result(BACKSTOP) == 0
    assert len(logs.take("out of order")) == 1


def test_a_rebuild_carries_channels_readers_and_wake_ups_over(loop):
    heard = threading.Event()
    readable, writer = socket.socketpair()

    def listen():
        aio = asyncio.get_running_loop()
        aio.add_reader(readable, lambda: aio.remove_reader(readable) and heard.set())

    with readable, writer, echo_peer(loop) as peer:
        loop.execute(listen)
        loop.rebuild_selector().result(BACKSTOP)
        writer.send(b"x")
        assert round_trip(peer) and heard.wait(BACKSTOP)
        assert loop.submit(loop.statistics).result(BACKSTOP).selector_rebuilds == 1


def test_a_blocked_loop_is_logged_once_with_its_stack_while_it_is_blocked(make_group, logs):
    with make_group(blocked_after=0.1) as group:
        group.loops[1].submit(int).result(BACKSTOP)  # Asleep, which is not blocked.
        with parked(group.loops[0]):
            [report] = logs.wait_for("loopgroup-0 has been blocked")
            with parked(group.loops[1]):  # Until the watchdog has looked several times more.
                logs.wait_for("loopgroup-1 has been blocked")
    assert "in park" in report
    assert not logs.take("in park")
    logs.take("has been blocked")  # On a crowded machine, any step can take that long.


def test_a_long_turn_of_short_steps_is_not_a_block(make_group, logs):
    moments = [time.monotonic()]

    def step():
        time.sleep(0.005)
        moments.append(time.monotonic())

    def arrange():
        for _ in range(60):
            asyncio.get_running_loop().call_soon(step)

    with make_group(1, blocked_after=0.1) as group:
        group.execute(arrange)
        block_until(lambda: len(moments) == 61)
    reports = [report for report in logs.take("has been blocked") if "in step" in report]
    # On a crowded machine a step may really be held up, just before or after its moment.
    assert not reports or max(b - a for a, b in itertools.pairwise(moments)) > 0.05


def test_time_asleep_is_not_counted_as_busy(make_group):
    began = time.monotonic()
    naps = [0.2]

    def nap(timeout):
        if timeout != 0 and naps:
            time.sleep(naps.pop())

    with make_group(1, selector=lambda: Scripted(nap)) as group:
        group.execute(int)
        block_until(lambda: not naps)
    assert group.statistics()[0].busy_seconds <= time.monotonic() - began - 0.2


def test_statistics_count_what_a_loop_holds(loop):
    with echo_peer(loop):
        before = loop.statistics()
        with parked(loop):
            loop.execute(time.sleep, 0.01)
            loop.schedule(3600, int)
            during = loop.statistics()
        for _ in range(2):
            loop.submit(int).result(BACKSTOP)
    assert (during.pending_jobs, during.scheduled_jobs, during.channels) == (1, 1, 1)
    block_until(lambda: loop.statistics().busy_seconds >= before.busy_seconds + 0.01)
    assert loop.statistics().turns > before.turns
    with pytest.raises(AttributeError):
        during.turns = 0
