"""The handle on a running service."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

import anyio

from .._bridge.cancellation import interruptions, raise_alone, wait_regardless
from .._bridge.waiter import Waiter
from .._checks import require_seconds
from .._interrupts import protected
from .._loop.this_thread import this_thread
from .service import Service


@dataclass(frozen=True)
class ServerStatistics:
    """A server's counters."""

    connections: int
    """Open now, including those still in their handshake."""
    accepted: int
    refused: int
    """Closed at once, because `max_connections` were open."""
    peer_errors: int
    """Connections that ended in a reset, a failed handshake or a `PeerError`."""
    handler_errors: int
    """Other exceptions, from handlers and pipelines."""


class Server:
    """What `serve_tcp` and its kin report through `task_status`. Any thread may use it."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def __repr__(self) -> str:
        return f"<Server on {self.address!r}>"

    @property
    def address(self) -> Any:
        """What `getsockname()` gives for the listener, or for the first if there are several."""
        return self._service.addresses[0]

    @property
    def port(self) -> int | Any:
        """None for a Unix socket."""
        # Typed as the standard library's stubs would: a TCP server's caller need not check.
        return self.address[1] if isinstance(self.address, tuple) else None

    def statistics(self) -> ServerStatistics:
        registry = self._service.registry
        return ServerStatistics(*(getattr(registry, f.name) for f in fields(ServerStatistics)))

    def stop_accepting(self) -> None:
        """Close the listener. Open connections, and `serve_tcp`, go on."""
        self._service.stop_accepting()

    @protected
    async def drain(self, timeout: float | None = None) -> None:
        """Stop accepting, tell the connections, and wait for them. Then `serve_tcp` returns.

        After `timeout`, or if this is cancelled, those that are left are closed at once.
        It waits for every handler, so one that awaits it holds up its own drain until then:
        start it there with `current_loop().execute(server.drain)`.
        """
        if timeout is not None:
            require_seconds(timeout, "timeout")
        service = self._service
        service.begin_draining()
        ended = Waiter()
        service.ended.add_done_callback(ended.wake)
        try:
            with anyio.move_on_after(timeout):
                await ended.wait()
                for dependent in service.dependents:
                    await dependent.drained.wait()
                return
        except interruptions() as interruption:
            service.abort()
            if this_thread.loop is not None:
                raise  # The caller may be one of the handlers, and would wait for itself.
            if held := await wait_regardless(ended, interruption):
                raise_alone(held)
            raise
        service.abort()
        await ended.wait()
