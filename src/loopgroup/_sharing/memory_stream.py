"""anyio's memory object streams, with ends that work from any loop, host or thread."""

from __future__ import annotations

import math
import warnings
from threading import get_ident
from typing import Generic, Self, TypeVar

from anyio.abc import ObjectReceiveStream, ObjectSendStream
from anyio.streams.memory import MemoryObjectStreamStatistics

from .._bridge.cancellation import arm_again, cancel_requests, interruptions, one_time_part
from .._bridge.waiter import checkpoint_in_memory, running_task
from .._interrupts import protected
from .buffer import Buffer, End, Request

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


class _LeakWarning:
    """A stream has no finalizer of its own, because a Ctrl-C that lands in one is lost."""

    def __init__(self, stream: object, end: End) -> None:
        self._message = f"Unclosed <{type(stream).__name__} at {id(stream):x}>"
        self._end = end

    def __del__(self) -> None:
        if not self._end.is_closed:
            warnings.warn(self._message, ResourceWarning, stacklevel=1)


class _Stream:
    def __init__(self, buffer: Buffer, end: End) -> None:
        self._buffer = buffer
        self._end = end
        self._leak_warning: _LeakWarning | None = _LeakWarning(self, end)

    @protected
    def clone(self) -> Self:
        """Another handle on this end. The end is closed when all of its handles are."""
        return type(self)(self._buffer, self._buffer.open_end(self._end.sends, self._end))

    @protected
    def close(self) -> None:
        """Close this handle. Tasks that wait on it get `anyio.ClosedResourceError`."""
        self._buffer.close_end(self._end, 0 if running_task() is None else get_ident())
        self._leak_warning = None

    async def aclose(self) -> None:
        self.close()

    @protected
    def statistics(self) -> MemoryObjectStreamStatistics:
        return self._buffer.statistics()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class MemoryObjectSendStream(_Stream, ObjectSendStream[T_contra]):
    """The sending end of `create_memory_object_stream()`."""

    @protected
    def send_nowait(self, item: T_contra) -> None:
        """From any thread. Raises `anyio.WouldBlock` if there is no room."""
        self._buffer.put(self._end, item, 0)

    @protected
    async def send(self, item: T_contra) -> None:
        """Wait for room. The item was sent if this returns, and not if it is cancelled."""
        await checkpoint_in_memory()
        while (request := self._buffer.send(self._end, item)) is not None:
            requests = cancel_requests()
            try:
                await request.wait()
            except BaseException as error:
                if not _leave(self._buffer, request) or not isinstance(error, interruptions()):
                    raise
                # Too late, and a caller that was told otherwise would send it again.
                if held := one_time_part(error, requests):
                    arm_again(held, None)
                return
            if _leave(self._buffer, request):
                return


class MemoryObjectReceiveStream(_Stream, ObjectReceiveStream[T_co]):
    """The receiving end of `create_memory_object_stream()`."""

    @protected
    def receive_nowait(self) -> T_co:
        """From any thread. Raises `anyio.WouldBlock` if there is no item."""
        item: T_co = self._buffer.get(self._end, 0)
        return item

    @protected
    async def receive(self) -> T_co:
        """Wait for an item. If this is cancelled, the item is left for the next call."""
        await checkpoint_in_memory()
        item: T_co
        while type(item := self._buffer.receive(self._end)) is Request:
            request: Request = item
            requests = cancel_requests()
            try:
                await request.wait()
            except BaseException as error:
                # A scope cancels again at the next checkpoint, so an item can be returned.
                if not isinstance(error, interruptions()) or one_time_part(error, requests):
                    _give_up_receiving(self._buffer, request)
                    raise
                if not _leave(self._buffer, request):
                    raise
            else:
                if not _leave(self._buffer, request):
                    continue
            item = request.item
            break
        return item


class create_memory_object_stream(
    tuple[MemoryObjectSendStream[T], MemoryObjectReceiveStream[T]], Generic[T]
):
    """Like anyio's, but each end may be used on any loop and any host, by many at once.

    `create_memory_object_stream[int](10)` also gives the items a type.

    Args:
        max_buffer_size: How many items it holds before `send()` waits, or `math.inf`.
        item_type: Ignored, and deprecated as in anyio.
    """

    def __new__(  # type: ignore[misc]
        cls, max_buffer_size: float = 0, item_type: object = None
    ) -> tuple[MemoryObjectSendStream[T], MemoryObjectReceiveStream[T]]:
        # Programs and tests match these messages, so they are anyio's.
        if not isinstance(max_buffer_size, int) and max_buffer_size != math.inf:
            raise ValueError("max_buffer_size must be either an integer or math.inf")
        if max_buffer_size < 0:
            raise ValueError("max_buffer_size cannot be negative")
        if item_type is not None:
            message = "The item_type argument has been replaced by create_memory_object_stream[T]"
            warnings.warn(message, DeprecationWarning, stacklevel=2)
        return _open_ends(Buffer(max_buffer_size))


@protected
def _open_ends(buffer: Buffer) -> tuple[MemoryObjectSendStream[T], MemoryObjectReceiveStream[T]]:
    return (
        MemoryObjectSendStream(buffer, buffer.open_end(True, None)),
        MemoryObjectReceiveStream(buffer, buffer.open_end(False, None)),
    )


_leave = protected(Buffer.leave)
_give_up_receiving = protected(Buffer.give_up)
