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

    def on_broken(self) -> bool:
        """Sending has failed during a pause. Return whether to stay open for the unread input."""
        return False

    def waiting_bytes(self) -> int:
        """What has been written to this receiver, and has yet to reach the connection."""
        return 0

    def on_loop_closing(self) -> bool:
        """Return whether it is closing the connection. If not, the loop does."""
        return False

    def on_closed(self, error: BaseException | None) -> None:
        """The last call, from a callback of its own, never from within another."""
