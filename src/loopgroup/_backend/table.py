"""anyio's table of backends, which it consults at the start of every call."""

from __future__ import annotations

from asyncio import _get_running_loop
from typing import Any


class BackendTable(dict):  # type: ignore[type-arg]
    """For "asyncio" it gives the running loop's own backend, if that loop has one."""

    def __getitem__(self, name: str) -> Any:
        if name == "asyncio":
            backend = getattr(_get_running_loop(), "loopgroup_backend", None)
            if backend is not None:
                return backend
        backend = dict.get(self, name)
        if backend is None:
            raise KeyError(name)
        return backend
