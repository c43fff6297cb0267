"""Every private name of the socket module's that loopgroup relies on."""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any

from . import log_missing


def _accept_by_public_name(listener: socket.socket) -> tuple[int, Any]:
    sock, address = listener.accept()
    return sock.detach(), address


accept_descriptor: Callable[[socket.socket], tuple[int, Any]]
"""accept(), without the enums that it spends most of its time on."""
try:
    accept_descriptor = socket.socket._accept  # type: ignore[attr-defined]
except AttributeError as error:
    log_missing("socket", error, "accepting a connection is slower")
    accept_descriptor = _accept_by_public_name
