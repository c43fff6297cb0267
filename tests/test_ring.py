"""Through io_uring or not, a turn's sends and receives have the same results."""

import contextlib
import ctypes
import os
import random
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from programs import compile_shim
from support import BACKSTOP, block_until, parked, tcp_pair

import loopgroup

pytestmark = pytest.mark.native


class Echo(loopgroup.ChannelHandler):
    def __init__(self):
        self.errors = []

    def channel_read(self, ctx, message):
        ctx.write_and_flush(message)

    def exception_caught(self, ctx, error):
        self.errors.append(error)
        ctx.close()


def rings():
    """How many calls each of this process's rings has made."""
    counts = []
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if "io_uring" in os.readlink(f"/proc/self/fd/{fd}"):
                found = re.search(r"SqHead:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_text())
                counts.append(int(found[1]) if found else 0)
    return counts


@contextlib.contextmanager
def echoes(count):
    """A loop, and that many connections to it as (peer, channel, handler)."""

    async def connect():
        for _ in range(count):
            ours, peer = tcp_pair()
            stack.enter_context(peer)
            handler = Echo()
            channel = await loop.register(ours, lambda c, h=handler: c.pipeline.add_last(h))
            connections.append((peer, channel, handler))

    connections = []
    with (
        loopgroup.EventLoopGroup(1, selector="epoll", max_sleep=None) as group,
        contextlib.ExitStack() as stack,
    ):
        loop = group.loops[0]
        loop.submit(connect).result(BACKSTOP)
        yield loop, connections


def receive_exactly(peer, size):
    with peer.makefile("rb") as file:
        return file.read(size)


def exchange(loop, peers, sizes):
    """Everything arrives in one turn."""
    messages = [random.Random(index).randbytes(size) for index, size in enumerate(sizes)]
    with parked(loop):
        for peer, message in zip(peers, messages, strict=True):
            peer.sendall(message)
    for peer, message in zip(peers, messages, strict=True):
        assert receive_exactly(peer, len(message)) == message


def exchange_many_sizes(count):
    with echoes(count) as (loop, connections):
        peers, choose = [peer for peer, _, _ in connections], random.Random(0).choice
        for sizes in [1], [1000, 1], [1, 16384, 40_000], [40_000], [100]:
            exchange(loop, peers, [choose(sizes) for _ in peers])
        return rings()


def require_no_filter():
    if "Seccomp:\t2" in Path("/proc/self/status").read_text():
        pytest.skip("a seccomp filter is in force")


def require_ring():
    require_no_filter()
    layout = ctypes.create_string_buffer(120)  # struct io_uring_params, with the selector's flags.
    struct.pack_into("III", layout, 0, 0, 0, 0x180)
    if (fd := ctypes.CDLL(None).syscall(425, 1, layout)) < 0:
        pytest.skip("this kernel refuses io_uring")
    os.close(fd)


@pytest.fixture
def kernel_has_ring(monkeypatch):
    monkeypatch.delenv("LOOPGROUP_URING", raising=False)
    require_ring()


@pytest.fixture(params=["0", ""], ids=["off", "default"])
def either_way(request, monkeypatch):
    monkeypatch.setenv("LOOPGROUP_URING", request.param)


def test_the_ring_takes_large_batches_and_leaves_small_ones(kernel_has_ring):
    assert exchange_many_sizes(3) == [0]
    assert exchange_many_sizes(40)[0] > 200


def test_the_variable_turns_the_ring_off(monkeypatch):
    monkeypatch.setenv("LOOPGROUP_URING", "0")
    assert exchange_many_sizes(40) == []


def test_a_bad_setting_is_refused(monkeypatch):
    monkeypatch.setenv("LOOPGROUP_URING", "maybe")
    with pytest.raises(ValueError, match="LOOPGROUP_URING must be 0"):
        loopgroup.EventLoopGroup(1, selector="epoll")


def test_more_sockets_than_the_ring_holds(either_way):
    with echoes(300) as (loop, connections):
        exchange(loop, [peer for peer, _, _ in connections], [20_000] * 300)
        loop.execute(lambda: [channel.write_and_flush(b"all") for _, channel, _ in connections])
        assert {peer.recv(9) for peer, _, _ in connections} == {b"all"}


def test_writes_in_several_parts_keep_their_order(either_way):
    parts = [bytes([number]) * 3000 for number in range(5)]

    def send():
        for _, channel, _ in connections:
            for part in parts:
                channel.write(part)
            channel.flush()

    with echoes(40) as (loop, connections):
        loop.execute(send)
        assert {receive_exactly(peer, 15_000) for peer, _, _ in connections} == {b"".join(parts)}


def test_each_socket_in_a_batch_meets_only_its_own_fate(either_way):
    with echoes(60) as (loop, connections):
        talkers, leavers, resetters = connections[0::3], connections[1::3], connections[2::3]
        with parked(loop):
            for (talker, *_), (leaver, *_), (resetter, *_) in zip(
                talkers, leavers, resetters, strict=True
            ):
                talker.sendall(b"hello")
                leaver.shutdown(socket.SHUT_WR)
                resetter.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                resetter.close()
        assert {peer.recv(9) for peer, _, _ in talkers} == {b"hello"}
        assert {peer.recv(9) for peer, _, _ in leavers} == {b""}
        block_until(lambda: all(handler.errors for _, _, handler in resetters))
        assert {type(handler.errors[0]) for _, _, handler in resetters} == {ConnectionResetError}
        assert not any(handler.errors for _, _, handler in talkers + leavers)


def test_a_peer_that_does_not_read_holds_up_no_other_in_its_batch(either_way):
    bulk = random.Random(0).randbytes(8 * 2**20)

    def send():
        for index, (_, channel, _) in enumerate(connections):
            channel.write_and_flush(b"small" if index else bulk)

    with echoes(40) as (loop, connections):
        for _ in range(2):  # It is full the second time.
            loop.execute(send)
            assert {peer.recv(9) for peer, _, _ in connections[1:]} == {b"small"}
        assert receive_exactly(connections[0][0], 2 * len(bulk)) == 2 * bulk


@pytest.mark.parametrize("fault", ["setup", "enter", "half"])
@pytest.mark.needs("cc")
def test_what_the_ring_refuses_is_done_by_plain_calls(kernel_has_ring, tmp_path, fault):
    shim = compile_shim("flaky_ring.c", tmp_path)
    program = (
        "import ctypes, sys, test_ring; test_ring.exchange_many_sizes(80);"
        "print(ctypes.c_long.in_dll(ctypes.CDLL(sys.argv[1]), 'faults').value)"
    )
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {shim}"  # After a sanitizer's runtime.
    run = subprocess.run(
        [sys.executable, "-c", program, shim],
        env={**os.environ, "LD_PRELOAD": preloaded, "RING_FAULT": fault},
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert int(run.stdout) > 0
