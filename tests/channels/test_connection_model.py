"""The table of states, as a model of every kind of channel, against a slow, late or rude peer.

The table says which writes are accepted, and what is owed to whom. The test sees only what a
program and its peer can: every accepted byte arrives or someone is told, nothing reaches a
reader who has paused, a sender is held near its water mark, and nothing waits for ever.
"""

import asyncio
import contextlib
import queue
import select
import socket
import ssl
import threading
import time

import anyio
import pytest
from channel_support import BIG, reset
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import BACKSTOP
from tls_support import TlsPeer, client_context, server_context

import loopgroup
from loopgroup._socket.states import INPUT_MOVES, OUTPUT_MOVES, Event, Input, Output
from loopgroup.codecs import ByteToMessageDecoder

# The peer's kernel takes less than the third unread, and both kernels less than the last.
LARGEST = 600_000
sizes = st.sampled_from([1, 3000, 200_000, LARGEST])


class Peer:
    """Never blocks. It reads only when told to, and so is as slow as the rules make it."""

    def __init__(self, address, tls):
        self.sock = socket.socket()
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.sock.settimeout(BACKSTOP)
        self.sock.connect(address)
        self.tls = tls and TlsPeer(self.sock, tls).shake_hands()
        self.sock.setblocking(False)
        self.unsent, self.received = bytearray(), bytearray()
        self.owes_eof = self.send_failed = False
        self.ending = None

    def send(self, data):
        if self.tls and data:
            self.tls.session.write(data)
            data = self.tls.outgoing.read()
        self.unsent += data
        try:
            del self.unsent[: self.sock.send(self.unsent) if self.unsent else 0]
            if self.owes_eof and not self.unsent:
                self.owes_eof = False
                self.sock.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:  # The other end has closed. If that cost bytes, they will be missed.
            self.unsent.clear()
            self.read(1 << 30)
            # The failed call has used up the error, so reading now looks like an EOF.
            self.send_failed = True

    def send_eof(self):
        if self.tls:
            with contextlib.suppress(ssl.SSLError):
                self.tls.session.unwrap()
            self.unsent += self.tls.outgoing.read()
        self.owes_eof = True
        self.send(b"")

    def read(self, most):
        """Return whether it has ended."""
        while most > 0 and not self.ending:
            try:
                data = self.sock.recv(min(most, 65536))
            except BlockingIOError:
                break
            except OSError:
                self.ending = "reset"
                break
            most -= len(data)
            if not data:
                self.ending = "cut short" if self.tls else "clean"
            self.received += self.decrypt(data) if self.tls else data
        return self.ending is not None

    def decrypt(self, records):
        self.tls.incoming.write(records)
        plaintext = b""
        try:
            while chunk := self.tls.session.read(65536):
                plaintext += chunk
            self.ending = "clean"
        except ssl.SSLZeroReturnError:
            self.ending = "clean"
        except ssl.SSLWantReadError:
            pass
        return plaintext


class End:
    """Our end. Its loop adds to what it has seen, and the test reads that."""

    is_paused = False

    def __init__(self, group, arrivals):
        self.group, self.arrivals = group, arrivals
        self.chunks = []
        self.eof, self.closed = threading.Event(), threading.Event()

    def run(self, fn, *args):
        return self.group.loops[0].submit(fn, *args).result(BACKSTOP)

    def note(self, data):
        self.chunks.append(b"while paused!" if self.is_paused else data)

    def poll(self):
        pass


class PipelineEnd(End, loopgroup.ChannelHandler):
    def channel_active(self, ctx):
        self.channel = ctx.channel
        self.channel.allow_half_closure = True
        self.channel.close_future.add_done_callback(lambda _: self.closed.set())
        self.arrivals.put(self)

    def channel_read(self, ctx, data):
        self.note(data)

    def channel_input_shutdown(self, ctx):
        self.eof.set()

    def offer(self, data):
        self.channel.write_and_flush(data)
        return True

    def set_paused(self, is_paused):
        def set_on_loop():
            self.is_paused, self.channel.auto_read = is_paused, not is_paused

        self.run(set_on_loop)

    def end(self, how):
        getattr(self.channel, how)()


class StreamEnd(End):
    """Used from another loop, and nearly always under a deadline that may cancel the call."""

    async def serve(self, stream):
        self.stream, self.channel = stream, stream.channel
        self.arrivals.put(self)
        await self.channel.close_future
        self.closed.set()

    def briefly(self, call, *args):
        async def attempt():
            with anyio.move_on_after(0.001):
                return await call(*args) or True

        return self.group.loops[1].submit(attempt).result(BACKSTOP)

    def offer(self, data):
        try:
            is_accepted = self.briefly(self.stream.send, data)
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            return False
        assert self.channel.pending_bytes <= 1.01 * (64 * 1024 + LARGEST)
        return is_accepted

    def set_paused(self, is_paused):
        self.is_paused = is_paused

    def poll(self):
        try:
            if not self.is_paused and (data := self.briefly(self.stream.receive)):
                self.note(data)
        except anyio.EndOfStream:
            self.eof.set()
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            pass

    def end(self, how):
        if how == "close":
            closing = self.group.loops[1].submit(self.stream.aclose)
            closing.add_done_callback(lambda future: future.exception())
            self.group.loops[1].submit(int).result(BACKSTOP)
        else:
            getattr(self.channel, how)()


class ProtocolEnd(End, asyncio.Protocol):
    has_ended = False

    def connection_made(self, transport):
        self.transport = transport
        self.arrivals.put(self)

    def data_received(self, data):
        self.note(data)

    def eof_received(self):
        self.eof.set()
        return True

    def connection_lost(self, error):
        self.closed.set()

    def offer(self, data):
        return not self.has_ended and not self.run(self.transport.write, data)

    def set_paused(self, is_paused):
        def set_on_loop():
            self.is_paused = is_paused
            self.transport.pause_reading() if is_paused else self.transport.resume_reading()

        self.run(set_on_loop)

    def end(self, how):
        self.has_ended = True
        self.run(getattr(self.transport, "write_eof" if how == "shutdown_output" else how))


class BufferedEnd(ProtocolEnd, asyncio.BufferedProtocol):
    def get_buffer(self, size):
        self.buffer = bytearray(30_000)
        return self.buffer

    def buffer_updated(self, count):
        self.note(bytes(self.buffer[:count]))


class Pieces(ByteToMessageDecoder):
    def decode(self, ctx, buffer):
        piece = bytes(buffer[:30_000])
        del buffer[:30_000]
        return piece


# A precondition may depend only on the steps so far, never on timing.
def has_peer(model):
    return not model.was_reset


def peer_may_send(model):
    return not model.was_reset and not model.peer_has_finished


class Model(RuleBasedStateMachine):
    def __init__(self, address, tls, arrivals):
        super().__init__()
        self.peer = Peer(address, tls)
        self.end = arrivals.get(timeout=BACKSTOP)
        self.input, self.output = Input.OPEN, Output.OPEN
        self.accepted, self.sent_by_peer = bytearray(), bytearray()
        self.offered = 0
        self.was_reset = self.peer_has_finished = False

    def move(self, event):
        self.input = INPUT_MOVES.get((self.input, event), self.input)
        self.output = OUTPUT_MOVES.get((self.output, event), self.output)

    @initialize(size=st.sampled_from([LARGEST, 200_000, 0]))
    def begin_with_a_backlog(self, size):
        if size:
            self.write(size)

    @rule(size=sizes)
    def write(self, size):
        self.offered += size
        data = BIG[len(self.accepted) % 999 :][:size]
        if self.end.offer(data) and self.output is Output.OPEN:
            self.accepted += data

    @rule(is_paused=st.booleans())
    def pause(self, is_paused):
        self.end.set_paused(is_paused)

    @rule()
    def receive(self):
        self.end.poll()

    @rule(event=st.sampled_from([Event.SHUTDOWN, Event.CLOSE, Event.CLOSE, Event.ABORT]))
    def finish(self, event):
        self.end.end("shutdown_output" if event is Event.SHUTDOWN else event.name.lower())
        self.move(event)
        self.end.run(int)

    @precondition(has_peer)
    @rule(size=sizes)
    def peer_reads(self, size):
        self.peer.read(size)

    @precondition(peer_may_send)
    @rule(size=sizes)
    def peer_sends(self, size):
        if not self.peer.ending:
            data = BIG[len(self.sent_by_peer) % 997 :][:size]
            self.sent_by_peer += data
            self.peer.send(data)

    @precondition(peer_may_send)
    @rule()
    def peer_finishes(self):
        self.peer_has_finished = True
        if not self.peer.ending:
            self.peer.send_eof()
            self.move(Event.PEER_EOF)

    @precondition(lambda self: has_peer(self) and self.offered > LARGEST)
    @rule()
    def peer_resets(self):
        self.was_reset = True
        reset(self.peer.sock)
        self.move(Event.READ_FAILED)
        self.move(Event.SEND_FAILED)

    @invariant()
    def each_side_has_a_prefix_of_the_others(self):
        assert self.accepted.startswith(self.peer.received)
        assert self.sent_by_peer.startswith(b"".join(self.end.chunks))

    def wait_for(self, condition, pace=1 << 30):
        deadline = time.monotonic() + BACKSTOP
        while not condition():
            assert time.monotonic() < deadline, (self.input, self.output)
            self.end.poll()
            if self.was_reset or self.peer.ending:
                time.sleep(0.001)
            else:
                select.select([self.peer.sock], [], [], 0.001)
                self.peer.read(pace)
            if not self.was_reset:
                self.peer.send(b"")

    def teardown(self):
        try:
            self.settle_accounts()
        finally:
            self.end.end("abort")
            self.peer.sock.close()

    def settle_accounts(self):
        end, peer = self.end, self.peer
        end.set_paused(False)
        if self.input in (Input.OPEN, Input.EOF_HELD) and not self.was_reset:
            self.wait_for(lambda: sum(map(len, end.chunks)) >= len(self.sent_by_peer))
            assert b"".join(end.chunks) == self.sent_by_peer
            if self.input is Input.EOF_HELD:
                self.wait_for(end.eof.is_set)
        if self.output is Output.FINISHING:
            self.wait_for(lambda: peer.ending)
        self.finish(Event.CLOSE)
        # Slowly, so that our end closes while its kernel still holds some of the reply.
        self.wait_for(lambda: end.closed.wait(0.001), pace=32 * 1024)
        if peer_may_send(self):
            self.peer_sends(1)  # The late byte, which must not cost the peer its reply.
        if self.was_reset:
            return
        self.wait_for(lambda: peer.ending)
        self.move(Event.EMPTIED)
        if self.output is Output.CLOSED:
            assert len(peer.received) == len(self.accepted)
            assert peer.ending == "clean" or not self.accepted
        elif len(peer.received) < len(self.accepted):
            assert peer.ending != "clean" or peer.send_failed, "the peer took a part for the whole"
        self.each_side_has_a_prefix_of_the_others()


class Started(queue.Queue):
    started = queue.Queue.put


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("kind", ["pipeline", "stream", "messages", "protocol", "buffered"])
def test_every_accepted_byte_arrives_or_someone_is_told(make_group, kind, secure):
    group, arrivals, status = (
        make_group(chooser=lambda loops: lambda: loops[0]),
        Started(),
        Started(),
    )
    how = {
        "pipeline": {"initializer": lambda c: c.pipeline.add_last(PipelineEnd(group, arrivals))},
        "stream": {"handler": lambda stream: StreamEnd(group, arrivals).serve(stream)},
        "messages": {
            "handler": lambda stream: StreamEnd(group, arrivals).serve(stream),
            "initializer": lambda channel: channel.pipeline.add_last(Pieces()),
            "messages": True,
        },
        "buffered": {"protocol_factory": lambda: BufferedEnd(group, arrivals)},
        "protocol": {"protocol_factory": lambda: ProtocolEnd(group, arrivals)},
    }[kind]
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * 1024)
    ours, theirs = (server_context(), client_context()) if secure else (None, None)
    serving = group.submit(group.serve_socket, sock=listener, tls=ours, task_status=status, **how)
    address = status.get(timeout=BACKSTOP).address
    try:
        run_state_machine_as_test(
            lambda: Model(address, theirs, arrivals),
            settings=settings(max_examples=20, stateful_step_count=12, phases=["generate"]),
        )
    finally:
        group.shutdown_gracefully(0, 1)
    serving.result(BACKSTOP)


def test_every_state_can_be_reached_and_none_is_a_trap():
    for moves, start, ends in [
        (INPUT_MOVES, Input.OPEN, {Input.CLOSED}),
        (OUTPUT_MOVES, Output.OPEN, {Output.CLOSED, Output.ABORTED}),
    ]:
        states = set(type(start))
        assert {start, *moves.values()} == states
        assert {state for state, event in moves if event is Event.ABORT} == states - ends
        assert not ends & {state for state, _ in moves}
