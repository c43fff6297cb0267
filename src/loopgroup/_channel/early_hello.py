"""A TLS ClientHello that arrives before start_tls() is called. The channel's loop only.

The decoders get it like any other bytes, and may make frames of it, or fail. So a copy is kept
for start_tls() until one of those frames is received, and a failure is put off for a while.
"""

from __future__ import annotations

from collections.abc import Callable

from .._pipeline import timers
from .._pipeline.timers import HandlerTimer, Owner
from .._socket.reader import BY_HELD_ERROR

_FIXED_BYTES = {0: 0x16, 1: 3, 5: 1, 6: 0, 9: 3}  # Of every hello, by position.
_LONGEST = 64 * 1024
# Seconds that a failure waits for start_tls(): if all those bytes have come, and if only some.
_LONG_WAIT, _SHORT_WAIT = 10.0, 1.0


def may_be_hello(data: bytes | bytearray) -> bool:
    fixed = (data[at] == value for at, value in _FIXED_BYTES.items() if at < len(data))
    return len(data) <= _LONGEST and all(fixed)


class EarlyHello:
    def __init__(self, channel: Owner, start: bytes | bytearray, place: int) -> None:
        self._channel = channel
        self.raw = bytearray(start)
        self.place = place  # How many messages had been made before it.
        self._failures: list[Callable[[], object]] = []
        self.timer: HandlerTimer | None = None

    def is_possible(self, received: int) -> bool:
        return received <= self.place and may_be_hello(self.raw)

    def is_likely(self) -> bool:
        """Or else it may be only a short frame, which a handler has taken."""
        return len(self.raw) > max(_FIXED_BYTES) or bool(self._failures)

    def hold(self, failure: Callable[[], object], on_timeout: Callable[[None], None]) -> None:
        self._failures.append(failure)
        if self.timer is None:
            wait = _LONG_WAIT if len(self.raw) > max(_FIXED_BYTES) else _SHORT_WAIT
            self.timer = HandlerTimer(self._channel, wait, on_timeout)
            timers.resume(self.timer)
            self._channel.connection.set_paused(BY_HELD_ERROR, True)

    def end(self, is_used: bool) -> None:
        failures, self._failures = self._failures, []
        if self.timer is not None:
            self.timer.cancel()
            self._channel.connection.set_paused(BY_HELD_ERROR, False)
        for failure in () if is_used else failures:
            failure()
