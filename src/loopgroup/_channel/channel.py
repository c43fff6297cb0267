"""The handle on a registered socket that any thread may use."""

from __future__ import annotations

import itertools
import socket
from collections.abc import Callable
from typing import Any

from .._bridge.future import Future, Promise
from .._bridge.waiter import Waiter, checkpoint
from .._checks import require_seconds
from .._errors import PeerError, logger
from .._locks import global_lock
from .._turn.executor import EventExecutor
from . import claims, handover, sockets
from .blame import Service, output_error
from .connection import BY_FULL_INBOX, BY_SETUP, BY_USER, Connection
from .datagram import DatagramConnection
from .ends import HEAD, TAIL, PipelineFace
from .face import CLOSE_TIMEOUT
from .handler import ServerDraining
from .inbox import Inbox, Weighed, weight_of
from .mailbox import Mailbox
from .pipeline import Pipeline
from .streams import ByteStream, DatagramStream, MessageStream
from .tls import TlsLayer

_serial_lock = global_lock()
_serials = itertools.count(1)  # Any thread, holding _serial_lock.


class Channel(Mailbox):
    """A socket that is registered with a loop.

    `pipeline`, `auto_read`, `read`, `allow_half_closure` and `set_water_marks` belong to
    the channel's loop. Any thread may use the rest, and one thread's calls keep their order.
    """

    __slots__ = (
        *("_connection", "_tls", "_serial", "_fd", "_local", "_remote", "_fallen", "_saw_eof"),
        *("_half_closure", "_eof_unheard", "_time_to_close", "_service"),
        *("_posted", "_senders", "_inbox", "_stream", "_close_future"),
        *("_is_closed", "_close_requested", "_output_shut", "_draining", "_drain_waiters"),
        *("close_timeout", "__weakref__"),
    )

    def __init__(self, connection: Connection, tls: TlsLayer | None = None) -> None:
        self._connection = connection
        self._tls = tls
        super().__init__(connection.turn, Pipeline(self, tls or connection, HEAD, TAIL))
        self._fd = connection.fd
        self._local, self._remote = sockets.addresses_of(connection.sock)
        with _serial_lock:
            self._serial = next(_serials)
        self.close_timeout = CLOSE_TIMEOUT
        """Seconds that closing waits for the kernel to take flushed bytes."""

        # The channel's loop only.
        self._half_closure = False
        self._eof_unheard = False
        self._time_to_close: float | None = None
        self._fallen: BaseException | None = None
        self._service: Service | None = None

        # Any thread, holding _lock. Each may be read without it, as a snapshot.
        self._posted = 0
        self._senders: list[Waiter] | None = None
        self._inbox: Inbox | None = None
        self._stream: ByteStream | MessageStream | None = None
        self._close_future: Promise | None = None
        self._saw_eof = False  # A clean one. Under TLS, the socket's own may be a truncation.
        self._is_closed = False
        self._close_requested = False
        self._output_shut = False
        self._draining = False
        self._drain_waiters: list[Waiter] | None = None

    def __repr__(self) -> str:
        return f"<Channel {self._serial} {self.local_address!r} to {self.remote_address!r}>"

    # ---- Any thread ----

    @property
    def loop(self) -> EventExecutor:
        loop: EventExecutor = self._turn.handle
        return loop

    @property
    def local_address(self) -> Any:
        return self._local

    @property
    def remote_address(self) -> Any:
        """None for a datagram socket that is not connected."""
        return self._remote

    @property
    def is_open(self) -> bool:
        """False once the channel has begun to close."""
        return not self._connection.closing and not (self._tls and self._tls.is_closing)

    @property
    def pending_bytes(self) -> int:
        """Bytes written, from any thread, that the kernel has not taken."""
        return self._posted + self._connection.outbound.size

    @property
    def is_writable(self) -> bool:
        """False from the high water mark down to the low one, and once the output ends."""
        connection = self._connection
        return (
            connection.writable
            and not connection.output_closed
            and (not self._posted or self.pending_bytes <= connection.high_water)
        )

    @property
    def close_future(self) -> Future[None]:
        """Done once the socket is closed and the handlers are removed. It never fails."""
        with self._lock:
            future = self._close_future
            if future is not None:
                return future.future
            future = self._close_future = Promise(self._refuse_deadlock)
            if self._is_closed:
                future.succeed()
                return future.future
        if self._stream is None and not self._connection.closing:
            self._post(self._reconsider_eof)
        return future.future

    def write(self, message: Any) -> None:
        """Pass a message down the pipeline. Nothing is sent until a flush.

        Once the output has ended it is dropped, and `drain()` raises.
        """
        self._pipeline._tail.write(message)

    def flush(self) -> None:
        self._pipeline._tail.flush()

    def write_and_flush(self, message: Any) -> None:
        self._pipeline._tail.write_and_flush(message)

    async def drain(self) -> None:
        """Flush, and wait until the kernel has taken everything. Cancelling ends only the wait.

        Raises anyio's `BrokenResourceError` or `ClosedResourceError` if anything was lost.
        """
        waiter = Waiter()
        self.flush()
        if self._on_loop(self._connection.when_drained, waiter.wake):
            await waiter.wait()
        else:
            await checkpoint()
        if self._connection.lost_output:
            raise output_error(self)

    def shutdown_output(self) -> None:
        """Send EOF (close_notify, over TLS) after the flushed bytes. Reading goes on."""
        with self._lock:
            self._output_shut = True
        self._on_loop(self._pipeline._sink.shutdown_output)
        self._wake_senders()

    def close(self, timeout: float | None = None) -> Future[None]:
        """Deliver the flushed bytes and close; after `timeout` or `close_timeout`, abort."""
        if timeout is not None:
            require_seconds(timeout, "timeout")
        self._request_close(timeout)
        return self.close_future

    def abort(self, reset: bool = False) -> None:
        """Try the flushed bytes once, and close. With `reset`, the peer gets a TCP reset."""
        with self._lock:
            self._close_requested = True
        self._on_loop(self._abort, reset)

    async def wait_draining(self) -> None:
        """Wait until this channel's server begins to drain."""
        waiter = Waiter()
        with self._lock:
            if self._draining:
                waiter.resume()
            self._drain_waiters = [*(self._drain_waiters or ()), waiter]
        try:
            await waiter.wait()
        finally:
            with self._lock:
                self._drain_waiters = [w for w in self._drain_waiters if w is not waiter]

    async def move_to(self, loop: EventExecutor) -> None:
        """Carry the channel, its handlers and its buffered bytes to another loop.

        Handlers see `channel_unregistered` here and `channel_registered` there. A task
        that uses the stream stays where it is.
        """
        await handover.move(self, loop)

    async def detach(self) -> tuple[socket.socket, bytes]:
        """Deliver what was written, then give up the socket and the bytes read ahead."""
        return await handover.detach(self)

    def stream(self) -> ByteStream:
        """This channel as an `anyio.abc.SocketStream`, for its own loop or anywhere else."""
        stream: ByteStream = self._stream_of(ByteStream)
        return stream

    def messages(self) -> MessageStream:
        """What reaches the end of the pipeline, as an `anyio.abc.ObjectStream`."""
        is_datagram = isinstance(self._connection, DatagramConnection)
        stream: MessageStream = self._stream_of(DatagramStream if is_datagram else MessageStream)
        return stream

    # ---- The channel's loop ----

    @property
    def pipeline(self) -> Pipeline:
        self._pipeline._require_loop("channel.pipeline")
        return self._pipeline

    @property
    def auto_read(self) -> bool:
        """Set it false to stop reading, and so push back on the peer."""
        self._pipeline._require_loop("channel.auto_read")
        return not self._connection.pauses & BY_USER

    @auto_read.setter
    def auto_read(self, enabled: bool) -> None:
        self._pipeline._require_loop("channel.auto_read")
        if enabled:
            self._connection.resume(BY_USER)
        else:
            self._connection.pause(BY_USER)

    def read(self) -> None:
        """Ask for one read while `auto_read` is off."""
        self._pipeline._require_loop("channel.read()")
        self._connection.request_read()

    @property
    def allow_half_closure(self) -> bool:
        """Whether the peer's EOF leaves the channel open. With a stream, it always does."""
        self._pipeline._require_loop("channel.allow_half_closure")
        return self._half_closure or self._stream is not None

    @allow_half_closure.setter
    def allow_half_closure(self, allowed: bool) -> None:
        self._pipeline._require_loop("channel.allow_half_closure")
        self._half_closure = allowed

    def set_water_marks(self, low: int, high: int) -> None:
        """The channel turns unwritable above `high` pending bytes, and writable at `low`."""
        self._pipeline._require_loop("channel.set_water_marks()")
        if not 0 <= low <= high:
            raise ValueError(f"water marks need 0 <= low <= high, not low={low} and high={high}")
        self._connection.set_water_marks(low, high)
        self._wake_senders()

    # ---- Streams, and writes from other threads ----

    def _post_write(self, write: Callable[[Any], None], message: Any) -> None:
        if isinstance(message, bytearray | memoryview):
            message = bytes(message)
        weight = weight_of(message)
        with self._lock:
            if self._post(self._land_write, write, message, weight):
                self._posted += weight
            else:
                self._connection.lost_output = True  # Its loop has ended, so nobody races.

    def _land_write(self, write: Callable[[Any], None], message: Any, weight: int) -> None:
        write(message)  # First, so that the bytes are never counted nowhere.
        with self._lock:
            self._posted -= weight
        self._wake_senders()

    def _must_wait_to_send(self) -> bool:
        ended = self._close_requested or self._output_shut or self._connection.output_closed
        return not ended and not self.is_writable

    def _wake_senders(self) -> None:
        with self._lock:
            if self._senders is None or self._must_wait_to_send():
                return
            senders, self._senders = self._senders, None
        for sender in senders:
            sender.wake()

    def _refuse_deadlock(self, call: str) -> None:
        self._turn.jobs.refuse_deadlock(call)

    def _open_inbox(self) -> Inbox:
        with self._lock:
            if self._inbox is None:
                self._inbox = Inbox()
                if self._is_closed or self._saw_eof:
                    self._inbox.end()
            return self._inbox

    def _stream_of(self, kind: type[ByteStream | MessageStream]) -> Any:
        with self._lock:
            if self._stream is None:
                self._stream = kind(self, self._open_inbox())
            if not isinstance(self._stream, kind):
                raise RuntimeError("a channel has stream() or messages(), not both: use one")
            return self._stream

    def _request_close(self, timeout: float | None = None) -> None:
        with self._lock:
            self._close_requested = True
        self._on_loop(self._close, self.close_timeout if timeout is None else timeout)
        self._wake_senders()

    # ---- Life on the loop ----

    def _start(self, initializer: Callable[[Channel], object] | None) -> PipelineFace:
        face = PipelineFace(self._connection, self._pipeline)
        (self._tls or self._connection).face = face
        if initializer is not None:
            initializer(self)
        if not self._pipeline._is_empty():
            self._pipeline._head.fire_channel_registered()
            self._pipeline._head.fire_channel_active()
        self._connection.resume(BY_SETUP)
        return face

    def _keep(self, message: Any) -> None:
        inbox = self._inbox or self._open_inbox()
        read, self._pipeline._unkept_bytes = self._pipeline._unkept_bytes, 0
        if type(message) is not bytes and read > weight_of(message):
            message = Weighed(message, read)
        if inbox.put(message, self._pipeline._thread_id):
            self._connection.pause(BY_FULL_INBOX)

    def _resume_reading(self) -> None:
        if self._inbox is not None and not self._inbox.is_full:
            self._connection.resume(BY_FULL_INBOX)

    def _input_ended(self) -> None:
        with self._lock:
            self._saw_eof = True
        if self.allow_half_closure:
            self._pipeline._head.fire_channel_input_shutdown()
        else:
            self._eof_unheard = True
            self._reconsider_eof()
        self._end_inbox()

    def _reconsider_eof(self) -> None:
        # With no handler, and nobody watching for the close, the channel can only be meant
        # for a stream that its owner has yet to ask for. The EOF is kept for that.
        heard = self._close_future or self._service or not self._pipeline._is_empty()
        if self._eof_unheard and heard and self._stream is None:
            self._eof_unheard = False
            self._close(self.close_timeout)

    def _end_inbox(self) -> None:
        with self._lock:
            inbox = self._inbox
        if inbox is not None:
            inbox.end()

    def _announce_draining(self) -> None:
        with self._lock:
            if self._draining:
                return
            self._draining = True
            waiters = self._drain_waiters or ()
        for waiter in waiters:
            waiter.wake()
        if self.is_open:
            self._pipeline._head.fire_user_event(ServerDraining())

    def _close(self, timeout: float) -> None:
        if not self.is_open:
            self._pipeline._sink.close(timeout)
        else:
            self._time_to_close = timeout
            self._pipeline._tail._pass_close()
            if self.is_open:  # A handler is holding it back, perhaps to say goodbye.
                self._connection.give_up_after(timeout)

    def _abort(self, reset: bool) -> None:
        if reset and not self._connection.closed:
            sockets.reset_on_close(self._connection.sock)
        self._connection.abort()

    def _fell_off(self, error: BaseException) -> None:
        """An exception reached the end of the pipeline."""
        self._fallen = self._fallen or error
        if error is self._connection.error or isinstance(error, PeerError):
            logger.debug("%r ended by its peer: %r", self, error)
        elif self._service is not None:
            self._service.blame(error)
        else:
            self._turn.jobs.report({"message": f"Exception in {self!r}", "exception": error})
        self._connection.fail(error)

    def _closed(self, error: BaseException | None) -> None:
        connection, head = self._connection, self._pipeline._head
        claims.release(self._fd, connection.sock)
        if not connection.is_detached():
            sockets.close_quietly(connection.sock)
        if not self._pipeline._is_empty():
            if isinstance(error, OSError) and error is not self._fallen:
                head.fire_exception_caught(error)
            head.fire_channel_inactive()
            head.fire_channel_unregistered()
        self._pipeline._finish()
        with self._lock:
            self._is_closed = True
            future = self._close_future
        self._end_inbox()
        self._wake_senders()
        service, self._service = self._service, None
        if service is not None:
            service.connection_ended()
        if future is not None:
            future.succeed()
