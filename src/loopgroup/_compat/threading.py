"""The private names of `threading`'s locks."""

import _thread

from . import log_missing

_reinit = getattr(_thread.RLock, "_at_fork_reinit", None)
if _reinit is None:
    log_missing("threading", "RLock._at_fork_reinit", "a forked child may find a lock held")


def renew_after_fork(lock: _thread.RLock) -> None:
    if _reinit is not None:
        _reinit(lock)


def is_held_here(lock: _thread.RLock) -> bool:
    """Whether the calling thread holds this RLock. `threading.Condition` asks the same way."""
    return bool(lock._is_owned())  # type: ignore[attr-defined]
