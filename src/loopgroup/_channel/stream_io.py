"""The receiving and sending of a channel's streams, for a task on any thread.

Each call acts after the last point at which it can be cancelled, on the caller's own thread.
So a call that is cancelled has done nothing.
"""

from __future__ import annotations

from typing import Any

import anyio

from .. import _trio as trio
from .._bridge.lag import FEEDER, mark_feeder, waiting_senders
from .._bridge.parking_lot import wait_until
from .._bridge.waiter import (
    Host,
    Waiter,
    checkpoint,
    checkpoint_under,
    is_trio_task,
    new_waiter,
    running_task,
)
from .._pipeline.order import CALL
from .._socket.outbound import as_bytes
from .._socket.reader import BY_HELD_ERROR
from .._socket.states import Ending
from .core import Core
from .errors import input_error, output_error
from .inbox import NOTHING, Inbox

_EOF, _STREAM_CLOSE = int(Ending.EOF), int(Ending.STREAM_CLOSE)


async def receive(core: Core, max_bytes: int, is_iterating: bool) -> Any:
    """A whole message if `max_bytes` is 0. Otherwise some bytes, for one task at a time."""
    inbox = _begin_receiving(core, max_bytes)
    message = NOTHING
    try:
        while message is NOTHING:
            waiter = _enter(core, inbox)
            if waiter is None:
                await checkpoint()
            else:
                try:
                    await waiter.wait()
                except BaseException:
                    inbox.receivers.leave(waiter)
                    raise
            message = _take(core, inbox, max_bytes, is_iterating)
        return message
    finally:
        _end_receiving(core, message is NOTHING)


def _begin_receiving(core: Core, max_bytes: int) -> Inbox:
    if core.is_receiving:
        raise anyio.BusyResourceError("reading from")
    core.refuse_if_forked()
    core.is_receiving = max_bytes > 0
    return core.open_inbox()


def _end_receiving(core: Core, was_interrupted: bool) -> None:
    core.is_receiving, core.was_interrupted = False, was_interrupted


def _enter(core: Core, inbox: Inbox) -> Waiter | None:
    """Put the calling task in line, unless there is no need for it to wait."""
    raise_send_error(core, False)
    if _is_ready(core, inbox):
        return None
    waiter = new_waiter(_known_host(core))
    inbox.receivers.append(waiter)  # Before looking again, so that a change cannot slip between.
    has_error = core.send_errors is not None and core.send_errors.has_callers()
    if _is_ready(core, inbox) or has_error:
        inbox.receivers.leave(waiter)
        return None
    if core.connection.reader.pauses & BY_HELD_ERROR:
        core.post(core.forget_hello, None, CALL)
    return waiter


def _is_ready(core: Core, inbox: Inbox) -> bool:
    return (inbox.weight > 0 or core.is_input_over()) and not _is_held(core)


def _is_held(core: Core) -> bool:
    """A pause would not do, since the inbox may have thousands of frames already."""
    return core.is_held and not core.is_closed and core.ending != _STREAM_CLOSE


def _take(core: Core, inbox: Inbox, max_bytes: int, is_iterating: bool) -> Any:
    require_stream(core)
    if _is_held(core):
        return NOTHING
    is_over = core.is_input_over()  # First: nothing is put once this is true.
    message = inbox.take(max_bytes)
    if inbox.claim_resumption():
        core.ask(core.follow_inbox, None, CALL)
    if message is NOTHING:
        if is_over:
            raise _end_of_input(core, is_iterating)
        return NOTHING
    feeder = FEEDER.get()
    if feeder is None or feeder() is not core:
        mark_feeder(core)
    return message if not max_bytes or message else NOTHING  # A byte stream skips empty frames.


def _known_host(core: Core) -> Host | None:
    """The calling task's, if the channel's loop can tell."""
    return core.connection.turn.host if core.is_owner() else None


def _end_of_input(core: Core, is_iterating: bool) -> Exception:
    """Apart, since a frame that raises one of its own variables forms a cycle with it."""
    error = input_error(core)
    is_clean_end = is_iterating and isinstance(error, anyio.EndOfStream)
    return StopAsyncIteration() if is_clean_end else error


async def send(core: Core, item: Any, is_bytes: bool) -> None:
    """NOTHING only waits, as any other item would."""
    if is_bytes and type(item) is not bytes and item is not NOTHING:
        item = as_bytes(item)
    begin_sending(core, is_bytes)
    has_waited = False
    # Trio can yield without being cancelled, so there the bytes need not wait for that.
    is_trio = _is_trio_task(core)
    yields_last = is_trio and core.is_owner()
    try:
        if yields_last:
            await trio.lowlevel.checkpoint_if_cancelled()
        else:
            await checkpoint_under(is_trio)
        if not _has_room(core):
            has_waited = True
            await _wait_for_room(core)
        _send(core, item)
        if yields_last:
            await trio.lowlevel.cancel_shielded_checkpoint()
    finally:
        end_sending(core, has_waited)


def _is_trio_task(core: Core) -> bool:
    host = _known_host(core)
    return is_trio_task() if host is None else host.is_trio


def _has_room(core: Core) -> bool:
    core.may_send_now()  # What other threads have asked comes first, and may change the answer.
    return not core.is_output_over() and core.is_writable()


def _send(core: Core, item: Any) -> None:
    raise_send_error(core, True)
    if item is NOTHING:
        core.refuse_if_forked()
    else:
        core.send(item)


async def _wait_for_room(core: Core) -> None:
    require_output(core)
    task = id(running_task())
    if not core.is_owner():
        waiting_senders[task] = lambda: not _waits_for_peer(core)
    try:
        await wait_until(
            core.open_outbox().senders,
            lambda: core.is_output_over() or core.is_writable(),
            core.ask_for_flush,  # Unflushed writes count too, and would never leave.
        )
    finally:
        waiting_senders.pop(task, None)
    require_output(core)


def _waits_for_peer(core: Core) -> bool:
    tls = core.connection.writer.tls
    return core.connection.writer.is_stalled or (tls is not None and not tls.is_established)


def begin_sending(core: Core, is_exclusive: bool) -> None:
    if core.is_sending:
        raise anyio.BusyResourceError("writing to")
    core.is_sending = is_exclusive


def end_sending(core: Core, has_waited: bool) -> None:
    core.is_sending = False
    if has_waited:
        core.wake_senders()


def require_stream(core: Core) -> None:
    if core.ending == _STREAM_CLOSE:
        raise anyio.ClosedResourceError("this stream was closed")


def require_output(core: Core) -> None:
    core.refuse_if_forked()
    require_stream(core)
    if core.ending == _EOF:
        raise anyio.ClosedResourceError("EOF was already sent on this stream")
    if core.is_output_over():
        core.told_of_loss = True
        raise output_error(core)


def raise_send_error(core: Core, or_for_ended: bool) -> None:
    if core.send_errors is not None:
        core.send_errors.raise_for_caller(or_for_ended=or_for_ended)
