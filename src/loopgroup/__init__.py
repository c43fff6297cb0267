"""Netty's EventLoopGroup for trio and anyio programs."""

import importlib as _importlib
import sys as _sys
import typing as _typing

if _sys.platform == "win32":
    raise ImportError("loopgroup does not run on Windows: use Linux, for instance under WSL")

from . import _backend, codecs, handlers, testing
from ._backend.named import new_event_loop
from ._bridge.future import Future, ScheduledFuture
from ._channel.channel import Channel
from ._channel.channel_group import ChannelGroup, SlowPeerError
from ._channel.events import ServerDraining
from ._channel.streams import ByteStream, MessageStream
from ._errors import (
    DeadlockError,
    LoopClosedError,
    PeerError,
    QueueFullError,
    SlowSubscriberError,
    WrongThreadError,
)
from ._group.choosers import least_loaded, round_robin
from ._group.current import current_group
from ._group.group import EventLoopGroup
from ._group.per_loop import PerLoop
from ._group.pool import Pool
from ._group.task_group import TaskGroup
from ._loop.current import LoopLocal, current_loop
from ._loop.dump import LoopRecord, TaskDump, TaskRecord
from ._loop.event_loop import EventLoop, LoopStatistics
from ._loop.rejection import backoff, reject
from ._loop.thread import LoopState
from ._pipeline.context import HandlerContext
from ._pipeline.handler import ChannelHandler
from ._pipeline.pipeline import Pipeline
from ._services.relay import RelayError, relay
from ._services.server import Server, ServerStatistics
from ._sharing.broadcast import Broadcast, Subscription
from ._sharing.memory_stream import (
    MemoryObjectReceiveStream,
    MemoryObjectSendStream,
    create_memory_object_stream,
)
from ._tasks.locks import CapacityLimiter, Event, Lock, Semaphore
from ._turn.strategy import Select, busy_poll

__all__ = [
    "Broadcast",
    "ByteStream",
    "CapacityLimiter",
    "Channel",
    "ChannelGroup",
    "ChannelHandler",
    "DeadlockError",
    "Event",
    "EventLoop",
    "EventLoopGroup",
    "Future",
    "HandlerContext",
    "Lock",
    "LoopClosedError",
    "LoopLocal",
    "LoopRecord",
    "LoopState",
    "LoopStatistics",
    "MemoryObjectReceiveStream",
    "MemoryObjectSendStream",
    "MessageStream",
    "PeerError",
    "PerLoop",
    "Pipeline",
    "Pool",
    "QueueFullError",
    "RelayError",
    "ScheduledFuture",
    "Select",
    "Semaphore",
    "Server",
    "ServerDraining",
    "ServerStatistics",
    "SlowPeerError",
    "SlowSubscriberError",
    "Subscription",
    "TaskDump",
    "TaskGroup",
    "TaskRecord",
    "TrioStream",
    "WrongThreadError",
    "backoff",
    "busy_poll",
    "codecs",
    "create_memory_object_stream",
    "current_group",
    "current_loop",
    "handlers",
    "least_loaded",
    "new_event_loop",
    "reject",
    "relay",
    "round_robin",
    "testing",
]

# These are imported at first use. The modules need extras, so `import *` leaves them out.
if _typing.TYPE_CHECKING:
    from . import asgi as asgi
    from . import prometheus as prometheus
    from ._channel.trio_stream import TrioStream
else:
    _LAZY_MODULES = {
        "asgi": "asgi",
        "prometheus": "prometheus",
        # The names by which the released tests, which must still pass, import these.
        "_anyio_private": "_compat.anyio",
        "_trio_private": "_compat.trio",
    }

    def __dir__():
        return sorted({*globals(), *__all__})

    def __getattr__(name):
        if name == "TrioStream":
            return _importlib.import_module(f"{__name__}._channel.trio_stream").TrioStream
        if name in _LAZY_MODULES:
            return _importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_backend.register()
