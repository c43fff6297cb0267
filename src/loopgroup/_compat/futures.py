"""The private names of `concurrent.futures`."""

import concurrent.futures
from typing import Any, TypeVar

from . import log_missing

T = TypeVar("T")

_HAS_STATE = getattr(concurrent.futures.Future(), "_state", None) == "PENDING"
if not _HAS_STATE:
    log_missing("concurrent.futures", "Future._state", "Ctrl-C can leave a future's lock held")


class BaseFuture(concurrent.futures.Future[T]):
    """For a future that goes from pending to done in one step."""

    if _HAS_STATE:

        def done(self) -> bool:
            # With no lock: one that a Ctrl-C could leave held, or fork() could have caught held.
            return self._state != "PENDING"

    def _get_snapshot(self) -> Any:
        # Since Python 3.15, asyncio.wrap_future() reads a failure here, and not by exception().
        snapshot = super()._get_snapshot()  # type: ignore[misc]
        if self.done() and not self.cancelled():
            self.exception()
        return snapshot


def has_stock_waiters(future: concurrent.futures.Future[Any]) -> bool:
    """Whether `concurrent.futures.wait` or `as_completed` is waiting for it."""
    return bool(getattr(future, "_waiters", ()))
