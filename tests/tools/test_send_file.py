"""The kinds of file that `send_file` takes, and what else may happen while it sends one."""

import io
import os
import socket
import tempfile

import anyio
import pytest
import trio
from support import BACKSTOP
from tool_support import BLOCK, digest, read_to_eof, settle

from loopgroup import ChannelHandler
from loopgroup.codecs import TextCodec

pytestmark = pytest.mark.anyio


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_bytes(BLOCK)
    return tmp_path / "file"


@pytest.fixture(params=["straight", "through an encoder"])
def channel_and_peer(request, loop):
    def initializer(channel):
        if request.param != "straight":
            channel.pipeline.add_last(TextCodec())

    ours, theirs = socket.socketpair()  # It holds far less than a BLOCK.
    with theirs:
        theirs.settimeout(BACKSTOP)
        yield loop.submit(loop.register, ours, initializer).result(), theirs


async def test_async_files_and_ranges_past_the_end(channel_and_peer, path, host):
    channel, peer = channel_and_peer
    opening = (trio if host == "trio" else anyio).open_file(path, "rb")
    async with await opening as file, channel.stream() as stream:
        assert await stream.send_file(file, 1, 2) == 2
        assert await stream.send_file(file, len(BLOCK) - 3, 99) == 3
        assert await stream.send_file(file, len(BLOCK) + 1) == 0
    assert read_to_eof(peer) == BLOCK[1:3] + BLOCK[-3:]


class Pong(ChannelHandler):
    def channel_read(self, ctx, message):
        ctx.write_and_flush(b"pong")


async def test_a_handlers_answer_and_other_messages_wait_behind_it(channel_and_peer, loop, path):
    channel, peer = channel_and_peer
    messages = channel.messages()
    await loop.run(lambda: channel.pipeline.add_last(Pong()))
    with path.open("rb") as file, peer.makefile("rb") as reader:
        sending = loop.submit(messages.send_file, file)
        first = peer.recv(1)
        peer.sendall(b"ping")
        settle(loop)
        later = [loop.submit(messages.send_file, io.BytesIO(b"file"))]
        later.append(loop.submit(messages.send, b"last"))
        settle(loop)
        assert digest(first + reader.read(len(BLOCK) - 1)) == digest(BLOCK)
        assert reader.read(12) == b"pongfilelast"
        assert [await each for each in (sending, *later)] == [len(BLOCK), 4, None]


async def test_pipes_and_text_are_refused_and_nothing_is_lost(channel_and_peer):
    channel, peer = channel_and_peer
    reading, writing = os.pipe()
    os.write(writing, b"kept")
    os.close(writing)
    async with channel.stream() as stream:
        with open(reading, "rb") as pipe, tempfile.NamedTemporaryFile("w+") as text:
            with pytest.raises(io.UnsupportedOperation, match="worker thread"):
                await stream.send_file(pipe)
            with pytest.raises(TypeError, match="binary mode"):
                await stream.send_file(text)
            await stream.send(pipe.read())
    assert read_to_eof(peer) == b"kept"


async def test_a_file_that_shrinks_gives_a_smaller_count(channel_and_peer, loop, path):
    channel, peer = channel_and_peer
    with path.open("rb") as file:
        sending = loop.submit(channel.stream().send_file, file, 0, len(BLOCK))
        first = peer.recv(1)
        os.truncate(path, len(BLOCK) - 9)
        channel.close()
        assert digest(first + read_to_eof(peer)) == digest(BLOCK[:-9])
        assert await sending == len(BLOCK) - 9


async def test_closing_the_file_fails_the_send_and_sends_no_other_file(
    channel_and_peer, loop, path
):
    channel, peer = channel_and_peer
    with path.open("rb") as file:
        sending = loop.submit(channel.stream().send_file, file)
        first, number = peer.recv(1), file.fileno()
        settle(loop)
    with tempfile.TemporaryFile() as other:
        assert other.fileno() == number
        other.truncate(len(BLOCK))
        channel.close()
        assert BLOCK.startswith(first + read_to_eof(peer))
        with pytest.raises(ValueError, match="closed file"):
            await sending
