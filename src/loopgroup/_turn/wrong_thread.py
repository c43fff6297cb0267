"""What becomes of a call that belongs on a loop's thread, and is made on another."""

from __future__ import annotations

import asyncio
import os
import sys
import sysconfig
import threading
import traceback
from contextvars import Context
from types import FrameType
from typing import Any

from .._bridge.witness import note_wrong_thread
from .._compat.asyncio import callbacks_of, spare_iteration
from .._errors import WrongThreadError, logger
from .._locks import Lock

SHARING_REMEDY = (
    "Share something made for it: loopgroup.Lock, Event, Semaphore, CapacityLimiter, "
    "create_memory_object_stream or Broadcast, or aiologic's (pip install 'loopgroup[sync]'). "
    "Or give each loop its own (loopgroup.LoopLocal, group.open_per_loop), or hand the call over "
    "(loop.run, group.run_on_host)."
)

_VARIABLE = "LOOPGROUP_WRONG_THREAD"
_PLUMBING = ("loopgroup", "anyio", "trio", "outcome", *sys.stdlib_module_names)
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))


class WrongThreadPolicy:
    """One for a group, so that its loops do not each warn of the same line."""

    def __init__(self, mode: str | None) -> None:
        source = "wrong_thread"
        if mode is None:
            source, mode = _VARIABLE, os.environ.get(_VARIABLE, "").strip().lower() or "warn"
        if mode not in ("warn", "raise"):
            raise ValueError(f"{source} must be 'warn' or 'raise', not {mode!r}")
        self._raises = mode == "raise"
        self._lock = Lock()
        self._warned_of: set[tuple[str, int]] = set()  # Any thread, holding _lock.

    def complain(self, call: str, owner_id: int, *, must_raise: bool) -> None:
        """Raise, or else warn, once for each place in the user's code."""
        if self._raises or must_raise:
            raise refusal(call, owner_id)
        frame = sys._getframe()
        while frame.f_back is not None and _package_of(frame) == "loopgroup":
            frame = frame.f_back
        spare_iteration(frame)
        place = _users_place(frame)
        note_wrong_thread(call, *place)
        with self._lock:
            if place in self._warned_of:
                return
            self._warned_of.add(place)
        logger.warning(
            "%s It was handed to its owner, but what is shared may not be thread-safe. %s "
            "Called from:\n%s",
            _describe(call, owner_id),
            SHARING_REMEDY,
            "".join(traceback.format_stack(frame)).rstrip(),
        )


def refusal(call: str, owner_id: int) -> WrongThreadError:
    return WrongThreadError(f"{_describe(call, owner_id)} {SHARING_REMEDY}")


def pass_on_if_done(callback: Any, args: tuple[Any, ...], context: Context | None) -> None:
    """If a refused call was for a future's callback, have that future's loop run them all.

    A future cannot be set twice, and drops its other callbacks at the first error. A task that
    missed the wake-up could not even be cancelled.
    """
    if len(args) != 1 or not asyncio.isfuture(future := args[0]) or not future.done():
        return
    # Some versions of asyncio still list the one that is being scheduled.
    others = [each for each in callbacks_of(future) if each[0] is not callback]
    for each, its_context in [(callback, context), *others]:
        future.get_loop().call_soon_threadsafe(each, future, context=its_context)


def _describe(call: str, owner_id: int) -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    return (
        f"Non-thread-safe call: {call} was made on thread {threading.current_thread().name}, "
        f"but belongs on {names.get(owner_id, owner_id)}. Something of that loop's is shared "
        "between threads."
    )


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _users_place(innermost: FrameType) -> tuple[str, int]:
    """The nearest line of the program's own; failing that, of an installed package's."""
    places = [
        (frame.f_code.co_filename, line)
        for frame, line in traceback.walk_stack(innermost)
        if _package_of(frame) not in _PLUMBING
    ]
    own = [place for place in places if not place[0].startswith(_INSTALLED)]
    return (own or places or [("", 0)])[0]
