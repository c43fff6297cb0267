"""Saying what to do about the errors that asyncio and trio raise for a shared object."""

from __future__ import annotations

import traceback

import anyio

from .._bridge.waiter import in_trio
from .._compat.anyio import backend_module
from .wrong_thread import SHARING_REMEDY

_OTHER_LOOP = (
    "This comes of sharing an asyncio object, or something built on one, between loops. "
    f"{SHARING_REMEDY}"
)
_OUTSIDE_TRIO = (
    "This called trio on a loop that runs asyncio. If it used an object that was made under "
    "trio, such as a trio host's anyio.Event, the cause is sharing, and no option helps. "
    f'{SHARING_REMEDY} Otherwise use anyio there, or open the group with library="trio".'
)
_OUTSIDE_ASYNCIO = (
    "This awaited asyncio under trio. If it used an object that was made under asyncio, such "
    f"as an asyncio host's anyio.Event, the cause is sharing. {SHARING_REMEDY} Otherwise use "
    'anyio there, or open the group with library="asyncio".'
)
_SYMPTOMS = {
    "is bound to a different event loop": _OTHER_LOOP,
    "attached to a different loop": _OTHER_LOOP,
    "belongs to a different loop": _OTHER_LOOP,
    "trio.run received unrecognized yield message": _OUTSIDE_ASYNCIO,
    "must be called from async context": _OUTSIDE_TRIO,
}
# What anyio's asyncio objects raise when they look for the running task, and find none.
_NO_ASYNCIO_TASK = ("no running event loop", "cannot create weak reference to 'NoneType'")


def explain_sharing(error: BaseException) -> None:
    """Add a note to each error of that kind, however deep in a group or behind a wrapper."""
    if isinstance(error, anyio.BrokenResourceError) and isinstance(error.__cause__, OSError):
        return  # A reset, which is how many a served handler ends.
    seen: set[int] = set()
    unseen = [error]
    while unseen:
        each = unseen.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, BaseExceptionGroup):
            unseen += each.exceptions
        elif (note := _note_for(each)) and note not in getattr(each, "__notes__", ()):
            each.add_note(note)
        if each.__cause__ is not None:
            unseen.append(each.__cause__)


def _note_for(error: BaseException) -> str | None:
    if isinstance(error, AttributeError) and error.name in ("task", "runner"):
        return _OUTSIDE_TRIO if _came_from(error, "trio.") else None
    if type(error) not in (RuntimeError, TypeError, ValueError) or not error.args:
        return None
    message = error.args[0] if isinstance(error.args[0], str) else ""
    if message.startswith(_NO_ASYNCIO_TASK) and _came_from(error, backend_module("asyncio")):
        return _OUTSIDE_ASYNCIO if _came_from(error, "trio.") or in_trio() else None
    return next((note for symptom, note in _SYMPTOMS.items() if symptom in message), None)


def _came_from(error: BaseException, module: str) -> bool:
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(module) for frame in frames)
