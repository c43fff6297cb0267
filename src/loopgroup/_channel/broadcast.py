"""Writing one message to many channels, with one post for each other loop."""

from __future__ import annotations

from typing import Any

from .._clock import monotonic
from .._pipeline.order import WRITE
from .._turn.turn import Turn
from .core import Core
from .outbox import Request

# What may wait beyond `max_backlog` for a member whose peer is not the one that lags.
_LOOP_ALLOWANCE = 8 * 1024 * 1024


def broadcast(
    members: tuple[Core, ...],
    message: Any,
    exclude: Core | None,
    max_backlog: int,
    lag_mark: int,
    extra: int,
) -> tuple[int, list[Core], set[Turn]]:
    """Return how many it was given to, those that are too slow for it, and the loops that lag.

    A loop lags if more than `lag_mark` bytes wait for it, and may be `extra` further behind.
    """
    request = Request(None, message, WRITE)
    count = 0
    slow: list[Core] = []
    lagging: set[Turn] = set()
    elsewhere: dict[Turn, list[Core]] = {}
    last_turn, batch = None, []
    try:
        for core in members:
            if core is exclude or core.connection.closing:
                continue
            writer = core.connection.writer
            backlog = writer.buffered() + core.waiting_bytes()
            if backlog > max_backlog and _is_slow(core, max_backlog, extra):
                slow.append(core)
                continue
            if backlog > lag_mark and _waiting_for_loop(core) > lag_mark:
                lagging.add(core.turn())
            count += 1
            if core.is_owner():
                core.ask(None, request.argument, WRITE)
                continue
            core.refuse_if_forked()
            core.open_outbox().add(request)
            turn = core.turn()
            if turn is not last_turn:
                if turn not in elsewhere:
                    elsewhere[turn] = []
                last_turn, batch = turn, elsewhere[turn]
            batch.append(core)
    finally:
        for turn, batch in elsewhere.items():
            if not turn.jobs.post_or_update(_run_outboxes, batch, monotonic()):
                for core in batch:
                    core.abandon(turn)
    return count, slow, lagging


def _is_slow(core: Core, max_backlog: int, extra: int) -> bool:
    writer, outbox = core.connection.writer, core.open_outbox()
    if writer.is_stalled and writer.buffered() + outbox.held_weight() > max_backlog:
        return True
    return outbox.backlog() > max_backlog + _LOOP_ALLOWANCE + extra


def _waiting_for_loop(core: Core) -> int:
    writer, outbox = core.connection.writer, core.open_outbox()
    unsent = 0 if writer.is_stalled else writer.outbound.flushed_size
    return unsent + outbox.weight - outbox.held_weight()


def _run_outboxes(batch: list[Core], until: float) -> None:
    for core in batch:
        core.run_outbox(until)
