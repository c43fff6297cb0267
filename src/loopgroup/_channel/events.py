"""The user events that the core itself fires."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ServerDraining:
    """The user event that a server's connections get when it begins to drain."""
