import io

import pytest
from google.protobuf import proto
from google.protobuf.wrappers_pb2 import BytesValue
from hypothesis import given
from hypothesis import strategies as st
from support import echo, serving
from tool_support import dial

import loopgroup
from loopgroup.codecs import CorruptFrameError, FrameTooLongError, VarintDecoder, VarintEncoder
from loopgroup.testing import EmbeddedChannel

# Their messages lie on both sides of each change in the length's width.
SIZES = [0, 1, 125, 126, 16_380, 16_381, 2**21 - 5, 2**21 - 4]


def delimited(messages):
    output = io.BytesIO()
    for message in messages:
        proto.serialize_length_prefixed(message, output)
    return output.getvalue()


@pytest.mark.anyio
async def test_protobuf_reads_what_we_write_and_we_what_it_writes(group):
    def initializer(channel):
        channel.pipeline.add_last(VarintDecoder(2**21), VarintEncoder())

    async with serving(group.serve_tcp, echo, initializer=initializer, messages=True) as server:
        with dial(server.port) as sock, sock.makefile("rb") as replies:
            for size in SIZES:
                sent = delimited([BytesValue(value=b"\x80" * size)])
                sock.sendall(sent)
                reply = io.BytesIO(replies.read(len(sent)))
                assert len(proto.parse_length_prefixed(BytesValue, reply).value) == size


@given(st.lists(st.integers(0, 300), max_size=5), st.integers(1, 7))
def test_frames_are_the_same_however_they_are_split(sizes, step):
    messages = [BytesValue(value=b"\xff" * size) for size in sizes]
    data, channel = delimited(messages), EmbeddedChannel(VarintDecoder(400))
    channel.write_inbound(*(data[start : start + step] for start in range(0, len(data), step)))
    assert list(iter(channel.read_inbound, None)) == [m.SerializeToString() for m in messages]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\x81\x01", FrameTooLongError),
        (b"\xff\xff\xff\xff\x7f", FrameTooLongError),
        (b"\x80" * 5, CorruptFrameError),
    ],
)
def test_a_bad_length_is_refused_before_its_frame_arrives(data, error):
    with pytest.raises(error):
        EmbeddedChannel(VarintDecoder(128)).write_inbound(*(bytes([byte]) for byte in data))


def test_an_oversized_frame_is_skipped_if_its_error_is_kept():
    class Keep(loopgroup.ChannelHandler):
        def exception_caught(self, ctx, exception):
            ctx.fire_channel_read(type(exception))

    channel = EmbeddedChannel(VarintDecoder(2), Keep())
    channel.write_inbound(b"\4a", b"bc", b"d\2ok")
    assert list(iter(channel.read_inbound, None)) == [FrameTooLongError, b"ok"]
