"""Our log lines go wherever uvicorn's do, unless the configuration gives them a place."""

import logging

from .._errors import logger

_THEIRS = logging.getLogger("uvicorn.error")


class _BesideUvicorn(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _THEIRS.callHandlers(record)


def follow_uvicorn() -> None:
    """Call it after whatever may have configured logging: the flags, and the app's import."""
    logger.disabled = False  # As dictConfig() leaves every logger that it is not told of.
    if not logger.handlers:
        logger.addHandler(_BesideUvicorn())
        logger.propagate = False
        logger.setLevel(logger.level or _THEIRS.getEffectiveLevel())
