import errno
import os
import socket
import subprocess
import sys
import textwrap

import anyio
import pytest
from channel_support import (
    BIG,
    Echo,
    Recorder,
    adding,
    collect,
    dial,
    echoes,
    in_thread,
    is_cut_off,
    read_to_eof,
    reset,
    settle,
)
from support import parked, serving, tcp_pair, until

import loopgroup
from loopgroup.codecs import LengthFieldDecoder, LineDecoder

pytestmark = pytest.mark.anyio


async def test_short_writes_lose_nothing(loop):
    left, right = socket.socketpair()
    left.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1)
    channel = await loop.register(left)
    with right, in_thread(read_to_eof, right) as received:
        for start in range(0, 300_000, 30_001):
            channel.write_and_flush(BIG[start : start + 30_001])
        await channel.close()
    assert received == [BIG[:300_010]]


@pytest.mark.parametrize("code", [errno.EAGAIN, errno.EINTR])
async def test_a_call_that_fails_after_readiness_is_tried_again(make_group, pair, code):
    class Flaky(socket.socket):
        calls = 0

        def fail_mostly(self):
            self.calls += 1
            if self.calls % 3:
                raise OSError(code, os.strerror(code))

        def recv(self, size):
            self.fail_mostly()
            return super().recv(min(size, 3))

        def send(self, data, flags):
            self.fail_mostly()
            return super().send(data[:2], flags)

    flaky, theirs = Flaky(fileno=pair[0].detach()), pair[1]
    async with make_group(selector="portable") as group:  # Which calls the socket's methods.
        await group.register(flaky, adding(Echo()))
        theirs.sendall(b"through thick and thin")
        theirs.shutdown(socket.SHUT_WR)
        assert read_to_eof(theirs) == b"through thick and thin"
    assert flaky.calls > 30


async def test_a_failed_write_is_cited_later_and_the_peers_last_words_are_kept(loop, ours, theirs):
    channel = await loop.register(ours)
    stream = channel.stream()
    with parked(loop):
        theirs.sendall(b"go away")
        reset(theirs)
        channel.write_and_flush(b"unwanted")
    for call in (channel.drain, lambda: stream.send(b"x")):
        with pytest.raises(anyio.BrokenResourceError) as caught:
            await call()
        assert isinstance(caught.value.__cause__, ConnectionError)
    assert await stream.receive() == b"go away"


async def test_a_reset_wakes_a_waiting_sender(loop, ours, theirs):
    stream = (await loop.register(ours)).stream()
    await stream.send(BIG)
    settle(loop)
    loop.schedule(0.001, reset, theirs)
    with pytest.raises(anyio.BrokenResourceError):
        await stream.send(b"x")


async def test_a_number_reused_within_one_batch_gets_none_of_the_old_sockets_news(loop):
    class Saboteur(loopgroup.ChannelHandler):
        def channel_read(self, ctx, message):
            if not reused:
                victim = channels[ctx.channel is channels[0]]
                sock = pairs[channels.index(victim)][0]
                number = sock.fileno()
                sock.close()
                os.dup2(fresh.fileno(), number)
                reused.extend([victim, socket.socket(fileno=number)])
            ctx.write_and_flush(b"for the old peer")

    reused, pairs = [], [tcp_pair(), tcp_pair()]
    fresh, fresh_peer = tcp_pair()
    channels = [await loop.register(ours, adding(Saboteur())) for ours, _ in pairs]
    fresh_peer.sendall(b"new")
    with parked(loop):
        for _, theirs in pairs:
            theirs.sendall(b"old")
    await until(lambda: reused)
    fresh.close()
    stream = (await loop.register(reused[1])).stream()
    await reused[0].close_future
    fresh_peer.shutdown(socket.SHUT_WR)
    assert await collect(stream) == b"new"
    await stream.aclose()
    assert read_to_eof(fresh_peer) == b""
    for sock in (fresh_peer, pairs[0][1], pairs[1][1]):
        sock.close()


async def test_a_socket_closed_behind_our_back_fails_when_its_number_is_registered(loop):
    (ours, theirs), (fresh, fresh_peer), recorder = tcp_pair(), tcp_pair(), Recorder()
    with theirs, fresh, fresh_peer:
        victim = await loop.register(ours, adding(recorder))
        number = ours.fileno()
        with parked(loop):
            ours.close()
            os.dup2(fresh.fileno(), number)
        stream = (await loop.register(socket.socket(fileno=number))).stream()
        await victim.close_future
        fresh_peer.sendall(b"new")
        assert await stream.receive() == b"new"
        await stream.aclose()
    assert [error.errno for error in recorder.given("exception_caught")] == [errno.EBADF]


@pytest.mark.parametrize(
    ("make", "opening"),
    [(lambda: LineDecoder(8192), bytes(8193)), (lambda: LengthFieldDecoder(8192), b"\xff" * 4)],
    ids=["endless line", "4 GiB length"],
)
async def test_a_peer_past_a_frame_limit_is_cut_off_alone(group, make, opening):
    def initializer(channel):
        channel.pipeline.add_last(make(), Echo())

    async with serving(group.serve_tcp, initializer=initializer) as server:
        with dial(server) as polite, dial(server) as greedy:
            greedy.sendall(opening)
            assert is_cut_off(greedy)
            polite.sendall(b"\0\0\0\1\n")
            assert polite.recv(4) == b"\0\0\0\1"
            await until(lambda: server.statistics().peer_errors == 1)


def test_a_served_pipeline_stops_reading_from_a_peer_that_never_reads(group):
    def initializer(channel):
        channels.append(channel)
        channel.pipeline.add_last(Echo())

    async def main():
        async with serving(group.serve_tcp, initializer=initializer) as server:
            with dial(server) as deaf:
                deaf.setblocking(False)
                await until(lambda: channels)
                sent = refusals = 0
                while refusals < 3:
                    try:
                        sent += deaf.send(BIG)
                        refusals = 0
                    except BlockingIOError:
                        refusals += 1
                        settle(channels[0].loop)
                    assert channels[0].pending_bytes < 17 * 1024 * 1024
                assert echoes(server)
                deaf.settimeout(10)
                deaf.shutdown(socket.SHUT_WR)
                assert len(read_to_eof(deaf)) == sent

    channels = []
    anyio.run(main)


OUT_OF_DESCRIPTORS = """
    import logging, os, resource, socket, sys, anyio, loopgroup

    async def greet(stream):
        await stream.send(b"hi")

    async def main():
        clock = loopgroup.testing.ManualClock()
        async with (
            loopgroup.EventLoopGroup(1, selector=sys.argv[1], clock=clock) as group,
            anyio.create_task_group() as tasks,
        ):
            server = await tasks.start(group.serve_tcp, greet)
            socks = [socket.socket() for _ in range(5)]
            await clock.advance(0)
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
            for sock in socks:
                sock.connect(server.address)
            turns = group.statistics()[0].turns
            await clock.advance(1)
            assert server.statistics().accepted == 0
            assert group.statistics()[0].turns - turns < 300
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            await clock.advance(0.2)
            assert [sock.recv(2) for sock in socks] == [b"hi"] * 5
            await server.drain()

    anyio.run(main)
"""


def test_out_of_descriptors_accepting_logs_once_and_resumes(selector):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(OUT_OF_DESCRIPTORS), selector],
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("\n") == done.stderr.count("cannot accept") == 1
