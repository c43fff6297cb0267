"""Which group this thread belongs to."""

from .._loop.this_thread import this_thread
from .group import EventLoopGroup


def current_group() -> EventLoopGroup:
    """The group of this thread's loop, or the one that the anyio backend opened."""
    group = this_thread.group
    if not isinstance(group, EventLoopGroup):
        raise RuntimeError(
            "this thread belongs to no group: call this from work given to group.run(), "
            'or under anyio.run(backend="loopgroup")'
        )
    return group
