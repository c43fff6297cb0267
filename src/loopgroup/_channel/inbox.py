"""The messages that have passed a pipeline's last handler, and the tasks that wait for them."""

from __future__ import annotations

from typing import Any

from .._bridge.parking_lot import ParkingLot
from .._locks import Lock, is_interpreted
from .fifo import Fifo

# Reading pauses when this much is waiting, and resumes at half.
_LIMIT = 256 * 1024
_OVERHEAD = 64  # Of each message, which bounds a flood of tiny ones too.
_IS_INTERPRETED = is_interpreted(lambda: None)

NOTHING = object()


class Decoded:
    """What a handler made. Anything that is not wrapped in this is the peer's own bytes."""

    __slots__ = ("message", "size")

    def __init__(self, message: Any, size: int) -> None:
        self.message = message
        self.size = size


class Inbox:
    """Any thread, holding _lock. Numbers and flags may be read without it, as a snapshot."""

    __slots__ = ("_entries", "_lock", "is_full", "made", "received", "receivers", "weight")

    _lock: Lock

    def __init__(self) -> None:
        if _IS_INTERPRETED:  # Compiled, it is a C mutex, which needs no making and is quicker.
            setattr(self, "_lock", Lock())  # noqa: B010
        self.receivers = ParkingLot()
        self._entries = Fifo()
        self.made = self.received = self.weight = 0
        self.is_full = False

    def put(self, entry: Any) -> bool:
        """Return whether it is full."""
        with self._lock:
            self._entries.append(entry)
            self.made += 1
            self.weight += _weight_of(entry)
            if self.weight >= _LIMIT:
                self.is_full = True
            return self.is_full

    def take(self, max_bytes: int) -> Any:
        """The oldest message, or NOTHING. Unless `max_bytes` is 0, it is cut to that many bytes."""
        with self._lock:
            entry = self._entries.first()
            if entry is None:
                return NOTHING
            message = _message_of(entry)
            if not max_bytes or (type(message) is bytes and len(message) <= max_bytes):
                self._replace_first(None)
                return message
        message, rest = _split(entry, max_bytes)
        with self._lock:
            if self._entries.first() is not entry:  # start_tls() or detach() has taken it.
                return NOTHING
            self._replace_first(rest)
        return message

    def take_raw(self, keeps_decoded: bool) -> tuple[bytes, bool]:
        """The peer's own bytes, and whether there was anything else."""
        raw: list[Any] = []
        decoded: list[Any] = []
        with self._lock:
            while self._entries.count:
                entry = self._entries.pop()
                if type(entry) is Decoded:
                    decoded.append(entry)
                else:
                    raw.append(entry)
            self.weight, self.is_full = 0, False
            if keeps_decoded:
                for entry in decoded:
                    self._entries.append(entry)
                    self.weight += _weight_of(entry)
        return b"".join(raw), bool(decoded)

    def _replace_first(self, rest: Any) -> None:
        self.weight -= _weight_of(self._entries.first())
        if rest is None:
            self._entries.pop()
            self.received += 1
        else:
            self._entries.replace_first(rest)
            self.weight += _weight_of(rest)

    def claim_resumption(self) -> bool:
        """True for the one caller that finds room in a full inbox, and must have reading go on."""
        if not self.is_full or self.weight > _LIMIT // 2:
            return False
        with self._lock:
            was_full, self.is_full = self.is_full, False
        return was_full


def _weight_of(entry: Any) -> int:
    return entry.size + 2 * _OVERHEAD if type(entry) is Decoded else len(entry) + _OVERHEAD


def _message_of(entry: Any) -> Any:
    return entry.message if type(entry) is Decoded else entry


def _split(entry: Any, max_bytes: int) -> tuple[bytes, Any]:
    """Its first bytes, and an entry for the rest, or None."""
    message = _message_of(entry)
    if not isinstance(message, bytes | bytearray | memoryview):
        raise TypeError(
            f"the pipeline produced {type(message).__name__}, which a byte stream cannot "
            "give: use channel.messages(), or serve with messages=True"
        )
    view = memoryview(message).cast("B")
    rest: Any = view[max_bytes:] or None
    if rest is not None and type(entry) is Decoded:
        rest = Decoded(rest, len(rest))
    return bytes(view[:max_bytes]), rest
