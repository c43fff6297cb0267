"""What a connection tells its user. Loop thread only."""

from __future__ import annotations

from typing import Any


class Receiver:
    """A channel, an asyncio protocol's adapter, or whoever is still setting one of them up."""

    __slots__ = ()

    def on_data(self, data: Any) -> None:
        pass

    def on_demand(self) -> None:
        """Data is wanted again, and this receiver had said that it holds some back."""

    def on_eof(self) -> None:
        pass

    def on_writability(self) -> None:
        pass

    def on_drained(self) -> None:
        """Everything flushed has gone, as it had asked to be told."""

    def on_loop_closing(self) -> None:
        """Close the connection, or else it is closed with the default timeout."""

    def on_closed(self, error: BaseException | None) -> None:
        """The last call, from a callback of its own, never from within another."""
