"""Any mix of calls, none waited for, delivers each byte once and closes each socket once."""

import socket

import anyio
from channel_support import BIG, Recorder, adding, in_thread, read_to_eof
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    Bundle,
    RuleBasedStateMachine,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import BACKSTOP

import loopgroup

loop_indexes = st.integers(0, 1)
while_running = precondition(lambda self: self.is_running)


class CountedSocket(socket.socket):
    closes = 0

    def _real_close(self):
        self.closes += self.fileno() >= 0
        super()._real_close()


class Link:
    def __init__(self, loop):
        ours, self.theirs = socket.socketpair()
        self.ours = CountedSocket(fileno=ours.detach())
        self.theirs.settimeout(BACKSTOP)
        self.recorder = Recorder()
        self.channel = loop.submit(loop.register, self.ours, adding(self.recorder)).result()
        self.reader = in_thread(read_to_eof, self.theirs)
        self.received = self.reader.__enter__()
        self.written = self.sent_by_peer = b""
        self.is_open = True


class Channels(RuleBasedStateMachine):
    links = Bundle("links")

    def __init__(self, group):
        super().__init__()
        self.group, self.is_running = group, True
        self.all_links, self.moves = [], []

    @while_running
    @rule(target=links, index=loop_indexes)
    def register(self, index):
        self.all_links.append(Link(self.group.loops[index]))
        return self.all_links[-1]

    @rule(link=links, size=st.sampled_from([1, 1000, 300_000]))
    def write(self, link, size):
        data = BIG[len(link.written) % 999 :][:size]
        link.channel.write_and_flush(data)
        if link.is_open and self.is_running:
            link.written += data

    @while_running
    @rule(link=links)
    def peer_sends(self, link):
        if link.is_open:
            data = b"%d," % len(link.sent_by_peer)
            link.theirs.sendall(data)
            link.sent_by_peer += data

    @while_running
    @rule(link=links, index=loop_indexes, mover=loop_indexes)
    def move(self, link, index, mover):
        self.moves.append(
            self.group.loops[mover].submit(link.channel.move_to, self.group.loops[index])
        )

    @rule(link=links)
    def close(self, link):
        link.channel.close()
        link.is_open = False

    @while_running
    @rule(index=loop_indexes)
    def rebuild_selector(self, index):
        self.group.loops[index].rebuild_selector()

    @precondition(lambda self: self.moves)
    @rule()
    def shut_down(self):
        self.group.shutdown()
        self.is_running = False

    def teardown(self):
        self.group.shutdown()
        for move in self.moves:
            error = move.exception()
            assert isinstance(error, anyio.ClosedResourceError | None), error
        for link in self.all_links:
            link.reader.__exit__(None, None, None)
            link.theirs.close()
        for link in self.all_links:
            names = link.recorder.names
            assert link.received == [link.written]
            assert link.sent_by_peer.startswith(b"".join(link.recorder.given("channel_read")))
            assert link.ours.closes == names.count("handler_removed") == 1
            assert names.count("channel_registered") == names.count("channel_unregistered")
            assert link.channel.close_future.done() and link.channel.pending_bytes == 0


def test_any_mix_of_channel_calls(selector):
    run_state_machine_as_test(
        lambda: Channels(loopgroup.EventLoopGroup(2, selector=selector, max_sleep=None)),
        settings=settings(max_examples=25, stateful_step_count=30),
    )
