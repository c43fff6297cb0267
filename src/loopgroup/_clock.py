"""Real time, as the kernel's waits and the compiled modules count it.

Tools such as freezegun replace `time.monotonic`, and every copy of it that they find in a module.
A deadline that was read from such a clock might never come.
"""

import functools
import time
from collections.abc import Callable

_CLOCK = getattr(time, "CLOCK_UPTIME_RAW", time.CLOCK_MONOTONIC)  # The first is macOS's.
monotonic: Callable[[], float] = functools.partial(time.clock_gettime, _CLOCK)
