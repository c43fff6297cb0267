"""Parsers that read straight through, however their input is split."""

from __future__ import annotations

from collections.abc import Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

# It yields how many bytes it needs next, is sent exactly those, and returns its result.
Parser: TypeAlias = Generator[int, bytes, T]
