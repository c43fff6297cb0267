"""The compiled code keeps nothing."""

import asyncio
import gc
import socket
import sys

import psutil
import pytest
from support import BACKSTOP

import loopgroup

PAIRS = 100


class Player(loopgroup.ChannelHandler):
    def __init__(self, score):
        self.score = score

    def channel_read(self, ctx, message):
        self.score.left -= 1
        if self.score.left >= PAIRS:
            ctx.write_and_flush(self.score.ball if self.score.left % 2 else message)
        elif not self.score.left:
            self.score.finished.set_result(None)


@pytest.mark.native
def test_a_million_messages_leak_no_references_and_no_memory():
    class Score:
        ball = bytes(100)

    async def rally(messages):
        score.left, score.finished = messages, asyncio.get_running_loop().create_future()
        for channel in channels[::2]:
            channel.write_and_flush(score.ball)
        await score.finished
        gc.collect()
        references = [sys.getrefcount(each) for each in (score.ball, *socks, *channels)]
        return references, sys.getallocatedblocks(), psutil.Process().memory_info().rss

    score, socks = Score(), [sock for _ in range(PAIRS) for sock in socket.socketpair()]
    with loopgroup.EventLoopGroup(1, selector="epoll") as group:
        join = lambda channel: channel.pipeline.add_last(Player(score))  # noqa: E731
        channels = [group.submit(group.register, sock, join).result(BACKSTOP) for sock in socks]
        before = group.submit(rally, 50_000).result()
        after = group.submit(rally, 1_000_000).result()
    assert after[0] == before[0]
    assert after[1] - before[1] < 1000
    assert after[2] - before[2] < 8 * 2**20
