"""Writing one message to many channels, with one post for each other loop."""

from __future__ import annotations

from threading import get_ident
from typing import Any

from .._turn.turn import Turn
from .core import Core
from .weights import size_of, snapshot

# What may wait beyond `max_backlog` for a member whose peer is not the one that lags.
_LOOP_ALLOWANCE = 8 * 1024 * 1024


def broadcast(
    members: tuple[Core, ...], message: Any, exclude: Core | None, max_backlog: int
) -> tuple[int, list[Core]]:
    """Return how many it was given to, and those that are too slow for it."""
    message = snapshot(message)
    call = (None, message, size_of(message, 0))
    count, thread_id = 0, get_ident()
    slow: list[Core] = []
    elsewhere: dict[Turn, list[Core]] = {}
    last_turn, batch = None, []
    try:
        for core in members:
            mailbox, writer = core.mailbox, core.connection.writer
            if core is exclude or core.connection.closing:
                continue
            if (writer.is_stalled and writer.buffered() > max_backlog) or mailbox.has_backlog(
                max_backlog + _LOOP_ALLOWANCE
            ):
                slow.append(core)
                continue
            count += 1
            if mailbox.thread_id == thread_id and mailbox.is_owner():
                core.write_and_flush(message)
                continue
            turn = mailbox.enqueue(call)
            if turn is not last_turn:
                if turn not in elsewhere:
                    elsewhere[turn] = []
                last_turn, batch = turn, elsewhere[turn]
            batch.append(core)
    finally:
        for turn, batch in elsewhere.items():
            if not turn.jobs.post_counted(_run_next, batch):
                for core in batch:
                    core.mailbox.abandon(turn)
    return count, slow


def _run_next(batch: list[Core], count: int) -> None:
    for core in batch:
        core.mailbox.run_next(count)
