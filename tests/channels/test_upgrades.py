"""start_tls and send_file, in each state that a channel can be in."""

import gzip
import io
import select
import ssl

import anyio
import pytest
from channel_support import BIG, adding, in_thread, is_cut_off, read_exactly, read_to_eof, settle
from support import until
from tls_support import TlsPeer, client_context, server_context

from loopgroup import ChannelHandler, PeerError
from loopgroup.codecs import (
    FixedLengthDecoder,
    FrameTooLongError,
    LengthFieldDecoder,
    LineDecoder,
    TextCodec,
)
from loopgroup.testing import ManualClock

pytestmark = pytest.mark.anyio


def start_tls(channel):
    return channel.start_tls(server_context(), server_side=True)


@pytest.mark.parametrize("when", ["pipelined", "before the call", "after it"])
async def test_a_hello_reaches_tls_whatever_decoders_were_in_its_way(loop, ours, theirs, when):
    def talk():
        assert theirs.recv(3) == b"go\n"
        if when == "after it":
            theirs.sendall(hello)
        peer.shake_hands().sendall(b"secret\n")
        return peer.recv(9)

    lines = (await loop.register(ours, adding(LineDecoder(20), TextCodec()))).messages()
    peer = TlsPeer(theirs)
    hello = peer.hello()
    theirs.sendall(b"STARTTLS\n" + hello * (when == "pipelined"))
    assert await lines.receive() == "STARTTLS"
    theirs.sendall(hello * (when == "before the call"))
    settle(loop)
    lines.channel.write("go\n")
    with in_thread(talk) as heard:
        await start_tls(lines.channel)
        await lines.send(await lines.receive())
    assert heard == [b"secret"]


@pytest.mark.parametrize("body", [b"\1" * 0x1603, b"\1\2\0\1\0\1\2\3".ljust(0x1603, b"\3")])
async def test_a_frame_that_starts_as_a_hello_does_is_decoded(loop, ours, theirs, body):
    frames = (await loop.register(ours, adding(LengthFieldDecoder(9999, width=2)))).messages()
    theirs.sendall(b"\0\1a\x16\3" + body + b"\0\1b")
    await until(lambda: settle(loop) or not waiting(ours))
    assert await loop.run(lambda: frames.channel.is_reading)
    assert [(await frames.receive())[2:] for _ in range(3)] == [b"a", body, b"b"]


def waiting(sock):
    return select.select([sock], [], [], 0)[0]


@pytest.mark.parametrize("until_when", ["a receive", "a second has passed"])
async def test_a_failure_to_decode_waits_only_so_long_for_start_tls(make_group, pair, until_when):
    clock = ManualClock()
    async with make_group(1, clock=clock) as group:
        frames = (await group.register(pair[0], adding(LengthFieldDecoder(9, width=2)))).messages()
        pair[1].sendall(b"\0\1a\x16\3")
        assert await frames.receive() == b"\0\1a"
        await clock.advance(0.9)
        assert frames.channel.is_open
        if until_when != "a receive":
            await clock.advance(0.2)
            assert not frames.channel.is_open
        with pytest.raises(FrameTooLongError):
            await frames.receive()


async def test_a_hello_reaches_tls_through_a_text_codec_behind_a_decoder(loop, ours, theirs):
    lines = (await loop.register(ours, adding(LineDecoder(9999), TextCodec()))).messages()
    context = client_context()
    context.set_alpn_protocols(["\n", "a\nb"])  # So that there are lines in it.
    peer = TlsPeer(theirs, context)
    theirs.sendall(b"STARTTLS\n" + peer.hello())
    assert await lines.receive() == "STARTTLS"
    with in_thread(lambda: peer.shake_hands().sendall(b"secret\n")):
        await start_tls(lines.channel)
        assert await lines.receive() == "secret"


@pytest.mark.parametrize("behind", [b"RSET\n", b"half a line"])
@pytest.mark.parametrize("framed", [False, True])
async def test_plaintext_behind_the_command_is_never_received(loop, ours, theirs, behind, framed):
    channel = await loop.register(ours, adding(*[LineDecoder(99)] * framed))
    theirs.sendall(b"STARTTLS\n" + behind)
    assert (await channel.stream().receive(9)).startswith(b"STARTTLS")
    with pytest.raises(PeerError):
        await start_tls(channel)
    with pytest.raises((PeerError, anyio.BrokenResourceError)):
        await channel.stream().receive()


async def test_cancelling_start_tls_closes_the_channel(loop, ours, theirs):
    channel = await loop.register(ours)
    with anyio.move_on_after(0.001):
        await start_tls(channel)
    await until(channel.close_future.done)
    assert is_cut_off(theirs)
    with pytest.raises(anyio.ClosedResourceError):
        await start_tls(channel)


async def test_start_tls_refuses_a_client_that_would_verify_no_name(loop, ours):
    channel = await loop.register(ours)
    with pytest.raises(ValueError, match="server_hostname"):
        await channel.start_tls(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), server_side=False)
    assert channel.is_open


class Counting(ChannelHandler):
    seen = 0

    def write(self, ctx, message):
        self.seen += len(message)
        ctx.write(message)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(BIG)
    return tmp_path / "file"


@pytest.mark.parametrize("way", ["kernel", "memory", "gzip", "handler", "tls"])
async def test_a_file_keeps_its_place_in_flat_memory(loop, ours, theirs, path, way):
    counting, peer = Counting(), theirs
    stream = (await loop.register(ours, adding(*[counting] * (way == "handler")))).stream()
    channel = stream.channel
    if way == "tls":
        peer = TlsPeer(theirs)
        with in_thread(peer.shake_hands):
            await start_tls(channel)
    if way == "gzip":
        path.write_bytes(gzip.compress(BIG, 0))
    opener = {"memory": lambda *_: io.BytesIO(BIG), "gzip": gzip.open}.get(way, open)
    with opener(path, "rb") as file:
        channel.write(b"before")
        sending = loop.submit(stream.send_file, file, 5, len(BIG) - 6)
        assert read_exactly(peer, 7) == b"before" + BIG[5:6]
        channel.write_and_flush(b"after")
        channel.close()
        settle(loop)
        assert channel.pending_bytes < 400_000
        assert read_to_eof(peer) == BIG[6:-1] + b"after"
        assert await sending == len(BIG) - 6 and file.tell() == len(BIG) - 1
    assert counting.seen == (len(BIG) + 5) * (way == "handler")


@pytest.mark.parametrize("has_begun", [False, True])
@pytest.mark.parametrize("handled", [False, True])
async def test_a_cancelled_file_was_not_begun_or_else_aborts(
    loop, ours, theirs, path, has_begun, handled
):
    stream = (await loop.register(ours, adding(*[Counting()] * handled))).stream()
    earlier = b"" if has_begun else BIG
    await stream.send(earlier)
    with path.open("rb") as file:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(stream.send_file, file)
            await anyio.wait_all_tasks_blocked()
            settle(loop)
            tasks.cancel_scope.cancel()
    stream.channel.close()
    if has_begun:
        with pytest.raises(ConnectionResetError):
            read_to_eof(theirs)
    else:
        assert read_to_eof(theirs) == earlier


async def test_a_file_that_cannot_be_read_is_the_senders_error(loop, ours, theirs, path):
    stream = (await loop.register(ours)).stream()
    with path.open("ab") as file, pytest.raises(OSError):
        await stream.send_file(file)
    with path.open() as file, pytest.raises(TypeError, match="binary"):
        await stream.send_file(file)
    assert await stream.send_file(io.BytesIO(b"ok"), count=99) == 2
    assert theirs.recv(9) == b"ok"


@pytest.mark.parametrize("command", [b"\x16", b"\x16\x03"])
async def test_a_command_that_a_handler_took_is_no_part_of_the_hello(loop, ours, theirs, command):
    class Pause(ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.channel.auto_read = False
            ctx.write_and_flush(b"go")

    channel = await loop.register(ours, adding(FixedLengthDecoder(len(command)), Pause()))
    theirs.sendall(command)
    assert theirs.recv(2) == b"go"
    with in_thread(TlsPeer(theirs).shake_hands):
        await start_tls(channel)


async def test_the_wait_for_start_tls_moves_with_its_channel(make_group, loop, theirs, ours):
    clock = ManualClock()
    stream = (await loop.register(ours, adding(LineDecoder(9)))).messages()
    theirs.sendall(b"go\n" + TlsPeer(theirs).hello())
    await until(lambda: not loop.submit(getattr, stream.channel, "is_reading").result())
    with make_group(1, clock=clock) as other:
        await stream.channel.move_to(other.loops[0])
        await clock.advance(10)
        assert not stream.channel.is_open
    assert await stream.receive() == b"go"
    with pytest.raises(FrameTooLongError):
        await stream.receive()
