"""Our log lines go wherever uvicorn's do, unless the configuration gives them a place."""

import logging

from .._errors import logger

_THEIRS = logging.getLogger("uvicorn.error")


class _BesideUvicorn(logging.Handler):
    copied_level = logging.NOTSET  # The thread that is starting or ending the server.

    def emit(self, record: logging.LogRecord) -> None:
        _THEIRS.callHandlers(record)


def follow_uvicorn() -> None:
    """Call it after whatever may have configured logging: the flags, and the app's import."""
    logger.disabled = False  # As dictConfig() leaves every logger that it is not told of.
    if not logger.handlers:
        logger.addHandler(_BesideUvicorn())
        logger.propagate = False
    ours = logger.handlers[0]
    # Any other level is the user's own choice.
    if isinstance(ours, _BesideUvicorn) and logger.level in (logging.NOTSET, ours.copied_level):
        ours.copied_level = _THEIRS.getEffectiveLevel()
        logger.setLevel(ours.copied_level)
