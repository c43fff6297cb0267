"""Dropping the spent places of a list that serves as a queue."""

from typing import Any


def drop_front(items: list[Any], count: int) -> None:
    del items[:count]
