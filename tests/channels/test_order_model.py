"""Files, encoders, start_tls, moves, relays and several threads, in any mix, keep their order.

Each step is asked for only after the one before it has been, though none is waited for. So the
peer must get exactly the steps' bytes, in that order.
"""

import asyncio
import contextlib
import io
import socket
import threading

import anyio
from channel_support import BIG, adding, in_thread, read_exactly, read_to_eof
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import BACKSTOP
from tls_support import TlsPeer, server_context

import loopgroup

steps = st.one_of(
    st.tuples(st.sampled_from(["write", "broadcast", "file"]), st.sampled_from([1, 900, 400_000])),
    st.tuples(st.sampled_from(["move", "start_tls", "flush"]), st.integers(0, 1)),
)
askers = st.sampled_from(["another thread", "its loop"])
plans = st.lists(st.tuples(askers, steps), max_size=10)


class Encoder(loopgroup.ChannelHandler):
    def write(self, ctx, message):
        ctx.write(message[:1])
        ctx.write(message[1:])


class Run:
    """The channel's first loop is held in one callback, which makes the steps of "its loop"."""

    def __init__(self, group, channel):
        self.group, self.channel, self.room = group, channel, loopgroup.ChannelGroup()
        self.room.add(channel)
        self.sections = [b""]  # In plaintext, and then in TLS.
        self.tasks = []

    def take(self, kind, value):
        data = BIG[len(self.sections[-1]) % 999 :][:value]
        if kind in ("write", "broadcast", "file"):
            self.sections[-1] += data
        if kind == "write":
            self.channel.write(data)
        elif kind == "broadcast":
            assert self.room.broadcast(data) == 1
        elif kind == "flush":
            self.channel.flush()
        elif kind == "file":
            self.begin(self.channel.messages().send_file(io.BytesIO(data)))
        elif kind == "move" and len(self.sections) == 1:  # A handshake would refuse it.
            self.begin(self.channel.move_to(self.group.loops[value]))
        elif kind == "start_tls" and len(self.sections) == 1:
            self.sections.append(b"")
            self.begin(self.channel.start_tls(server_context(), server_side=True))

    def begin(self, coroutine):
        """Run it up to its first wait, by which time it has asked."""
        loop = asyncio.get_running_loop()
        ready = loop.turn.callbacks.ready
        self.tasks.append(loop.create_task(coroutine))
        ready.pop().run()


def play(run, plan):
    """From the third loop, in turn with the first."""

    def on_first_loop():
        for asker, step in plan:
            if asker == "another thread":
                run.group.loops[2].submit(call_soon, run.take, *step).result().wait(BACKSTOP)
            else:
                run.take(*step)

    def call_soon(fn, *args):  # In a callback: a job's writes go where the job was submitted.
        def call():
            try:
                fn(*args)
            except BaseException as error:
                failures.append(error)
            is_done.set()

        is_done = threading.Event()
        asyncio.get_running_loop().call_soon(call)
        return is_done

    failures = []
    assert run.group.loops[0].submit(call_soon, on_first_loop).result().wait(BACKSTOP)
    assert failures == []


def listen(sock, sections):
    heard = [read_exactly(sock, len(sections[0]))]
    if len(sections) > 1:
        sock = TlsPeer(sock).shake_hands()
        heard.append(b"")
    heard[-1] += read_exactly(sock, len(sections[-1]) - len(heard[-1]))
    return heard, sock


async def outcome_of(task):
    await task


def test_whatever_is_asked_first_happens_first(make_group):
    group = make_group(3)

    @settings(max_examples=60, deadline=None)
    @given(plans, st.booleans(), st.booleans())
    @example([("another thread", ("move", 1)), ("another thread", ("write", 1))], False, False)
    @example([("its loop", ("file", 400_000)), ("its loop", ("start_tls", 0))], True, True)
    def check(plan, has_encoder, is_relayed):
        with contextlib.ExitStack() as stack:
            ours, theirs = socket.socketpair()
            if is_relayed:
                far, theirs_now = socket.socketpair()
                ends = [group.submit(group.register, s).result().stream() for s in (theirs, far)]
                relay, theirs = group.submit(loopgroup.relay, *ends), theirs_now
            stack.enter_context(theirs).settimeout(BACKSTOP)
            first, handlers = group.loops[0], [Encoder()] * has_encoder
            run = Run(group, first.submit(first.register, ours, adding(*handlers)).result())
            stack.callback(run.channel.abort)
            play(run, [*plan, ("its loop", ("flush", 0))])
            with in_thread(listen, theirs, run.sections) as heard:
                for task in run.tasks:
                    owner = first if task.get_loop() is loops[0] else group.loops[2]
                    owner.submit(outcome_of, task).result(BACKSTOP)
            run.channel.close()
            assert heard[0][0] == run.sections and read_to_eof(heard[0][1]) == b""
        if is_relayed:
            with contextlib.suppress(anyio.BrokenResourceError):
                relay.result(BACKSTOP)

    loops = [loop.submit(asyncio.get_running_loop).result() for loop in group.loops]
    check()
