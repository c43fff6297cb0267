"""The options that every way of serving shares."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .._channel.channel import Channel
from .._channel.opening import Initializer
from .._checks import require_count, require_function, require_plain_function, require_seconds


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """What a service does with each connection."""

    handler: Callable[[Any], object] | None = None
    initializer: Initializer | None = None
    messages: bool = False
    protocol_factory: Callable[[], asyncio.BaseProtocol] | None = None
    tls: ssl.SSLContext | None = None
    handshake_timeout: float = 10.0
    max_connections: int | None = None
    on_error: Callable[[BaseException, Channel], object] | None = None

    def __post_init__(self) -> None:
        if self.handler is not None:
            require_function(self.handler, "handler")
        for name in ("initializer", "protocol_factory", "on_error"):
            if getattr(self, name) is not None:
                require_plain_function(getattr(self, name), name)
        uses_channel = self.handler is not None or self.initializer is not None
        if uses_channel == (self.protocol_factory is not None):
            raise ValueError("pass a handler, an initializer or both; or else a protocol_factory")
        if self.messages and self.handler is None:
            raise ValueError("messages=True chooses what the handler gets: pass a handler")
        if self.tls is not None:
            if not isinstance(self.tls, ssl.SSLContext):
                raise TypeError(f"tls must be an ssl.SSLContext, not {type(self.tls).__name__}")
            if self.tls.protocol == ssl.PROTOCOL_TLS_CLIENT:
                raise ValueError(
                    "tls is a client's context: make a server's, with "
                    "ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) and load_cert_chain()"
                )
        require_seconds(self.handshake_timeout, "handshake_timeout", allow_zero=False)
        if self.max_connections is not None:
            require_count(self.max_connections, "max_connections")
