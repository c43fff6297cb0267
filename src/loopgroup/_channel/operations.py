"""Steps on a channel's loop that a task awaits: moving, detaching, starting TLS, sending a file."""

from __future__ import annotations

import socket
import ssl
from collections.abc import Callable
from typing import Any

import outcome

from .._bridge.cancellation import Ending, interruptions, wait_for
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import Waiter, checkpoint
from .._errors import LoopClosedError, PeerError
from .._socket.file_region import BinaryFile, FileRegion
from .._socket.handshake import shake_hands
from .._socket.states import Output
from .._turn.executor import raise_if_cancelled
from .._turn.turn import Turn
from .blame import about, broken_error, closed_error, output_error
from .calls import STEP
from .core import Core
from .timers import suspend_timers


class HandshakeError(PeerError, ssl.SSLError):
    """A client's TLS handshake failed."""


class HandshakeTimeoutError(PeerError, TimeoutError):
    """A client did not finish its TLS handshake in time."""


class _Operation:
    """Once begun, it is seen through: a cancelled caller waits for `on_cancel` to end it."""

    def __init__(self, core: Core, on_cancel: Callable[[], None] | None = None) -> None:
        self._mailbox = core.mailbox
        self._on_cancel = on_cancel
        self._waiter = Waiter()
        # The channel's loop only, until it wakes the caller.
        self._ending: Ending = None
        self.has_ended = False

    def request_cancel(self) -> None:
        if self._on_cancel is not None:
            self._mailbox.post(self._cancel, ())

    def _cancel(self) -> None:
        if not self.has_ended and self._on_cancel is not None:
            self.end(None)
            self._on_cancel()

    def take_ending(self) -> Ending:
        return self._ending

    def end(self, ending: Ending) -> None:
        if not self.has_ended:
            self.has_ended, self._ending = True, ending
            self._waiter.wake()

    def succeed(self, value: Any = None) -> None:
        self.end(outcome.Value(value))

    def fail(self, error: BaseException) -> None:
        self.end(outcome.Error(error))

    def _run(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self.fail(error)

    async def perform(
        self, step: Callable[[], None], *, at_once: bool = False, discard: Any = None
    ) -> Any:
        await raise_if_cancelled()
        mailbox = self._mailbox
        if at_once and mailbox.is_owner():
            mailbox.run_posted()
            self._run(step)
        elif not mailbox.post(self._run, (step,), STEP):
            raise closed_error(mailbox)
        return await wait_for(self, self._waiter, discard=discard)


def _require_open(core: Core) -> None:
    if core.is_ending():
        raise closed_error(core.mailbox)
    if not core.is_settled():
        raise RuntimeError("this channel is in a TLS handshake: wait for start_tls() first")


async def wait_drained(core: Core) -> None:
    mailbox = core.mailbox
    number = mailbox.ask_for_drain()
    await wait_until(mailbox.watchers(), lambda: mailbox.drained >= number)


async def drain(core: Core) -> None:
    mailbox, connection = core.mailbox, core.connection
    if mailbox.is_owner():
        core.flush()
    await wait_drained(core)
    await checkpoint()
    if mailbox.refusals and core.refusals is not None:
        core.refusals.raise_for_caller(or_for_ended=True)
    if connection.lost_output or connection.dropped_write:
        raise output_error(mailbox)


async def move(core: Core, target: Turn) -> None:
    operation = _Operation(core)
    connection, mailbox, head = core.connection, core.mailbox, core.chain.head

    def leave() -> None:
        _require_open(core)
        if target is connection.turn:
            return operation.succeed()
        head.fire("channel_unregistered")
        try:
            _require_open(core)  # A handler may just have closed it.
            # Under the target's lock, so that it cannot end between admitting the channel
            # and hearing of it.
            with target.jobs.lock:
                if not target.jobs.admit(awaited=True):
                    raise LoopClosedError(f"{target.name} is shutting down")
                resume_timers = suspend_timers(core.chain.nodes())
                connection.leave_loop()
                mailbox.leave_for(target)
                target.jobs.post(arrive, resume_timers)
        except Exception:
            head.fire("channel_registered")
            raise

    def arrive(resume_timers: Callable[[], None]) -> None:
        mailbox.arrive()
        connection.join_loop(target)
        resume_timers()
        head.fire("channel_registered")
        operation.succeed()
        mailbox.catch_up()

    await operation.perform(leave)


async def detach(core: Core) -> tuple[socket.socket, bytes]:
    while True:
        if result := await _release(core):
            return result
        await drain(core)


async def _release(core: Core) -> tuple[socket.socket, bytes] | None:
    """None if there is something to drain first."""
    operation = _Operation(core)
    connection, mailbox = core.connection, core.mailbox

    def release() -> None:
        if connection.writer.tls is not None:
            raise RuntimeError("a TLS channel cannot be detached: its keys cannot leave with it")
        core.flush()
        if connection.lost_output or connection.dropped_write:
            raise output_error(mailbox)
        _require_open(core)
        if mailbox.has_backlog(0) or connection.writer.has_unsent() or core.is_sending_file():
            return operation.succeed()
        unread = connection.reader.take()  # Datagrams cannot be given back as bytes.
        held = core.chain.take_buffered() + (unread if type(unread) is bytes else b"")
        connection.detach()
        # Handlers of the user's own may give up what they hold only as they are removed.
        mailbox.close_future().add_done_callback(
            lambda _: operation.succeed((connection.sock, mailbox.take_raw(False)[0] + held))
        )

    def discard(unwanted: tuple[socket.socket, bytes] | None) -> None:
        if unwanted is not None:
            unwanted[0].close()

    result: tuple[socket.socket, bytes] | None = await operation.perform(release, discard=discard)
    return result


async def start_tls(
    core: Core, context: ssl.SSLContext, server_side: bool, hostname: str | None, timeout: float
) -> None:
    connection, mailbox = core.connection, core.mailbox
    operation = _Operation(core, connection.abort)

    def begin() -> None:
        if core.is_sending_file():
            raise RuntimeError("a file is being sent on this channel: wait for send_file() first")
        core.flush()
        if connection.output is not Output.OPEN:
            raise output_error(mailbox)
        _require_open(core)
        tls = shake_hands(
            connection, context, finish, server_side=server_side, hostname=hostname, timeout=timeout
        )
        raw, has_decoded = mailbox.take_raw(True)
        tls.ahead = raw + core.chain.take_buffered() + tls.ahead
        if has_decoded:
            connection.abort(PeerError("the peer sent plaintext where TLS was to begin"))

    def finish(error: BaseException | None) -> None:
        if error is None:
            return operation.succeed()
        if connection.error is None:
            error = closed_error(mailbox)
        elif server_side and isinstance(error, ssl.SSLError):
            cause, error = error, HandshakeError(error.errno, f"the TLS handshake failed: {error}")
            error.__cause__ = cause
        elif server_side and isinstance(error, TimeoutError):
            error = HandshakeTimeoutError(*error.args)
        operation.fail(about(mailbox, error))

    try:
        # At once, so that on the channel's loop no read can come before it.
        await operation.perform(begin, at_once=True)
    except interruptions():
        mailbox.call(core.abort, False)
        raise


async def send_file(core: Core, file: BinaryFile, offset: int, count: int | None) -> int:
    mailbox, region = core.mailbox, FileRegion(file, offset, count)

    def finish(error: BaseException | None) -> None:
        if error is None:
            operation.succeed(region.sent)
        elif error is region.failure:
            operation.fail(error)
        else:
            operation.fail(broken_error(mailbox, error))

    operation = _Operation(core, lambda: core.withdraw_file(region))
    region.on_done = finish
    try:
        sent: int = await operation.perform(lambda: core.send_file(region), at_once=True)
    except interruptions():
        if region.sent:
            mailbox.call(core.abort, True)
        raise
    finally:
        region.update_position()
    return sent
