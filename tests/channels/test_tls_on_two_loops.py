"""Loops that have many TLS records to work through take turns, but never wait long for one."""

import contextlib
import threading

from support import BACKSTOP, parked, tcp_pair
from tls_support import TlsPeer, server_context

import loopgroup

PEERS = 12


class Answering(loopgroup.ChannelHandler):
    def __init__(self, blocked, released):
        self.blocked, self.released = blocked, released

    def channel_read(self, ctx, message):
        if message == b"block":
            self.blocked.set()
            self.released.wait(6 * BACKSTOP)
        ctx.write_and_flush(message)


def send_together(loop, peers, message):
    with parked(loop):
        for peer in peers:
            peer.sendall(message)


def test_a_loop_that_blocks_in_its_batch_does_not_hold_up_another(make_group):
    blocked, released = threading.Event(), threading.Event()

    async def secure(sock):
        channel = await loopgroup.current_loop().register(sock)
        channel.auto_read = False
        await channel.start_tls(server_context(), server_side=True)
        channel.pipeline.add_last(Answering(blocked, released))
        channel.auto_read = True

    def connect(loop):
        ours, theirs = tcp_pair()
        secured = loop.submit(secure, ours)
        peer = TlsPeer(stack.enter_context(theirs)).shake_hands()
        secured.result(BACKSTOP)
        return peer

    with make_group(2) as group, contextlib.ExitStack() as stack:
        stack.callback(released.set)
        stuck, free = ([connect(loop) for _ in range(PEERS)] for loop in group.loops)
        send_together(group.loops[0], stuck, b"block")
        assert blocked.wait(BACKSTOP)
        for _ in range(3):
            send_together(group.loops[1], free, b"hello")
            assert [peer.recv(5) for peer in free] == [b"hello"] * PEERS
        released.set()
        assert [peer.recv(5) for peer in stuck] == [b"block"] * PEERS
