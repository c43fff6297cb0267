"""Argument checks that raise at the call and say what to do."""

import inspect
import math
from collections.abc import Coroutine


def require_function(fn: object, name: str = "fn") -> None:
    if callable(fn):
        return
    if isinstance(fn, Coroutine):
        fn.close()  # Spares the caller a second, misleading "never awaited" warning.
        raise TypeError(
            f"{name} must be a function, not a coroutine object: "
            "pass `fn, arg` rather than `fn(arg)`"
        )
    raise TypeError(f"{name} must be a function, not {type(fn).__name__}")


def require_plain_function(fn: object, name: str) -> None:
    require_function(fn, name)
    if inspect.iscoroutinefunction(fn):
        raise TypeError(
            f"{name} must be a plain function, not `async def`: "
            "start async work from it with loop.execute()"
        )


def require_number(value: float, name: str) -> None:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number of seconds, not {type(value).__name__}")
    if math.isnan(value):
        raise ValueError(f"{name} is NaN: pass a number of seconds, or math.inf for never")


def require_seconds(value: float, name: str, *, allow_zero: bool = True) -> None:
    require_number(value, name)
    if value < 0 or (value == 0 and not allow_zero):
        least = "0 or more" if allow_zero else "more than 0"
        raise ValueError(f"{name} must be {least} seconds, not {value}")


def require_count(value: int, name: str, *, least: int = 1) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be a whole number, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
