import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loopgroup import ChannelHandler, PeerError
from loopgroup.codecs import (
    ByteToMessageDecoder,
    CorruptFrameError,
    DelimiterDecoder,
    FixedLengthDecoder,
    FrameTooLongError,
    LengthFieldDecoder,
    LengthFieldEncoder,
    LineDecoder,
    TextCodec,
)
from loopgroup.testing import EmbeddedChannel


class KeepErrors(ChannelHandler):
    def exception_caught(self, ctx, exception):
        ctx.fire_channel_read(type(exception))


def decoded(handlers, *chunks):
    channel = EmbeddedChannel(*handlers, KeepErrors())
    channel.write_inbound(*chunks)
    channel.finish()
    return list(iter(channel.read_inbound, None))


def split(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in itertools.pairwise(edges)]


def made_of(alphabet):
    return st.lists(st.sampled_from(list(alphabet)), max_size=40).map(bytes)


cuts = st.lists(st.integers(0, 40), max_size=20)


@pytest.mark.parametrize(
    ("offset", "width", "adjustment", "strip", "byteorder", "wire", "frame"),
    [
        (0, 1, 0, 0, "big", "02 61 62", "02 61 62"),
        (0, 4, 0, 4, "big", "00 00 00 01 68", "68"),
        (0, 1, -1, 1, "big", "03 78 79", "78 79"),
        (1, 2, 0, 1, "big", "07 00 01 FF", "00 01 FF"),
        (0, 1, 2, 1, "big", "01 6F C1 C2", "6F C1 C2"),
        (2, 2, -4, 4, "little", "AA BB 06 00 10 20", "10 20"),
        (1, 3, 1, 5, "big", "09 00 00 00 80", ""),
    ],
)
def test_nettys_length_field_examples(offset, width, adjustment, strip, byteorder, wire, frame):
    decoder = LengthFieldDecoder(
        64, offset=offset, width=width, adjustment=adjustment, strip=strip, byteorder=byteorder
    )
    assert decoded([decoder], bytes.fromhex(wire) * 2) == [bytes.fromhex(frame)] * 2


@settings(max_examples=60)
@given(made_of(b"ab\r\n"), cuts)
def test_any_split_gives_the_same_lines(data, cuts):
    *lines, rest = [line.removesuffix(b"\r") for line in data.split(b"\n")]
    expected = [line if len(line) <= 3 else FrameTooLongError for line in lines]
    expected += [FrameTooLongError] * (len(rest) > 3)
    assert decoded([LineDecoder(3)], *split(data, cuts)) == expected


@pytest.mark.parametrize(
    ("make", "alphabet"),
    [
        (lambda: DelimiterDecoder(b"aab", 4), b"ab"),
        (lambda: FixedLengthDecoder(3), b"abc"),
        (lambda: LengthFieldDecoder(6, offset=1, width=1, adjustment=-1, strip=3), range(8)),
    ],
)
@settings(max_examples=60)
@given(data=st.data(), cuts=cuts)
def test_any_split_gives_the_same_frames(make, alphabet, data, cuts):
    wire = data.draw(made_of(alphabet))
    assert decoded([make()], *split(wire, cuts)) == decoded([make()], wire)


@settings(max_examples=40)
@given(st.lists(st.text(max_size=5)), st.sampled_from([1, 2, 3, 4, 8]), cuts)
def test_text_survives_framing_and_any_split(texts, width, cuts):
    sender = EmbeddedChannel(LengthFieldEncoder(width), TextCodec())
    sender.write_outbound(*texts)
    sender.finish()
    wire = b"".join(iter(sender.read_outbound, None))
    framed = [LengthFieldDecoder(99, width=width, strip=width), TextCodec()]
    assert decoded(framed, *split(wire, cuts)) == texts
    bare = "".join(texts)
    assert "".join(decoded([TextCodec()], *split(bare.encode(), cuts))) == bare


@pytest.mark.parametrize(
    ("make", "wire"),
    [
        (lambda: [LineDecoder(3)], b"abcd"),
        (lambda: [DelimiterDecoder(b"--", 3)], b"abc-d"),
        (lambda: [LengthFieldDecoder(99)], b"\xff\xff\xff\xff"),
        (lambda: [LengthFieldDecoder(99, width=8)], b"\xff" * 8),
        (lambda: [LineDecoder(3), TextCodec()], b"\xc3\n"),
    ],
)
def test_a_bad_frame_is_refused_at_the_byte_that_shows_it(make, wire):
    channel = EmbeddedChannel(*make())
    channel.write_inbound(wire[:-1])
    with pytest.raises(PeerError):
        channel.write_inbound(wire[-1:])
    assert not channel.is_open


def test_nettys_traps():
    assert decoded([LineDecoder(3)], b"abc\r", b"\n") == [b"abc"]
    skipping = decoded([DelimiterDecoder(b"--", 2)], b"long-", b"-ok--")
    assert skipping == [FrameTooLongError, b"ok"]
    stripping = decoded([LengthFieldDecoder(9, width=1, strip=2)], b"\x00\x02ab")
    assert stripping == [CorruptFrameError, b"b"]
    together = decoded([LengthFieldDecoder(3, width=1, strip=1)], b"\x04long\x02ok")
    assert together == [FrameTooLongError, b"ok"]


class CountingBuffer(bytearray):
    looked_at = 0

    def find(self, what, start=0):
        self.looked_at += len(self) - start
        return super().find(what, start)

    def __getitem__(self, index):
        part = super().__getitem__(index)
        self.looked_at += 1 if isinstance(part, int) else len(part)
        return part


@pytest.mark.parametrize(
    ("decoder", "wire"),
    [
        (LineDecoder(9000), b"\r" * 5000 + b"\n"),
        (DelimiterDecoder(b"aab", 9000), b"a" * 5000 + b"b"),
        (FixedLengthDecoder(5000), bytes(5000)),
        (LengthFieldDecoder(9000), (5000).to_bytes(4) + bytes(5000)),
    ],
    ids=["line", "delimiter", "fixed", "length field"],
)
def test_a_frame_that_comes_a_byte_at_a_time_takes_linear_work(decoder, wire):
    buffer = CountingBuffer()
    for byte in wire:
        buffer.append(byte)
        frame = decoder.decode(None, buffer)
    assert len(frame) > 4990
    assert buffer.looked_at < 10 * len(wire)


def test_a_decoder_that_removes_itself_passes_its_frame_then_the_rest():
    class Header(LineDecoder):
        def decode(self, ctx, buffer):
            ctx.pipeline.remove(self)
            return super().decode(ctx, buffer)

    assert decoded([Header(9)], b"head\nra\nw", b"more") == [b"head", b"ra\nw", b"more"]


def test_input_that_arrives_during_decoding_keeps_its_order():
    class Reenter(ChannelHandler):
        def handler_added(self, ctx):
            self.ctx = ctx

    class Trigger(ChannelHandler):
        def channel_read(self, ctx, message):
            if message == b"a":
                first.ctx.fire_channel_read(b"c")
            ctx.fire_channel_read(message)

    first = Reenter()
    assert decoded([first, FixedLengthDecoder(1), Trigger()], b"ab") == [b"a", b"b", b"c"]


def test_with_auto_read_off_a_decoder_asks_only_until_it_has_a_frame():
    channel = EmbeddedChannel(LineDecoder(9))
    channel.auto_read = False
    assert not channel.write_inbound(b"a", b"b\n", b"c\n")
    channel.read()
    assert [channel.read_inbound(), channel.read_inbound()] == [b"ab", None]
    channel.finish()


def test_frames_behind_a_close_are_not_taken_for_an_oversized_one():
    class Quit(ChannelHandler):
        def channel_read(self, ctx, message):
            ctx.fire_channel_read(message)
            ctx.close()

    assert decoded([LineDecoder(4), Quit()], b"quit\n" + b"more\n" * 9) == [b"quit"]


def test_a_decoder_of_your_own_is_bounded_and_must_consume():
    class Own(ByteToMessageDecoder):
        max_buffered = 4

        def decode(self, ctx, buffer):
            return "frame" if buffer == b"!" else None

    assert decoded([Own()], b"1234") == []
    assert decoded([Own()], b"12345") == [FrameTooLongError]
    assert decoded([Own()], b"!") == [RuntimeError]


def test_a_message_too_long_for_its_length_field_is_refused():
    with pytest.raises(ValueError, match="wider"):
        EmbeddedChannel(LengthFieldEncoder(1)).write_outbound(bytes(256))
