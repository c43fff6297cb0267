"""Whether a new loop of ours gets our anyio backend, or anyio's own.

Nothing of anyio's is changed, and our backend is not imported, until the first loop gets it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

from .._compat import anyio as anyio_names
from .._compat import asyncio_tasks, log_missing
from .._errors import logger

# anyio may change its backends' interface in any minor release. These are the ones that CI tests.
TESTED_RELEASES = ("4.16", "4.17")

_VARIABLE = "LOOPGROUP_ANYIO"
_CONSEQUENCE = "loopgroup's loops use anyio's own backend"

_notices: list[str] = []  # Any thread, one list operation at a time.


def choose_backend(loop: Any) -> None:
    if _reason_for_stock() is None:
        from .backend import attach

        attach(loop)


def log_choice() -> None:
    """Only once a loop runs, so that a server which fails to start says nothing but why."""
    with contextlib.suppress(IndexError):
        logger.info("%s", _notices.pop())


def describe_choice() -> str:
    reason = _reason_for_stock()
    backend = "loopgroup's backend" if reason is None else f"its own backend, because {reason}"
    return f"anyio {_anyio_version()} runs on {backend}"


def _reason_for_stock() -> str | None:
    value = os.environ.get(_VARIABLE, "").strip().lower() or "auto"
    if value not in ("auto", "stock"):
        raise ValueError(
            f"{_VARIABLE} must be 'auto', or 'stock' for anyio's own backend, not {value!r}"
        )
    return f"{_VARIABLE} is 'stock'" if value == "stock" else _incompatibility()


@functools.cache
def _incompatibility() -> str | None:
    """Cached, so that it is logged once."""
    version = _anyio_version()
    if ".".join(version.split(".")[:2]) not in TESTED_RELEASES:
        reason = f"loopgroup's is tested only with anyio {', '.join(TESTED_RELEASES)}"
        _notices.append(f"anyio {version} runs on its own backend, because {reason}")
        return reason
    for project, missing in [("anyio", anyio_names.MISSING), ("asyncio", asyncio_tasks.MISSING)]:
        if missing is not None:
            log_missing(project, missing, _CONSEQUENCE)
            return f"a private name of {project}'s has changed"
    return None


def _anyio_version() -> str:
    from importlib import metadata  # Slow to import.

    try:
        return metadata.version("anyio")
    except metadata.PackageNotFoundError:  # In a frozen program, for instance.
        return "of unknown version"
