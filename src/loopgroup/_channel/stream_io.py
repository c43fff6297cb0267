"""The receiving and sending of a channel's streams, for a task on any thread.

Each call acts after the last point at which it can be cancelled, on the caller's own thread.
So a call that is cancelled has done nothing.
"""

from __future__ import annotations

from typing import Any

import anyio

from .. import _trio as trio
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import checkpoint, checkpoint_under, is_trio_task
from .._socket.outbound import as_bytes
from .blame import input_error, output_error
from .core import Core
from .inbox import NOTHING
from .refusals import current_sender
from .weights import size_of, snapshot

_CLOSED = "this stream was closed"


class StreamIO:
    __slots__ = ("_core", "_is_exclusive", "_mailbox", "is_receiving", "is_sending", "told_of_loss")

    def __init__(self, core: Core, is_exclusive: bool) -> None:
        self._core = core
        self._mailbox = core.mailbox
        self._is_exclusive = is_exclusive
        # Only to tell a byte stream's callers of their mistake. Two threads that both get past
        # one of these do no harm, since the mailbox has its own lock.
        self.is_receiving = self.is_sending = False
        self.told_of_loss = False  # Any thread may set it, and none clears it.

    async def receive(self, max_bytes: int, is_iterating: bool) -> Any:
        """A whole message if `max_bytes` is 0, and otherwise some bytes."""
        if self.is_receiving:
            raise anyio.BusyResourceError("reading from")
        self.is_receiving = self._is_exclusive
        mailbox = self._mailbox
        try:
            while True:
                refusals = mailbox.refusals
                if refusals:
                    self.raise_refusal(False)
                waiter = mailbox.enter_receiver(refusals)
                if waiter is None:
                    await checkpoint()
                else:
                    try:
                        await waiter.wait()
                    except BaseException:
                        mailbox.leave_receiver(waiter)
                        raise
                if mailbox.is_stream_closed:
                    raise anyio.ClosedResourceError(_CLOSED)
                is_over = mailbox.is_input_over  # First: nothing is put once this is true.
                message = mailbox.take(max_bytes)
                if message is not NOTHING:
                    if not max_bytes or message:  # To a byte stream, an empty frame is nothing.
                        return message
                elif is_over:
                    raise self._end_of_input(is_iterating)
        finally:
            self.is_receiving = False

    def _end_of_input(self, is_iterating: bool) -> Exception:
        """Apart, since a frame that raises one of its own variables forms a cycle with it."""
        error = input_error(self._mailbox)
        is_clean_end = is_iterating and isinstance(error, anyio.EndOfStream)
        return StopAsyncIteration() if is_clean_end else error

    async def send(self, item: Any) -> None:
        """NOTHING only waits, as any other item would."""
        if self._is_exclusive and type(item) is not bytes and item is not NOTHING:
            item = as_bytes(item)
        self.begin_sending()
        mailbox = self._mailbox
        has_waited = False
        # Trio can yield without being cancelled, so there the bytes need not wait for that.
        is_trio = self._is_trio_task()
        yields_last = is_trio and mailbox.is_owner()
        try:
            if yields_last:
                await trio.lowlevel.checkpoint_if_cancelled()
            else:
                await checkpoint_under(is_trio)
            if mailbox.is_owner():
                mailbox.run_posted()
            if mailbox.is_output_over() or not mailbox.is_writable():
                has_waited = True
                await _wait_for_room(self, self._core)
            if mailbox.refusals:
                self.raise_refusal(True)
            if item is NOTHING:
                mailbox.refuse_if_forked()
            elif mailbox.is_owner():
                if has_waited:
                    mailbox.run_posted()
                self._core.send(item)
            else:
                args = (snapshot(item), current_sender())
                mailbox.post(self._core.send_for, args, size_of(item, 0))
            if yields_last:
                await trio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self.is_sending = False
            if has_waited:
                mailbox.wake_senders()

    def _is_trio_task(self) -> bool:
        host = self._mailbox.known_host()
        return is_trio_task() if host is None else host.is_trio

    def begin_sending(self) -> None:
        if self.is_sending:
            raise anyio.BusyResourceError("writing to")
        self.is_sending = self._is_exclusive

    def require_output(self) -> None:
        mailbox = self._mailbox
        mailbox.refuse_if_forked()
        if mailbox.is_stream_closed:
            raise anyio.ClosedResourceError(_CLOSED)
        if mailbox.is_eof_asked:
            raise anyio.ClosedResourceError("EOF was already sent on this stream")
        if mailbox.is_output_over():
            self.told_of_loss = True
            raise output_error(mailbox)

    def raise_refusal(self, or_for_ended: bool) -> None:
        if self._mailbox.refusals and self._core.refusals is not None:
            self._core.refusals.raise_for_caller(or_for_ended=or_for_ended)


async def _wait_for_room(stream: StreamIO, core: Core) -> None:
    mailbox = core.mailbox
    stream.require_output()
    await wait_until(
        mailbox.senders(),
        lambda: mailbox.is_output_over() or mailbox.is_writable(),
        lambda: mailbox.call(core.flush),  # Unflushed writes count too, and would never leave.
    )
    stream.require_output()
