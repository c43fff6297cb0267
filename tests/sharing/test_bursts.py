"""A channel whose input feeds a burst waits for our own loops, and not for slow readers."""

import asyncio
import contextlib
import contextvars
import functools
import socket
import ssl
import time

import anyio
import pytest
from support import BACKSTOP, block_until, parked, tcp_pair, until

import loopgroup
from loopgroup.codecs import LineDecoder
from loopgroup.handlers import IdleStateHandler
from loopgroup.testing import EmbeddedChannel, ManualClock

pytestmark = pytest.mark.anyio

PATIENCE = 0.25  # Real seconds: a manual clock must not be able to keep a hold.


def numbered(count):
    return [b"%d" % number for number in range(count)]


class Feeder:
    """A channel on `loop` whose every line goes to `publish`."""

    def __init__(self, stack, loop, way, publish, *handlers):
        self.count, self._publish, self._loop = 0, publish, loop
        ours, self.peer = tcp_pair()
        stack.enter_context(self.peer)

        def initialize(channel):
            if way != "task that splits":
                channel.pipeline.add_last(*handlers, LineDecoder(99))
            if way == "handler":
                channel.pipeline.add_last(Publishing(self.publish))

        self.channel = loop.submit(lambda: loop.register(ours, initializer=initialize)).result()
        stack.callback(self.channel.abort)
        if way != "handler":
            self.reading = loop.submit(self._read, way)
            stack.callback(self.reading.cancel)

    def publish(self, line):
        self._publish(line)
        self.count += 1

    async def _read(self, way):
        rest = b""
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for message in self.channel.messages():
                if way == "task":
                    self.publish(message)
                elif way == "job of a task":
                    await self._loop.run(self.publish, message)
                else:
                    *lines, rest = (rest + message).split(b"\n")
                    for line in lines:
                        self.publish(line)

    def paste(self, lines):
        self.peer.sendall(b"".join(line + b"\n" for line in lines))

    def is_paused(self):
        return self.channel.loop.submit(lambda: not self.channel.is_reading).result(BACKSTOP)


class Publishing(loopgroup.ChannelHandler):
    def __init__(self, publish):
        self.publish = publish

    def channel_read(self, ctx, line):
        self.publish(line)


@pytest.fixture
def stack(group):
    with contextlib.ExitStack() as stack:
        yield stack


async def take(inbox, count):
    with inbox, anyio.fail_after(3 * BACKSTOP):
        return [await inbox.receive() for _ in range(count)]


def reader_on(loop, news, count):
    """A prompt subscriber, which is waiting for its first item."""
    reading = loop.submit(take, news.subscribe(), count)
    loop.submit(anyio.wait_all_tasks_blocked).result()
    return reading


def read_bytes(sock, count):
    with sock.makefile("rb") as file:
        return file.read(count)


def member_on(stack, loop, members):
    ours, theirs = tcp_pair()
    channel = loop.submit(loop.register, ours).result()
    stack.callback(channel.abort)
    members.add(channel)
    return channel, stack.enter_context(theirs)


# ---- Broadcast ----


@pytest.mark.parametrize("way", ["handler", "task", "task that splits", "job of a task"])
@pytest.mark.parametrize("index", [0, 1])
def test_a_prompt_subscriber_gets_a_whole_paste(group, stack, way, index):
    news, lines = loopgroup.Broadcast(64), numbered(1000)
    reading = reader_on(group.loops[index], news, len(lines))
    feeder = Feeder(stack, group.loops[0], way, news.publish)
    feeder.paste(lines)
    feeder.peer.shutdown(socket.SHUT_WR)
    assert reading.result(BACKSTOP) == lines


@pytest.mark.parametrize("size, slow", [(1, "close"), (64, "close"), (64, "drop_oldest")])
async def test_so_does_one_on_the_host_from_several_feeders(group, stack, size, slow):
    news, lines = loopgroup.Broadcast(size, slow), numbered(200)
    inbox = news.subscribe()
    for loop in group.loops * 2:
        Feeder(stack, loop, "handler", news.publish).paste(lines)
    assert sorted(await take(inbox, 4 * len(lines))) == sorted(4 * lines)


@pytest.mark.parametrize("way", ["handler", "task"])
def test_a_subscribers_blocked_loop_pauses_the_feeder_however_long(group, stack, way):
    news, lines = loopgroup.Broadcast(64), numbered(500)
    reading = reader_on(group.loops[1], news, len(lines) + 20)
    idle = IdleStateHandler(read=PATIENCE, close=True)
    with parked(group.loops[1]):
        feeder = Feeder(stack, group.loops[0], way, news.publish, idle)
        feeder.paste(lines)
        block_until(feeder.is_paused)
        time.sleep(2 * PATIENCE)
        assert feeder.count == 33 and feeder.channel.is_open
        for _ in range(20):  # The burst has left room for other sources.
            news.publish(None)
    assert [item for item in reading.result(BACKSTOP) if item is not None] == lines


async def test_a_subscriber_that_sends_to_a_blocked_loop_is_not_blamed(group, stack):
    news, lines = loopgroup.Broadcast(64), numbered(1000)
    channel, listener = member_on(stack, group.loops[1], set())
    feeder = Feeder(stack, group.loops[0], "handler", news.publish)

    async def forward(inbox):
        with inbox:
            for _ in lines:
                await channel.stream().send(await inbox.receive())

    async with anyio.create_task_group() as tasks:
        with parked(group.loops[1]):
            tasks.start_soon(forward, news.subscribe())
            feeder.paste(lines)
            await until(lambda: not channel.is_writable and feeder.is_paused())
            await anyio.sleep(2 * PATIENCE)
    assert read_bytes(listener, len(b"".join(lines))) == b"".join(lines)


@pytest.mark.parametrize(
    "way, is_stuck", [("handler", False), ("task", True), ("task that splits", True)]
)
async def test_a_slow_subscriber_is_cut_off_and_a_prompt_one_is_not(group, stack, way, is_stuck):
    news, lines, got = loopgroup.Broadcast(8), numbered(500), []
    reading = reader_on(group.loops[1], news, len(lines))
    with news.subscribe() as inbox:
        feeder = Feeder(stack, group.loops[0], way, news.publish)
        feeder.paste(lines)
        if is_stuck:
            await until(lambda: feeder.count == len(lines) and not feeder.is_paused())
        with pytest.raises(loopgroup.SlowSubscriberError):
            for _ in lines:
                got.append(await inbox.receive())
                # Far longer than a few turns of a loaded host, for which it would be excused.
                await anyio.sleep(0.2 if feeder.count < len(lines) else 0)
    assert got == lines[: 8 if is_stuck else len(got)]
    assert await reading == lines


async def test_one_that_drops_its_oldest_holds_the_feeder_only_once(group, stack):
    news, lines = loopgroup.Broadcast(8, "drop_oldest"), numbered(1000)
    feeder = Feeder(stack, group.loops[0], "handler", news.publish)
    with news.subscribe() as inbox:
        feeder.paste(lines)
        await until(lambda: feeder.count == len(lines))
        assert (inbox.dropped, await take(inbox, 8)) == (992, lines[-8:])


async def test_a_manual_clock_keeps_no_hold(make_group):
    with make_group(1, clock=ManualClock()) as group, contextlib.ExitStack() as stack:
        news = loopgroup.Broadcast(8)
        stack.enter_context(await group.run(news.subscribe))
        feeder = Feeder(stack, group.loops[0], "handler", news.publish)
        feeder.paste(numbered(100))
        await until(lambda: feeder.count == 100)


@pytest.mark.parametrize("ending", ["trio ends", "asyncio ends", "asyncio stops", "a loop ends"])
def test_a_host_that_ends_leaves_no_hold(group, stack, ending):
    news = loopgroup.Broadcast(8)
    feeder = Feeder(stack, group.loops[0], "task", news.publish)

    async def subscribe_and_leave():
        stack.enter_context(news.subscribe())
        feeder.paste(numbered(100))
        block_until(feeder.is_paused)
        time.sleep(0.02)  # For a sample of this host to be under way.

    if ending == "asyncio stops":
        loop = stack.enter_context(contextlib.closing(asyncio.new_event_loop()))
        loop.run_until_complete(subscribe_and_leave())
    elif ending == "a loop ends":
        group.loops[1].submit(subscribe_and_leave).result()
        group.loops[1].shutdown_gracefully().result()
    else:
        anyio.run(subscribe_and_leave, backend=ending.split()[0])
    block_until(lambda: feeder.count == 100)


@pytest.mark.parametrize("closed", ["subscription", "broadcast", "stream", "channel"])
def test_closing_ends_the_wait(group, stack, closed):
    news = loopgroup.Broadcast(8)
    inbox = group.loops[1].submit(news.subscribe).result()
    feeder = Feeder(stack, group.loops[0], "task", news.publish)
    with parked(group.loops[1]):
        feeder.paste(numbered(100))
        block_until(feeder.is_paused)
        if closed == "subscription":
            inbox.close()
            return block_until(lambda: feeder.count == 100)
        if closed == "stream":
            group.loops[0].submit(feeder.channel.messages().aclose).result(BACKSTOP)
        else:
            news.close() if closed == "broadcast" else feeder.channel.abort()
        feeder.reading.result(BACKSTOP)


def test_a_hold_follows_a_channel_that_moves(make_group, group, stack):
    news = loopgroup.Broadcast(8)
    stack.enter_context(group.loops[1].submit(news.subscribe).result())
    with parked(group.loops[1]), make_group(1) as other:
        feeder = Feeder(stack, other.loops[0], "handler", news.publish)
        feeder.paste(numbered(100))
        block_until(feeder.is_paused)
        other.submit(feeder.channel.move_to, group.loops[0]).result()
        other.shutdown()
        assert feeder.is_paused() and feeder.count == 5
    block_until(lambda: feeder.count == 100)


async def test_a_burst_that_the_input_cannot_account_for_keeps_the_bound(group, stack):
    news = loopgroup.Broadcast(8)
    feeder = Feeder(stack, group.loops[0], "task", lambda _: [*map(news.publish, range(100))])
    with news.subscribe() as inbox:
        feeder.paste([b"go"])
        block_until(lambda: feeder.count)
        assert [inbox.receive_nowait() for _ in range(8)] == [*range(8)]
        with pytest.raises(loopgroup.SlowSubscriberError):
            inbox.receive_nowait()


@pytest.mark.parametrize("inherits", [False, True])
@pytest.mark.parametrize("size, each_time", [(64, 1), (64, 3), (4, 1), (1, 3)])
def test_a_source_that_no_pause_stops_keeps_no_hold(group, stack, inherits, size, each_time):
    news, loop = loopgroup.Broadcast(size, slow="drop_oldest"), group.loops[0]
    context = contextvars.Context()

    def on_line(line):
        nonlocal context
        if line == b"go":
            context = contextvars.copy_context() if inherits else context
            for number in range(size // 2 + 1):
                news.publish(number)

    async def replace_each_item(inbox):
        with inbox:
            async for item in inbox:
                for _ in range(each_time):
                    context.run(news.publish, item)

    stack.callback(loop.submit(replace_each_item, news.subscribe()).request_cancel)
    feeder = Feeder(stack, loop, "task", on_line)
    feeder.paste([b"go"])
    block_until(lambda: feeder.count == 1)
    feeder.paste([b"stop"])
    block_until(lambda: feeder.count == 2)


def test_a_subscriber_that_gains_on_another_source_is_waited_for(group, stack):
    news, lines = loopgroup.Broadcast(16), numbered(20_000)

    async def add_to_the_burst(inbox):
        taken = []
        with inbox:
            while len(taken) < len(lines):
                if (item := await inbox.receive()) is not None:
                    taken.append(item)
                    if len(taken) % 4 == 0:
                        news.publish(None)
        return taken

    reading = group.loops[0].submit(add_to_the_burst, news.subscribe())
    Feeder(stack, group.loops[0], "task that splits", news.publish).paste(lines)
    assert reading.result(3 * BACKSTOP) == lines


async def test_a_subscriber_that_waits_for_a_peers_handshake_is_slow(group, stack):
    news, lines = loopgroup.Broadcast(64), [b"x" * 90] * 500
    channel, _silent = member_on(stack, group.loops[1], set())
    feeder = Feeder(stack, group.loops[0], "handler", news.publish)
    options = {"server_side": False, "server_hostname": "localhost", "handshake_timeout": 600}
    start_tls = functools.partial(channel.start_tls, ssl.create_default_context(), **options)
    handshake = group.loops[1].submit(start_tls)
    await group.loops[1].run(anyio.wait_all_tasks_blocked)

    async def forward(inbox):
        with inbox:
            async for line in inbox:
                await channel.stream().send(line * 100)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(forward, news.subscribe())
        feeder.paste(lines)
        await until(lambda: feeder.count == len(lines))
        tasks.cancel_scope.cancel()
    handshake.request_cancel()
    await until(handshake.done)


async def test_an_embedded_channel_is_never_held():
    news = loopgroup.Broadcast(8, "drop_oldest")
    with news.subscribe() as inbox:
        EmbeddedChannel(LineDecoder(9), Publishing(news.publish)).write_inbound(b"line\n" * 100)
        assert inbox.dropped == 92


# ---- ChannelGroup ----


@pytest.mark.parametrize("way", ["handler", "task", "job of a task"])
@pytest.mark.parametrize("slow", ["close", "skip"])
def test_a_members_blocked_loop_pauses_the_feeder(group, stack, way, slow):
    members, lines = loopgroup.ChannelGroup(slow=slow), numbered(200)
    channel, listener = member_on(stack, group.loops[1], members)
    feeder = Feeder(stack, group.loops[0], way, lambda n: members.broadcast(n.ljust(50_000)))
    with parked(group.loops[1]):
        feeder.paste(lines)
        block_until(lambda: feeder.is_paused() or feeder.count == len(lines))
        assert channel in members and channel.pending_bytes < 256 * 1024
        del lines[20:]  # After these, a listener that pauses would be slow itself.
    assert read_bytes(listener, 20 * 50_000).split() == lines


def test_a_task_that_splits_one_read_does_not_cost_a_lagging_member_its_place(group, stack):
    members, lines = loopgroup.ChannelGroup(max_backlog=256 * 1024), [b"x"] * 40_000
    channel, listener = member_on(stack, group.loops[1], members)
    with parked(group.loops[1]):
        feeder = Feeder(stack, group.loops[0], "task that splits", members.broadcast)
        with parked(group.loops[0]):
            feeder.paste(lines)
        block_until(lambda: feeder.count == len(lines))
        members.broadcast(b"!")
        assert channel in members
    assert read_bytes(listener, len(lines) + 1) == b"x" * len(lines) + b"!"


def test_one_read_does_not_queue_more_than_a_turn_can_send_on_its_own_loop(group, stack):
    members, pending = loopgroup.ChannelGroup(max_backlog=64 * 1024), []
    channel, listener = member_on(stack, group.loops[0], members)

    def publish(line):
        members.broadcast(line.ljust(1000))
        pending.append(channel.pending_bytes)

    Feeder(stack, group.loops[0], "handler", publish).paste(numbered(200))
    assert read_bytes(listener, 200 * 1000).split() == numbered(200)
    assert max(pending) < 64 * 1024


@pytest.mark.parametrize("index", [0, 1])
def test_a_member_that_does_not_read_is_dropped_and_holds_nobody(group, stack, index):
    members = loopgroup.ChannelGroup()
    channel, _ = member_on(stack, group.loops[index], members)
    feeder = Feeder(stack, group.loops[0], "handler", lambda _: members.broadcast(bytes(50_000)))
    feeder.paste(numbered(400))
    block_until(lambda: feeder.count == 400)
    assert channel not in members


def test_a_members_loop_that_ends_leaves_no_hold(group, stack, logs):
    members = loopgroup.ChannelGroup()
    member_on(stack, group.loops[1], members)
    feeder = Feeder(stack, group.loops[0], "task", lambda _: members.broadcast(bytes(1000)))
    with parked(group.loops[1]):
        feeder.paste(numbered(400))
        block_until(feeder.is_paused)
        group.loops[1].shutdown_gracefully(0, 0)
        logs.wait_for("still busy at the shutdown timeout")
    block_until(lambda: feeder.count == 400)
