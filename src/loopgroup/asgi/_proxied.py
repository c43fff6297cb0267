"""Giving uvicorn the addresses in a PROXY header."""

from __future__ import annotations

import asyncio
from typing import Any


class BehindProxy(asyncio.Protocol):
    """Prepares the transport, and hands it to `successor`. The connection's loop only.

    uvicorn asks the socket for both addresses, and so would learn the balancer's. Only when
    there is no socket does it read `peername` and `sockname`, and then only if they are pairs.
    """

    def __init__(self, successor: asyncio.Protocol) -> None:
        self._successor = successor

    def connection_made(self, transport: Any) -> None:
        extra = transport.extra
        del extra["socket"]
        for name in ("peername", "sockname"):
            if isinstance(extra[name], tuple):
                extra[name] = extra[name][:2]
        transport.set_protocol(self._successor)
        self._successor.connection_made(transport)
