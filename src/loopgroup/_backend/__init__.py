"""The anyio backend: which loops get it, and what it does for each of anyio's calls."""

from .._aio.private import AsyncioLoop
from .choice import choose_backend, log_choice
from .named import register_name


def register() -> None:
    register_name()
    AsyncioLoop.choose_backend = choose_backend
    AsyncioLoop.log_backend = staticmethod(log_choice)
