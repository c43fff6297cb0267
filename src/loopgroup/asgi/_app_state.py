"""Noticing that one loop's lifespan has replaced what another's put in `app.state`."""

from __future__ import annotations

from collections.abc import Mapping

from .._errors import logger

_PLAIN_VALUES = (str, bytes, int, float)


class AppStateWatch:
    """Told of each lifespan's start-up in turn, by one task."""

    def __init__(self) -> None:
        self._state: object = None
        self._contents: dict[str, object] = {}
        self._reported: set[str] = set()

    def started(self, app: object, loop_name: str) -> None:
        state = getattr(app, "state", None)
        before = self._contents if state is self._state else {}
        self._state, self._contents = state, _contents(state)
        replaced = {
            key
            for key, old in before.items()
            if key not in self._reported and _differs(old, self._contents.get(key, old))
        }
        if replaced:
            self._reported |= replaced
            logger.warning(
                "the lifespan on %s overwrote %s, which another loop's lifespan had set, so every "
                "loop now uses this loop's: serve with --app-per-loop, or yield it from the "
                "lifespan and read it from request.state",
                loop_name,
                ", ".join(f"app.state.{key}" for key in sorted(replaced)),
            )


def _contents(state: object) -> dict[str, object]:
    holder = getattr(state, "_state", state)  # Where Starlette and Litestar keep it.
    return dict(holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {}))


def _differs(old: object, new: object) -> bool:
    return old != new if type(old) is type(new) in _PLAIN_VALUES else old is not new
