"""Which loop gets the next piece of work."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence

from .._loop.event_loop import EventLoop
from .._turn.executor import load_of


def round_robin(loops: Sequence[EventLoop]) -> Callable[[], EventLoop]:
    """The default chooser: each loop in turn."""
    # Each next() is atomic, with the GIL or without, so there is no lock to be left held.
    picks = itertools.count()
    return lambda: loops[next(picks) % len(loops)]


def least_loaded(loops: Sequence[EventLoop]) -> Callable[[], EventLoop]:
    """A chooser that picks the loop with the fewest channels and unfinished jobs.

    Equals take turns.
    """
    in_turn = round_robin(loops)

    def choose() -> EventLoop:
        first = in_turn().index
        return min((*loops[first:], *loops[:first]), key=load_of)

    return choose


def stable_hash(key: Hashable) -> int:
    """hash() differs between runs for text, and maps numbers with a stride to few loops."""
    import hashlib  # Only now, since it costs 2 MiB, and most programs place nothing by key.

    if isinstance(key, str):
        data = key.encode(errors="surrogatepass")
    elif isinstance(key, bytes):
        data = key
    else:
        data = b"%x" % (key if isinstance(key, int) else hash(key))
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())
