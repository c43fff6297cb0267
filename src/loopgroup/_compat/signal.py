"""The functions behind `signal`'s, which convert to enums at many times the cost of the calls."""

from . import log_missing

try:
    from _signal import getsignal as getsignal  # type: ignore[import-not-found]
    from _signal import signal as signal
except ImportError as error:
    log_missing("signal", error, "calls from the main thread are slower")
    from signal import getsignal as getsignal
    from signal import signal as signal
