"""The handle on a registered socket that any thread may use."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, overload

import anyio

from .._bridge.future import Future
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import checkpoint
from .._checks import require_seconds
from .._hostnames import to_tls_name
from .._interrupts import protected
from .._pipeline.order import WRITE
from .._pipeline.pipeline import Pipeline
from .._socket.attributes import attributes_of
from .._socket.connection import Connection
from .._socket.datagram import DatagramConnection
from .._socket.handshake import require_context
from .._socket.progress import Progress
from .._socket.reader import BY_FULL_INBOX, BY_USER
from .._socket.states import Input
from .._turn.executor import EventExecutor, turn_of
from .._turn.job import travelling_context
from . import operations
from .core import Core
from .streams import CHANNEL, ByteStream, DatagramStream, MessageStream

if TYPE_CHECKING:
    from .trio_stream import TrioStream

T = TypeVar("T")
D = TypeVar("D")
S = TypeVar("S", bound="ByteStream | MessageStream[Any]")

_NO_DEFAULT = object()


class Channel:
    """A socket that is registered with a loop.

    `pipeline`, `auto_read`, `is_reading`, `read`, `idle_times`, `allow_half_closure` and
    `set_water_marks` belong to the channel's loop. Any thread may use the rest, and one
    thread's calls keep their order.
    """

    __slots__ = ("__weakref__", "_core")

    def __init__(self, core: Core) -> None:
        self._core = core

    def __repr__(self) -> str:
        return repr(self._core)

    # ---- Any thread ----

    @property
    def loop(self) -> EventExecutor:
        return cast(EventExecutor, self._core.turn().handle)

    @property
    def local_address(self) -> Any:
        return self._core.connection.local_address

    @property
    def remote_address(self) -> Any:
        """None for a datagram socket that is not connected."""
        return self._core.connection.remote_address

    @property
    def is_open(self) -> bool:
        """False once the channel has begun to close."""
        return not self._core.connection.closing

    @property
    def is_input_shutdown(self) -> bool:
        """Whether nothing more will be read, even if what was read has yet to be received."""
        return self._core.connection.input is not Input.OPEN

    @property
    def pending_bytes(self) -> int:
        """Bytes written, from any thread, that the kernel has not taken."""
        return self._core.pending_bytes()

    @property
    def is_writable(self) -> bool:
        """False from the high water mark down to the low one, and once the output ends."""
        return self._core.is_writable()

    @property
    def close_timeout(self) -> float:
        """Seconds that a close waits for a peer that takes none of the flushed bytes."""
        return self._core.close_timeout

    @close_timeout.setter
    def close_timeout(self, seconds: float) -> None:
        require_seconds(seconds, "close_timeout")
        self._core.close_timeout = seconds

    @property
    def close_future(self) -> Future[None]:
        """Done once the socket is closed and the handlers are removed. It never fails."""
        return self._core.close_future()

    @overload
    def extra(self, attribute: T) -> T: ...
    @overload
    def extra(self, attribute: T, default: D) -> T | D: ...
    def extra(self, attribute: Any, default: Any = _NO_DEFAULT) -> Any:
        """One of anyio's `SocketAttribute`s or `TLSAttribute`s. Looking changes nothing."""
        getter = attributes_of(self._core.connection).get(attribute)
        if getter is not None:
            return getter()
        if default is _NO_DEFAULT:
            raise anyio.TypedAttributeLookupError("this channel has no such attribute")
        return default

    def write(self, message: Any) -> None:
        """Pass a message down the pipeline. Nothing is sent until a flush.

        Once the output has ended it is dropped, and `drain()` raises.
        """
        self._core.ask(self._core.write, message, WRITE)

    def flush(self) -> None:
        self._core.ask_for_flush()

    def write_and_flush(self, message: Any) -> None:
        self._core.ask(None, message, WRITE)

    @protected
    async def drain(self) -> None:
        """Flush, and wait until the kernel has taken everything. Cancelling ends only the wait.

        Raises anyio's `BrokenResourceError` or `ClosedResourceError` if anything was lost.
        """
        await operations.drain(self._core)

    @protected
    def shutdown_output(self) -> None:
        """Send EOF (close_notify, over TLS) after the flushed bytes. Reading goes on."""
        self._core.shutdown_output(False)

    @protected
    def close(self, timeout: float | None = None) -> Future[None]:
        """Deliver the flushed bytes and close.

        It gives up, and resets the connection, after `timeout` if there is one, or else once
        the peer has taken nothing for `close_timeout`.
        """
        if timeout is not None:
            require_seconds(timeout, "timeout")
        self._core.close(timeout)
        return self._core.close_future()

    @protected
    def abort(self, reset: bool = False) -> None:
        """Try the flushed bytes once, and close: by a TCP reset if any are left, or if `reset`."""
        self._core.abort(reset)

    @protected
    async def wait_draining(self) -> None:
        """Wait until this channel's server begins to drain."""
        await wait_until(self._core.watchers().tasks, lambda: self._core.is_draining)
        await checkpoint()

    @protected
    async def start_tls(
        self,
        context: ssl.SSLContext,
        *,
        server_side: bool,
        server_hostname: str | None = None,
        handshake_timeout: float = 10.0,
    ) -> None:
        """Go on in TLS. Earlier writes go out plain, and later ones wait for the handshake.

        Bytes that were read and not consumed go to TLS, never to the application. If the
        handshake fails, or this is cancelled, the channel closes.
        """
        require_context(context, server_side, server_hostname)
        require_seconds(handshake_timeout, "handshake_timeout", allow_zero=False)
        if isinstance(self._core.connection, DatagramConnection):
            raise TypeError("TLS needs a stream socket, and this channel has a datagram socket")
        hostname = to_tls_name(server_hostname) if server_hostname else None
        await operations.start_tls(self._core, context, server_side, hostname, handshake_timeout)

    @protected
    async def move_to(self, loop: EventExecutor) -> None:
        """Carry the channel, its handlers and its buffered bytes to another loop.

        Handlers see `channel_unregistered` here and `channel_registered` there. A task
        that uses the stream stays where it is.
        """
        if not isinstance(loop, EventExecutor):
            raise TypeError(f"move_to() takes an EventLoop, such as group.next(), not {loop!r}")
        await operations.move(self._core, turn_of(loop))

    @protected
    async def detach(self) -> tuple[socket.socket, bytes]:
        """Deliver what was written, then give up the socket and the bytes read ahead."""
        return await operations.detach(self._core)

    def stream(self) -> ByteStream:
        """This channel as an `anyio.abc.SocketStream`, for its own loop or anywhere else."""
        return self._stream_of(ByteStream)

    def messages(self) -> MessageStream[Any]:
        """What reaches the end of the pipeline, as an `anyio.abc.ObjectStream`."""
        is_datagram = isinstance(self._core.connection, DatagramConnection)
        return self._stream_of(DatagramStream if is_datagram else MessageStream)

    def trio_stream(self) -> TrioStream:
        """`stream()` as a `trio.abc.HalfCloseableStream`, with trio's exceptions."""
        from .trio_stream import TrioStream  # Only now, because it imports trio.

        return TrioStream(self.stream())

    def _stream_of(self, kind: type[S]) -> S:
        stream = self._core.stream() or self._core.stream(kind(self, self._core))
        if not isinstance(stream, kind):
            raise RuntimeError("a channel has stream() or messages(), not both: use one")
        return stream

    # ---- The channel's loop ----

    @property
    def pipeline(self) -> Pipeline:
        core = self._core
        core.require_loop("channel.pipeline")
        pipeline = core.pipeline or Pipeline(core, self)
        core.pipeline = None if core.is_finished else pipeline
        return pipeline

    @property
    def auto_read(self) -> bool:
        """Set it false to stop reading, and so push back on the peer."""
        self._core.require_loop("channel.auto_read")
        return not self._core.connection.reader.pauses & BY_USER

    @auto_read.setter
    def auto_read(self, enabled: bool) -> None:
        self._core.require_loop("channel.auto_read")
        self._core.connection.set_paused(BY_USER, not enabled)

    @property
    def is_reading(self) -> bool:
        """False while we hold the peer back, as by `auto_read`, a full stream or unsent replies."""
        self._core.require_loop("channel.is_reading")
        return self._core.connection.reader.is_wanted()

    def read(self) -> None:
        """Ask for one read, or one frame of a decoder's, while `auto_read` is off."""
        self._core.require_loop("channel.read()")
        self._core.connection.request_read()

    def idle_times(self) -> tuple[float, float]:
        """Seconds since the peer last sent bytes, and since it last took some.

        Both count from the first call at the earliest. The first is 0 unless `is_reading`, or a
        `relay` has paused the channel: then it is the time since the other peer took any bytes.
        """
        self._core.require_loop("channel.idle_times()")
        connection, downstream = self._core.connection, self._core.downstream
        now = connection.turn.now()
        if connection.progress is None:
            connection.progress = Progress(connection.writer.delivered, now)
            connection.last_read = now
        writing = connection.progress.look(now)
        if downstream is not None and connection.reader.pauses == BY_FULL_INBOX:
            # This pause is the doing of the relay's other peer, which is slow to take the input.
            return min(downstream.look(now), now - connection.last_read), writing
        return now - connection.last_read if self.is_reading else 0.0, writing

    @property
    def allow_half_closure(self) -> bool:
        """Whether the peer's EOF leaves the channel open. Unless set, it does with a stream."""
        self._core.require_loop("channel.allow_half_closure")
        return self._core.allows_half_closure()

    @allow_half_closure.setter
    def allow_half_closure(self, allowed: bool) -> None:
        self._core.require_loop("channel.allow_half_closure")
        self._core.half_closure = bool(allowed)
        self._core.close_if_input_ended()

    def set_water_marks(self, low: int, high: int) -> None:
        """The channel turns unwritable above `high` pending bytes, and writable at `low`."""
        self._core.require_loop("channel.set_water_marks()")
        if not 0 <= low <= high:
            raise ValueError(f"water marks need 0 <= low <= high, not low={low} and high={high}")
        self._core.connection.set_water_marks(low, high)
        self._core.wake_senders()


Initializer: TypeAlias = Callable[[Channel], object]


def open_channel(connection: Connection, initializer: Initializer | None) -> Channel:
    """If the initializer raises, the channel closes and the caller gets the exception."""
    core = Core(connection, travelling_context())
    channel = Channel(core)
    try:
        core.start(initializer, channel)
    except BaseException:
        connection.abort()
        connection.release_socket()
        raise
    return channel


def channel_under(stream: object) -> Channel | None:
    """The channel of one of our streams, even through anyio's wrappers."""
    channel = getattr(stream, "channel", stream)
    if not isinstance(channel, Channel) and isinstance(stream, anyio.TypedAttributeProvider):
        channel = stream.extra(CHANNEL, None)
    return channel if isinstance(channel, Channel) else None


def core_of(channel: Channel) -> Core:
    return channel._core
