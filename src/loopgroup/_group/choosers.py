"""Which loop gets the next piece of work."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Sequence

from .._locks import Lock
from .._loop.event_loop import EventLoop


def round_robin(loops: Sequence[EventLoop]) -> Callable[[], EventLoop]:
    """The default chooser: each loop in turn."""
    count = len(loops)
    mask = count - 1 if count & (count - 1) == 0 else None
    lock = Lock()
    picks = 0  # Any thread, holding lock.

    def choose() -> EventLoop:
        nonlocal picks
        with lock:
            pick, picks = picks, picks + 1
        return loops[pick % count if mask is None else pick & mask]

    return choose


def least_loaded(loops: Sequence[EventLoop]) -> Callable[[], EventLoop]:
    """A chooser that picks the loop with the fewest channels and unfinished jobs.

    Equals take turns.
    """
    in_turn = round_robin(loops)

    def choose() -> EventLoop:
        first = in_turn().index
        return min((*loops[first:], *loops[:first]), key=_load)

    return choose


def _load(loop: EventLoop) -> int:
    return loop._turn.jobs.unfinished + len(loop._turn.connections)


def stable_hash(key: Hashable) -> int:
    """hash() differs between runs for text, and maps numbers with a stride to few loops."""
    if isinstance(key, str):
        data = key.encode(errors="surrogatepass")
    elif isinstance(key, bytes):
        data = key
    else:
        data = b"%x" % (key if isinstance(key, int) else hash(key))
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
