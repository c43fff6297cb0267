"""Every private name of asyncio's that loopgroup relies on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from . import log_missing


def _running_loop_by_public_name() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


running_loop: Callable[[], asyncio.AbstractEventLoop | None]
"""This thread's running loop, or None."""
try:
    running_loop = asyncio._get_running_loop
except AttributeError as error:
    log_missing("asyncio", error, "calls from outside a loop are slower")
    running_loop = _running_loop_by_public_name


def awaited_by(task: asyncio.Future[Any]) -> tuple[asyncio.Future[Any], ...]:
    """The tasks that wait for this one. Python keeps track of them from 3.14 on."""
    return tuple(getattr(task, "_asyncio_awaited_by", None) or ())
