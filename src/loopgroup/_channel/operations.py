"""Steps on a channel's loop that a task awaits: moving, detaching, starting TLS, sending a file."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable
from threading import get_ident
from typing import Any, cast

import outcome

from .._bridge.cancellation import Ending, interruptions, wait_for
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import Waiter, checkpoint
from .._errors import LoopClosedError, PeerError, duplicate
from .._pipeline import order, timers
from .._socket import states
from .._socket.file_region import BinaryFile, FileRegion
from .._socket.handshake import shake_hands
from .._turn.executor import raise_if_cancelled
from .._turn.turn import Turn
from . import files
from .core import Core
from .errors import about, broken_error, closed_error, output_error
from .stream_io import raise_send_error


class HandshakeError(PeerError, ssl.SSLError):
    """A client's TLS handshake failed."""


class HandshakeTimeoutError(PeerError, TimeoutError):
    """A client did not finish its TLS handshake in time."""


class _Operation:
    """Once begun, it is seen through: a cancelled caller waits for `on_cancel` to end it."""

    def __init__(self, core: Core, on_cancel: Callable[[], None] | None = None) -> None:
        self._core = core
        self._on_cancel = on_cancel
        self._waiter = Waiter()
        # The channel's loop only, until it wakes the caller.
        self._step: Callable[[], None] | None = None
        self._ending: Ending = None
        self._has_ended = False

    def request_cancel(self) -> None:
        if self._on_cancel is not None:
            self._core.post(_Operation._cancel, self, order.STEP)

    def _cancel(self) -> None:
        if not self._has_ended and self._on_cancel is not None:
            self._core.open_outbox().withdraw(self)
            self.end(None)
            self._on_cancel()

    def take_ending(self) -> Ending:
        ending, self._ending = self._ending, None
        return ending

    def end(self, ending: Ending) -> None:
        if not self._has_ended:
            self._has_ended, self._ending, self._step = True, ending, None
            self._waiter.wake()

    def succeed(self, value: Any = None) -> None:
        self.end(outcome.Value(value))

    def fail(self, error: BaseException) -> None:
        self.end(outcome.Error(error))

    def _run(self) -> None:
        try:
            if self._step is not None:
                self._step()
        except Exception as error:
            self.fail(error)

    async def perform(self, step: Callable[[], None], kind: int, discard: Any = None) -> Any:
        await raise_if_cancelled()
        self._step = step
        # A step of its own, even on the loop, since a connection cannot leave in mid-batch.
        ask = self._core.post if kind == order.STEP else self._core.ask
        if not ask(_Operation._run, self, kind):
            self._step = None
            raise closed_error(self._core)
        return await wait_for(self, self._waiter, discard=discard)


def _require_open(core: Core) -> None:
    connection, tls = core.connection, core.connection.writer.tls
    if connection.closing or connection.ending_timer or core.ending >= states.Ending.CLOSE:
        raise closed_error(core)
    if tls is not None and tls.on_ready is not None:
        raise RuntimeError("this channel is in a TLS handshake: wait for start_tls() first")


async def wait_drained(core: Core) -> None:
    number = core.ask_for_drain()
    await wait_until(core.watchers().tasks, lambda: core.drained >= number)


async def drain(core: Core) -> None:
    await wait_drained(core)
    await checkpoint()
    raise_send_error(core, True)
    if core.connection.lost_output or core.connection.dropped_write:
        raise output_error(core)


async def move(core: Core, target: Turn) -> None:
    operation, connection = _Operation(core), core.connection

    def leave() -> None:
        _require_open(core)
        if target is connection.turn:
            return operation.succeed()
        core.fire("channel_unregistered")
        try:
            _require_open(core)  # A handler may just have closed it.
            # Under the target's lock, so that it cannot end between admitting the channel
            # and hearing of it.
            with target.jobs.lock:
                if not target.jobs.admit(awaited=True):
                    raise LoopClosedError(f"{target.name} is shutting down")
                for timer in core.timers():
                    timers.suspend(timer)
                connection.leave_loop()
                core.leave_for(target)
                target.jobs.post(arrive)
        except Exception:
            core.fire("channel_registered")
            raise

    def arrive() -> None:
        core.thread_id = get_ident()
        connection.join_loop(target)
        for timer in core.timers():
            timers.resume(timer)
        core.follow_holds()
        core.fire("channel_registered")
        operation.succeed()
        core.open_outbox().arrive(core)

    await operation.perform(leave, order.STEP)


async def detach(core: Core) -> tuple[socket.socket, bytes]:
    while True:
        if result := await _release(core):
            return result
        await drain(core)


async def _release(core: Core) -> tuple[socket.socket, bytes] | None:
    """None if there is something to drain first."""
    operation, connection = _Operation(core), core.connection

    def release() -> None:
        if connection.writer.tls is not None:
            raise RuntimeError("a TLS channel cannot be detached: its keys cannot leave with it")
        core.ask_for_flush()
        if connection.lost_output or connection.dropped_write:
            raise output_error(core)
        _require_open(core)
        if core.pending_bytes() or connection.writer.has_unsent() or core.open_outbox().file:
            return operation.succeed()
        unread = connection.reader.take()  # Datagrams cannot be given back as bytes.
        held = core.take_buffered() + (unread if type(unread) is bytes else b"")
        connection.detach()
        # Handlers of the user's own may give up what they hold only as they are removed.
        inbox = core.open_inbox()
        core.close_future().add_done_callback(
            lambda _: operation.succeed((connection.sock, inbox.take_raw(True)[0] + held))
        )

    def discard(unwanted: tuple[socket.socket, bytes] | None) -> None:
        if unwanted is not None:
            unwanted[0].close()

    result = await operation.perform(release, order.STEP, discard)
    return cast("tuple[socket.socket, bytes] | None", result)


async def start_tls(
    core: Core, context: ssl.SSLContext, server_side: bool, hostname: str | None, timeout: float
) -> None:
    connection = core.connection
    operation = _Operation(core, connection.abort)

    def begin() -> None:
        core.run(core.flush, None)
        if connection.output is not states.Output.OPEN:
            raise output_error(core)
        _require_open(core)
        tls = shake_hands(
            connection, context, finish, server_side=server_side, hostname=hostname, timeout=timeout
        )
        if (ahead := core.take_input()) is None:
            connection.abort(PeerError("the peer sent plaintext where TLS was to begin"))
        else:
            tls.ahead = ahead + tls.ahead

    def finish(error: BaseException | None) -> None:
        if error is None:
            return operation.succeed()
        if connection.error is None:
            error = closed_error(core)
        elif server_side and isinstance(error, ssl.SSLError):
            cause, error = error, HandshakeError(error.errno, f"the TLS handshake failed: {error}")
            error.__cause__ = cause
        elif server_side and isinstance(error, TimeoutError):
            error = HandshakeTimeoutError(*error.args)
        else:
            error = duplicate(error)
        operation.fail(about(core, error))

    try:
        await operation.perform(begin, order.START_TLS)
    except interruptions():
        core.abort(False)
        raise


async def send_file(core: Core, file: BinaryFile, offset: int, count: int | None) -> int:
    region = FileRegion(file, offset, count)

    def finish(error: BaseException | None) -> None:
        if error is None:
            operation.succeed(region.sent)
        else:
            operation.fail(error if error is region.failure else broken_error(core, error))

    def begin() -> None:
        region.on_done = finish
        files.begin(core, core.open_outbox(), region)

    operation = _Operation(core, lambda: files.withdraw(core, core.open_outbox(), region))
    try:
        sent: int = await operation.perform(begin, order.OUTPUT)
    except interruptions():
        if region.sent:
            core.abort(True)
        raise
    finally:
        region.update_position()
    return sent
