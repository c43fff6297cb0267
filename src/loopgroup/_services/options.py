"""The options that every way of serving shares."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from .._channel.channel import Channel, Initializer
from .._checks import require_count, require_function, require_plain_function, require_seconds
from .._selectors.contract import Addresses
from .server_names import Certificates, require_server_context
from .socket_options import SocketOption


class Library(Protocol):
    """Another library's servers, which have copies of the listeners and serve the connections."""

    def open(self, sock: socket.socket, addresses: Addresses) -> None:
        """On the chosen loop. The connection has its place in the registry."""

    def before_last_accept(self) -> None: ...

    def after_last_accept(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """What a service does with each connection."""

    handler: Callable[[Any], object] | None = None
    initializer: Initializer | None = None
    messages: bool = False
    protocol_factory: Callable[[], asyncio.BaseProtocol] | None = None
    library: Library | None = None
    tls: ssl.SSLContext | Certificates | None = None
    proxy_protocol: bool = False
    handshake_timeout: float = 10.0
    socket_options: tuple[SocketOption, ...] = ()
    max_connections: int | None = None
    on_error: Callable[[BaseException, Channel], object] | None = None

    def __post_init__(self) -> None:
        if self.handler is not None:
            require_function(self.handler, "handler")
        for name in ("initializer", "protocol_factory", "on_error"):
            if getattr(self, name) is not None:
                require_plain_function(getattr(self, name), name)
        uses_channel = self.handler is not None or self.initializer is not None
        if self.library is None and uses_channel == (self.protocol_factory is not None):
            raise ValueError("pass a handler, an initializer or both; or else a protocol_factory")
        if self.messages and self.handler is None:
            raise ValueError("messages=True chooses what the handler gets: pass a handler")
        if self.tls is not None and not isinstance(self.tls, Certificates):
            require_server_context(self.tls, "tls")
        require_seconds(self.handshake_timeout, "handshake_timeout", allow_zero=False)
        if self.max_connections is not None:
            require_count(self.max_connections, "max_connections")
