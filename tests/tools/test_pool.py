import asyncio
import collections
import contextlib
import functools
import itertools
import socket
import ssl
import subprocess

import anyio
import pytest
import trustme
from anyio.streams.buffered import BufferedByteStream
from anyio.streams.text import TextStream
from anyio.streams.tls import TLSStream
from programs import program, running
from support import BACKSTOP, echo, leaves, parked, serving, until

import loopgroup
from loopgroup.codecs import LineDecoder
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


class Connections(list):
    """Stands for another library. Each step has a checkpoint, at which to be cancelled."""

    async def connect(self):
        await anyio.lowlevel.checkpoint()
        self.append(connection := Connection())
        return connection

    @property
    def open(self):
        return [connection for connection in self if not connection.closed]


class Connection:
    closed = False

    async def aclose(self):
        self.closed = True
        await anyio.lowlevel.checkpoint()


@pytest.fixture
def made():
    return Connections()


async def borrow(pool):
    async with pool.acquire() as connection:
        return connection


@pytest.mark.parametrize("library", ["asyncio", "trio"])
async def test_each_loop_and_the_host_reuse_their_own(make_group, library):
    async with make_group(library=library) as group, serving(group.serve_tcp, echo) as server:
        connect = functools.partial(group.connect_tcp, "127.0.0.1", server.port)
        async with group.open_pool(connect) as pool:
            streams = [await loop.run(borrow, pool) for loop in group.loops * 2]
            assert streams[:2] == streams[2:]
            assert tuple(stream.channel.loop for stream in streams[:2]) == group.loops
            streams.append(await borrow(pool))
            assert await borrow(pool) is streams[-1] and len(set(streams)) == 3
            async with make_group(1) as stranger:
                with pytest.raises(RuntimeError, match="its group's loops"):
                    await stranger.run(borrow, pool)
        assert not any(stream.channel.is_open for stream in streams)
        with pytest.raises(anyio.ClosedResourceError):
            await group.run(borrow, pool)


async def test_first_come_first_served_even_against_one_who_comes_straight_back(group, made):
    order = []

    async def twice(name):
        for _ in range(2):
            async with pool.acquire():
                order.append(name)

    async with group.open_pool(made.connect, size=1) as pool, anyio.create_task_group() as tasks:  # noqa: SIM117
        async with pool.acquire():
            for name in "abc":
                tasks.start_soon(twice, name)
                await anyio.wait_all_tasks_blocked()
    assert "".join(order) == "abcabc" and len(made) == 1


async def test_a_failed_block_or_connect_frees_its_slot(group, made):
    async def connect():
        if next(attempts) == 0:
            raise ConnectionRefusedError
        return await made.connect()

    attempts = itertools.count()
    with pytest.raises(KeyError):  # Alone, and not in a group.
        async with group.open_pool(connect, size=1) as pool:
            with pytest.raises(ConnectionRefusedError):
                await borrow(pool)
            with pytest.raises(ZeroDivisionError):
                async with pool.acquire():
                    raise ZeroDivisionError
            assert made[0].closed and await borrow(pool) is made[1]
            raise KeyError
    assert made.open == []


@pytest.mark.parametrize("how", ["scope", "task"])
async def test_cancellation_at_every_checkpoint_leaks_nothing(group, made, how):
    async def check(connection):
        await anyio.lowlevel.checkpoint()
        return next(verdicts)

    async def use(scope=None):
        with scope or contextlib.nullcontext():
            async with pool.acquire() as connection:
                assert made.open == [connection]
                await anyio.lowlevel.checkpoint()
            return True

    async def cancel_after(steps):
        """One user is ahead of the victim, and one behind. Return whether it finished."""
        scope = anyio.CancelScope()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(use)
            if how == "task":
                victim = asyncio.ensure_future(use())
            else:
                tasks.start_soon(use, victim := scope)
            tasks.start_soon(use)
            for _ in range(steps):
                await anyio.lowlevel.checkpoint()
            victim.cancel()
        if how == "task":
            await asyncio.wait([victim])
            return not victim.cancelled() and victim.result()
        return not scope.cancelled_caught

    async def at_every_step():
        with anyio.fail_after(BACKSTOP):
            return [await cancel_after(steps) for steps in range(40)]

    verdicts = itertools.cycle([True, False])
    async with group.open_pool(made.connect, size=1, check=check) as pool:
        finished = await (group.run(at_every_step) if how == "task" else at_every_step())
        assert not finished[0] and finished[-1]
    assert made.open == []


async def test_idle_and_old_connections_are_closed_on_time(make_group, made):
    clock = ManualClock()
    async with (
        make_group(1, clock=clock) as group,
        group.open_pool(made.connect, idle_timeout=10, max_lifetime=25) as pool,
    ):
        for wait in (9, 9, 6):
            assert await group.run(borrow, pool) is made[0]
            await clock.advance(wait)
        assert not made[0].closed
        await clock.advance(1)
        assert made[0].closed and await group.run(borrow, pool) is made[1]
        await clock.advance(10)
        assert made[1].closed


async def test_check_may_return_false_or_raise_and_a_bug_in_it_is_logged(group, made, logs):
    def check(connection):
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    async with group.open_pool(made.connect, check=check) as pool:
        reused = []
        for verdict in (True, None, False, BrokenPipeError(), NameError("typo")):  # noqa: B007
            last = made[-1] if made else await borrow(pool)
            reused.append(await borrow(pool) is last)
        assert reused == [True, True, False, False, False] and len(made.open) == 1
    assert len(logs.take("typo")) == 1


@pytest.mark.parametrize("kind", ["ours", "wrapped", "anyio's"])
async def test_a_connection_that_the_server_closed_is_not_lent(group, kind):
    async def serve(stream):
        served.append(stream.channel)
        await echo(stream)

    async def connect():
        if kind == "anyio's":
            return await anyio.connect_tcp("127.0.0.1", server.port)
        stream = await group.connect_tcp("127.0.0.1", server.port)
        return BufferedByteStream(stream) if kind == "wrapped" else stream

    served = []
    async with serving(group.serve_tcp, serve) as server, group.open_pool(connect) as pool:
        first = await borrow(pool)
        assert await borrow(pool) is first
        await until(lambda: served)
        served[0].shutdown_output()
        with pytest.raises(anyio.EndOfStream):
            await first.receive()
        assert await borrow(pool) is not first


async def test_nor_is_one_whose_loop_has_yet_to_read_the_eof(group, loop):
    pairs = [socket.socketpair() for _ in range(2)]
    streams = [(await loop.register(ours)).stream() for ours, _ in pairs]
    unused = streams[::-1]

    async def connect():
        return unused.pop()

    async def close_at_once():
        pass

    streams[0].aclose = close_at_once  # The real one would wait for the loop.
    async with group.open_pool(connect) as pool:
        assert await borrow(pool) is streams[0]
        with parked(loop), pairs[1][1]:
            pairs[0][1].close()
            assert await borrow(pool) is streams[1]


async def test_closing_wakes_those_who_wait_and_closes_what_comes_back_later(group, made):
    async def hold():
        async with pool.acquire():
            await release.wait()

    async def wait_in_vain():
        with pytest.raises(anyio.ClosedResourceError):
            await borrow(pool)
        release.set()

    release = anyio.Event()
    async with anyio.create_task_group() as tasks, group.open_pool(made.connect, size=1) as pool:
        for task in (hold, wait_in_vain):
            tasks.start_soon(task)
            await anyio.wait_all_tasks_blocked()
    assert len(made) == 1 and made[0].closed


async def test_a_cancelled_pool_closes_every_connection(group, made):
    with anyio.CancelScope() as scope:
        async with group.open_pool(made.connect) as pool:
            await borrow(pool)
            await group.run(borrow, pool)
            scope.cancel()
            await anyio.sleep_forever()
    assert scope.cancelled_caught and len(made) == 2 and made.open == []


async def test_bad_arguments_are_refused(group, made):
    for error, options in [
        (ValueError, {"size": 0}),
        (ValueError, {"idle_timeout": -1}),
        (TypeError, {"max_lifetime": "1"}),
        (TypeError, {"check": True}),
    ]:
        with pytest.raises(error, match=next(iter(options))):
            group.open_pool(made.connect, **options)
    for connect, complaint in [(int, "async function"), (anyio.lowlevel.checkpoint, "never close")]:
        with pytest.raises(TypeError) as raised:
            async with group.open_pool(connect) as pool:
                await borrow(pool)
        assert complaint in str(leaves(raised.value))


@pytest.mark.needs("redis-server")
async def test_redis_is_restarted_under_load(group, tmp_path):
    path = tmp_path / "redis"
    command = [program("redis-server"), "--port", 0, "--unixsocket", path, "--save", ""]
    workers = [(loop, name) for loop in group.loops for name in range(4)]
    replies = {worker: collections.Counter() for worker in workers}

    async def connect():
        return BufferedByteStream(await group.connect_unix(path))

    async def ask(pool, question):
        async with pool.acquire() as redis:
            await redis.send(question + b"\r\n")
            length = int((await redis.receive_until(b"\r\n", 20))[1:])
            return (await redis.receive_exactly(length + 2))[:-2]

    async def work(pool, worker):
        for number in itertools.count():
            word = b"%d-%d" % (id(worker), number)
            try:
                assert await ask(pool, b"ECHO " + word) == word
                replies[worker]["good"] += 1
            except (OSError, anyio.BrokenResourceError, anyio.IncompleteRead):
                replies[worker]["failed"] += 1
                await anyio.sleep(0.005)

    async def every_worker_has_more(kind, more):
        goals = {worker: replies[worker][kind] + more for worker in workers}
        await until(lambda: all(replies[worker][kind] >= goals[worker] for worker in workers))

    async with group.open_pool(connect, size=2) as pool, group.create_task_group() as tasks:
        for worker in workers:
            tasks.start_soon(work, pool, worker, loop=worker[0])
        for _ in range(2):
            with running(*command, cwd=tmp_path, stdout=subprocess.DEVNULL):
                await every_worker_has_more("good", 20)
                assert b"connected_clients:4\r\n" in await group.run(ask, pool, b"INFO clients")
            await every_worker_has_more("failed", 1)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("left", ["a notice", "half a line", "a read ahead", "a late reply"])
async def test_no_borrower_gets_what_was_sent_to_the_last(group, left):
    async def answer(stream):
        async for question in stream:
            if question == b"first":
                await is_due.wait()
            await stream.send({b"first": extra, b"mine": b"yours\n"}[question])

    async def connect():
        initializer = lambda channel: channel.pipeline.add_last(LineDecoder(99))  # noqa: E731
        options = {"initializer": initializer} if left == "half a line" else {}
        stream = await group.connect_tcp("127.0.0.1", server.port, **options)
        return BufferedByteStream(stream) if left == "a read ahead" else stream

    extra, is_due = b"one\ntwo", loopgroup.Event()
    async with serving(group.serve_tcp, answer) as server, group.open_pool(connect) as pool:
        async with pool.acquire() as first:
            await first.send(b"first")
            if left == "a late reply":
                with anyio.move_on_after(0):
                    await first.receive()
            else:
                is_due.set()
                await (first.receive_exactly(3) if left == "a read ahead" else first.receive(3))
        async with pool.acquire() as second:
            is_due.set()
            await second.send(b"mine")
            assert second is not first and (await second.receive()).strip() == b"yours"


@pytest.mark.parametrize("on_loop", [False, True])
@pytest.mark.parametrize("holder", ["the stream", "TLS", "a later record", "an inner wrapper"])
async def test_input_is_seen_wherever_an_anyio_stream_holds_it(group, holder, on_loop):
    async def answer(stream):
        stream.channel.write(b"one")
        await stream.send(b"two")
        await stream.receive()

    async def connect():
        stream = await anyio.connect_tcp("127.0.0.1", server.port)
        if is_tls:
            options = {"hostname": "a.test", "standard_compatible": False}
            return await TLSStream.wrap(stream, ssl_context=trusting, **options)
        return TextStream(BufferedByteStream(stream)) if holder == "an inner wrapper" else stream

    async def borrow_twice():
        async with group.open_pool(connect) as pool:
            async with pool.acquire() as first:
                if holder == "an inner wrapper":
                    await first.transport_stream.receive_until(b"e", 9)
                else:
                    await first.receive(5 if holder == "TLS" else 3)
                    if holder == "TLS":
                        await first.receive(1)
            async with pool.acquire() as second:
                assert second is not first

    authority, is_tls = trustme.CA(), holder in ("TLS", "a later record")
    tls, trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.issue_cert("a.test").configure_cert(tls)
    authority.configure_trust(trusting)
    async with serving(group.serve_tcp, answer, tls=tls if is_tls else None) as server:
        await (group.run(borrow_twice) if on_loop else borrow_twice())
