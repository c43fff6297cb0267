"""The two sides of a layer over a connection. Loop thread only."""

from __future__ import annotations

from typing import Any, Protocol

CLOSE_TIMEOUT = 10.0


class Face:
    """Hears from a connection: the pipeline, an asyncio transport, or TLS below either."""

    __slots__ = ()

    def on_data(self, data: Any) -> None:
        pass

    def on_eof(self) -> None:
        pass

    def on_writability(self) -> None:
        pass

    def on_loop_closing(self, sink: Sink) -> None:
        """Close gracefully, since the loop is about to end."""
        sink.close(CLOSE_TIMEOUT)

    def on_closed(self, error: BaseException | None) -> None:
        """The last call, from a callback of its own, never from within another."""


class Sink(Protocol):
    """Takes a face's output: the connection itself, or TLS over it."""

    def write(self, data: Any, /) -> None: ...

    def flush(self) -> None: ...

    def shutdown_output(self) -> None: ...

    def close(self, timeout: float, /) -> None: ...
