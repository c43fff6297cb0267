"""Which unsharable handlers are in a pipeline, so that none gets into two."""

from collections.abc import Iterable
from weakref import WeakValueDictionary

from .._locks import global_lock

_lock = global_lock()
# Any thread, holding _lock. The channel of each handler, by the handler's id. Weak, because the
# id is free for reuse once a channel that never closed is collected.
_channels: WeakValueDictionary[int, object] = WeakValueDictionary()


def claim(handlers: Iterable[object], channel: object) -> None:
    keys = [id(handler) for handler in handlers]
    with _lock:
        if len({key for key in keys if key not in _channels}) < len(keys):
            raise ValueError(
                "this handler holds one channel's state and is already in a "
                "pipeline: make a new one for each channel, inside the initializer"
            )
        _channels.update(dict.fromkeys(keys, channel))


def release(handler: object) -> None:
    with _lock:
        _channels.pop(id(handler), None)
