"""Tools for testing code that uses loopgroup."""

from ._clock import ManualClock
from ._embedded import EmbeddedChannel

__all__ = ["EmbeddedChannel", "ManualClock"]
