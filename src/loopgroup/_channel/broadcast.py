"""Writing one message to many channels, with one post for each other loop."""

from __future__ import annotations

from typing import Any

from .._turn.turn import Turn
from .core import Core
from .mailbox import Mailbox
from .weights import size_of, snapshot

# What may wait beyond `max_backlog` for a member whose peer is not the one that lags.
_LOOP_ALLOWANCE = 8 * 1024 * 1024


def broadcast(
    members: tuple[Core, ...], message: Any, exclude: Core | None, max_backlog: int
) -> tuple[int, list[Core]]:
    """Return how many it was given to, and those that are too slow for it."""
    message = snapshot(message)
    call = (None, message, size_of(message, 0))
    count = 0
    slow: list[Core] = []
    elsewhere: dict[Turn, list[Mailbox]] = {}
    try:
        for core in members:
            mailbox, writer = core.mailbox, core.connection.writer
            if core is exclude or core.connection.closing:
                continue
            if (
                writer.is_stalled and writer.buffered() > max_backlog
            ) or mailbox.backlog() > max_backlog + _LOOP_ALLOWANCE:
                slow.append(core)
                continue
            count += 1
            if mailbox.is_owner():
                core.write_and_flush(message)
                continue
            turn = mailbox.enqueue(call)
            mailboxes = elsewhere.get(turn)
            if mailboxes is None:
                mailboxes = elsewhere[turn] = []
            mailboxes.append(mailbox)
    finally:
        for turn, mailboxes in elsewhere.items():
            if not turn.jobs.post(_run_next, mailboxes):
                for mailbox in mailboxes:
                    mailbox.abandon(turn)
    return count, slow


def _run_next(mailboxes: list[Mailbox]) -> None:
    for mailbox in mailboxes:
        mailbox.run_next()
