"""Handlers that turn a stream of bytes into messages, and messages back into bytes.

A decoder holds one channel's state, so make it inside the initializer. An oversized frame
raises `FrameTooLongError` as soon as that is known. That ends the connection, unless a
later handler keeps the exception: then the frame is skipped, and decoding goes on.
"""

from __future__ import annotations

import codecs as _text
import itertools
from typing import Any, Literal

from ._checks import require_count
from ._errors import CorruptFrameError, FrameTooLongError, logger
from ._pipeline.context import HandlerContext
from ._pipeline.handler import ChannelHandler

__all__ = [
    "ByteToMessageDecoder",
    "CorruptFrameError",
    "DelimiterDecoder",
    "FixedLengthDecoder",
    "FrameTooLongError",
    "LengthFieldDecoder",
    "LengthFieldEncoder",
    "LineDecoder",
    "TextCodec",
    "VarintDecoder",
    "VarintEncoder",
]

_LONGEST_VARINT = 5  # Enough for protobuf, whose messages are under 2 GiB.


class ByteToMessageDecoder(ChannelHandler):
    """Collects bytes for `decode()`.

    It makes no frame while reading is paused. An unfinished frame is dropped when the channel ends,
    and passed on raw if the decoder is removed.
    """

    sharable = False

    max_buffered = 16 * 1024 * 1024
    """If `decode()` leaves more bytes than this, the connection is closed."""

    # The channel's loop only. Defaults, so that a subclass need not call __init__.
    __buffer: bytearray | None = None
    __is_decoding = False
    __arrived_meanwhile: tuple[Any, ...] = ()

    def decode(self, ctx: HandlerContext, buffer: bytearray) -> object | None:
        """Delete one frame from the front of `buffer` and return it, or None if it is unfinished.

        It is called again for as long as it consumes bytes.
        """
        raise NotImplementedError(f"{type(self).__name__} must define decode(ctx, buffer)")

    def take_buffered(self) -> bytes:
        """Give up the bytes that no frame has used. `start_tls` and `detach` ask for them."""
        rest, self.__buffer = self.__buffer, None
        return bytes(rest or b"")

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        if type(message) is not bytes and not isinstance(message, bytes | bytearray | memoryview):
            return ctx.fire_channel_read(message)
        if self.__is_decoding:
            self.__arrived_meanwhile += (message,)
            return
        if self.__buffer is None:
            self.__buffer = bytearray()
        buffer = self.__buffer
        buffer += message
        self.__is_decoding = True
        try:
            needs_more = self.__decode_all(ctx, buffer)
        finally:
            self.__is_decoding = False
        if ctx.is_removed:
            self.__pass_on_the_rest(ctx)
        elif needs_more and len(buffer) > self.max_buffered:
            buffer.clear()
            ctx.fire_exception_caught(
                FrameTooLongError(f"no frame within {self.max_buffered} bytes (max_buffered)")
            )
            ctx.close()  # There is no telling where the next frame starts.

    def __decode_all(self, ctx: HandlerContext, buffer: bytearray) -> bool:
        """Return whether it stopped for want of bytes."""
        while buffer and not ctx.is_removed and ctx.claim_read(buffer):
            size = len(buffer)
            frame = self.__next_frame(ctx, buffer)
            if frame is None:
                ctx.renew_read()
            else:
                ctx.fire_channel_read(frame)
            if self.__arrived_meanwhile:
                buffer += b"".join(self.__arrived_meanwhile)
                self.__arrived_meanwhile = ()
            elif frame is None and len(buffer) == size:
                return ctx.channel.is_open
        return False

    def __next_frame(self, ctx: HandlerContext, buffer: bytearray) -> object | None:
        size = len(buffer)
        try:
            frame = self.decode(ctx, buffer)
            if frame is not None and len(buffer) == size:
                raise RuntimeError(
                    f"{type(self).__name__}.decode() returned a frame and left its "
                    "bytes: remove them with `del buffer[:size]`"
                )
        except Exception as error:
            self.exception_caught(ctx, error)
            return None
        return frame

    def handler_removed(self, ctx: HandlerContext) -> None:
        if not self.__is_decoding:
            self.__pass_on_the_rest(ctx)

    def __pass_on_the_rest(self, ctx: HandlerContext) -> None:
        if not self.__buffer:
            return
        if not ctx.channel.is_open:
            rest = self.take_buffered()
            logger.debug("%r closed with %d bytes of a frame unfinished", ctx.channel, len(rest))
        elif ctx.claim_read():
            ctx.fire_channel_read(self.take_buffered())
            ctx.fire_channel_read_complete()


class DelimiterDecoder(ByteToMessageDecoder):
    """Frames that end in `delimiter`, which is stripped and is not counted in `max_length`."""

    def __init__(self, delimiter: bytes, max_length: int) -> None:
        if not isinstance(delimiter, bytes) or not delimiter:
            raise ValueError(f"delimiter must be one or more bytes, not {delimiter!r}")
        require_count(max_length, "max_length")
        self._delimiter = delimiter
        self._max_length = max_length
        self.max_buffered = max_length + len(delimiter) + 1
        # The channel's loop only.
        self._searched = 0  # No delimiter starts before this, which keeps dribbles linear.
        self._is_skipping = False

    def take_buffered(self) -> bytes:
        self._searched, self._is_skipping = 0, False
        return super().take_buffered()

    def _frame_end(self, buffer: bytearray, end: int) -> int:
        return end

    def decode(self, ctx: HandlerContext, buffer: bytearray) -> bytes | None:
        found = buffer.find(self._delimiter, self._searched)
        if found < 0:
            self._await_more(buffer)
            return None
        self._searched = 0
        was_skipping, self._is_skipping = self._is_skipping, False
        end = self._frame_end(buffer, found)
        frame = None if was_skipping or end > self._max_length else bytes(buffer[:end])
        del buffer[: found + len(self._delimiter)]
        if frame is None and not was_skipping:
            raise self._too_long()
        return frame

    def _await_more(self, buffer: bytearray) -> None:
        # The last bytes may be the start of a delimiter, and then are not the frame's.
        start = max(len(buffer) - len(self._delimiter) + 1, 0)
        while not self._delimiter.startswith(buffer[start:]):
            start += 1
        self._searched = start
        if self._is_skipping or self._frame_end(buffer, start) > self._max_length:
            del buffer[:start]
            self._searched = 0
            if not self._is_skipping:
                self._is_skipping = True
                raise self._too_long()

    def _too_long(self) -> FrameTooLongError:
        return FrameTooLongError(f"a frame is longer than max_length, {self._max_length} bytes")


class LineDecoder(DelimiterDecoder):
    """Lines that end in LF or CRLF, which is stripped and is not counted in `max_length`."""

    def __init__(self, max_length: int) -> None:
        super().__init__(b"\n", max_length)

    def _frame_end(self, buffer: bytearray, end: int) -> int:
        return end - 1 if end and buffer[end - 1] == 0x0D else end


class FixedLengthDecoder(ByteToMessageDecoder):
    """Frames of `length` bytes."""

    def __init__(self, length: int) -> None:
        require_count(length, "length")
        self._length = self.max_buffered = length

    def decode(self, ctx: HandlerContext, buffer: bytearray) -> bytes | None:
        if len(buffer) < self._length:
            return None
        frame = bytes(buffer[: self._length])
        del buffer[: self._length]
        return frame


def _require_field(width: int, byteorder: str) -> None:
    if width not in (1, 2, 3, 4, 8):
        raise ValueError(f"width must be 1, 2, 3, 4 or 8 bytes, not {width!r}")
    if byteorder not in ("big", "little"):
        raise ValueError(f"byteorder must be 'big' or 'little', not {byteorder!r}")


def _skip(buffer: bytearray, count: int) -> int:
    """Drop `count` bytes, and return how many of them have yet to arrive."""
    missing = max(count - len(buffer), 0)
    del buffer[:count]
    return missing


class LengthFieldDecoder(ByteToMessageDecoder):
    """Frames that state their own length, in `width` bytes at `offset`.

    A frame is `offset + width + that number + adjustment` bytes, and at most `max_length`.
    Its first `strip` bytes are then dropped. A field of 8 bytes is signed.
    """

    def __init__(
        self,
        max_length: int,
        *,
        offset: int = 0,
        width: int = 4,
        adjustment: int = 0,
        strip: int = 0,
        byteorder: Literal["big", "little"] = "big",
    ) -> None:
        _require_field(width, byteorder)
        require_count(offset, "offset", least=0)
        require_count(strip, "strip", least=0)
        require_count(max_length, "max_length, which counts the header,", least=offset + width)
        self._max_length = self.max_buffered = max_length
        self._offset = offset
        self._header = offset + width
        self._is_signed = width == 8
        self._adjustment = adjustment
        self._strip = strip
        self._byteorder = byteorder
        self._to_skip = 0  # The channel's loop only.

    def take_buffered(self) -> bytes:
        self._to_skip = 0
        return super().take_buffered()

    def decode(self, ctx: HandlerContext, buffer: bytearray) -> bytes | None:
        if self._to_skip:
            self._to_skip = _skip(buffer, self._to_skip)
            return None
        if len(buffer) < self._header:
            return None
        field = buffer[self._offset : self._header]
        stated = int.from_bytes(field, self._byteorder, signed=self._is_signed)
        size = self._header + stated + self._adjustment
        if stated < 0 or size < self._header:
            self._to_skip = _skip(buffer, self._header)
            raise CorruptFrameError(f"a stated length of {stated} leaves no room for the header")
        if size > self._max_length:
            self._to_skip = _skip(buffer, size)
            raise FrameTooLongError(
                f"a frame of {size} bytes is longer than max_length, {self._max_length}"
            )
        if size < self._strip:
            self._to_skip = _skip(buffer, size)
            raise CorruptFrameError(f"a frame of {size} bytes is shorter than strip, {self._strip}")
        if len(buffer) < size:
            return None
        frame = bytes(buffer[self._strip : size])
        del buffer[:size]
        return frame


class LengthFieldEncoder(ChannelHandler):
    """Puts each message's length, plus `adjustment`, in `width` bytes before it."""

    def __init__(
        self, width: int = 4, *, adjustment: int = 0, byteorder: Literal["big", "little"] = "big"
    ) -> None:
        _require_field(width, byteorder)
        self._width = width
        self._adjustment = adjustment
        self._byteorder = byteorder

    def write(self, ctx: HandlerContext, message: Any) -> None:
        stated = memoryview(message).nbytes + self._adjustment
        if not 0 <= stated < 256**self._width:
            raise ValueError(
                f"a length of {stated} does not fit in {self._width} bytes: "
                "use a wider field, or split the message"
            )
        ctx.write(stated.to_bytes(self._width, self._byteorder) + message)


class VarintDecoder(ByteToMessageDecoder):
    """Frames behind their length as a varint, as protobuf delimits its messages.

    The length takes up to five bytes, which are stripped and are not counted in `max_length`.
    """

    def __init__(self, max_length: int) -> None:
        require_count(max_length, "max_length")
        self._max_length = max_length
        self.max_buffered = max_length + _LONGEST_VARINT
        self._to_skip = 0  # The channel's loop only.

    def take_buffered(self) -> bytes:
        self._to_skip = 0
        return super().take_buffered()

    def decode(self, ctx: HandlerContext, buffer: bytearray) -> bytes | None:
        if self._to_skip:
            self._to_skip = _skip(buffer, self._to_skip)
            return None
        length = 0
        for width, byte in enumerate(buffer[:_LONGEST_VARINT], 1):
            length |= (byte & 0x7F) << 7 * (width - 1)
            if byte < 0x80:
                return self._take(buffer, width, length)
        if len(buffer) >= _LONGEST_VARINT:
            del buffer[:_LONGEST_VARINT]
            raise CorruptFrameError(f"a varint length does not end within {_LONGEST_VARINT} bytes")
        return None

    def _take(self, buffer: bytearray, width: int, length: int) -> bytes | None:
        if length > self._max_length:
            self._to_skip = _skip(buffer, width + length)
            raise FrameTooLongError(
                f"a frame of {length} bytes is longer than max_length, {self._max_length}"
            )
        if len(buffer) < width + length:
            return None
        frame = bytes(buffer[width : width + length])
        del buffer[: width + length]
        return frame


class VarintEncoder(ChannelHandler):
    """Puts each message's length before it, as a varint."""

    def write(self, ctx: HandlerContext, message: Any) -> None:
        length, prefix = memoryview(message).nbytes, bytearray()
        while length > 0x7F:
            prefix.append(length & 0x7F | 0x80)
            length >>= 7
        prefix.append(length)
        ctx.write(bytes(prefix) + message)


class TextCodec(ChannelHandler):
    """Decodes each incoming message to `str`, and encodes outgoing `str`.

    Put it after a frame decoder, whose limit then applies. On its own, a character that is
    split between two reads is completed by the second. Bytes that are not text raise
    `CorruptFrameError`, unless `errors` says otherwise.
    """

    sharable = False

    def __init__(self, encoding: str = "utf-8", errors: str = "strict") -> None:
        self._encoding = encoding
        self._errors = errors
        self._decoder = _text.getincrementaldecoder(encoding)(errors)  # The channel's loop only.

    def channel_read(self, ctx: HandlerContext, message: Any) -> None:
        if not isinstance(message, bytes | bytearray | memoryview):
            return ctx.fire_channel_read(message)
        try:
            text = self._decoder.decode(message)
            is_whole = bool(text) and not self._decoder.getstate()[0]
            is_frame = not is_whole and self._follows_decoder(ctx)
            if is_frame:
                text += self._decoder.decode(b"", final=True)
        except UnicodeError as error:
            self._decoder.reset()
            raise CorruptFrameError(f"a frame is not {self._encoding}: {error}") from error
        if text or is_frame:
            ctx.fire_channel_read(text)
        else:
            ctx.renew_read()

    def _follows_decoder(self, ctx: HandlerContext) -> bool:
        earlier = itertools.takewhile(lambda handler: handler is not self, ctx.pipeline)
        return any(isinstance(handler, ByteToMessageDecoder) for handler in earlier)

    def take_buffered(self) -> bytes:
        """Give up the bytes of an unfinished character."""
        rest = self._decoder.getstate()[0]
        self._decoder.reset()
        return rest

    def write(self, ctx: HandlerContext, message: Any) -> None:
        if isinstance(message, str):
            message = message.encode(self._encoding, self._errors)
        ctx.write(message)
