"""Whether a turn waits for I/O."""

import enum


class Select(enum.Enum):
    """What `select_strategy(has_jobs)` tells a turn to do about I/O."""

    WAIT = "sleep until there is something to do"
    POLL = "look for I/O without sleeping"
    SKIP = "send what was flushed, and do not look"


def wait_when_idle(has_jobs: bool) -> Select:
    """The default select strategy: sleep unless something is queued."""
    return Select.POLL if has_jobs else Select.WAIT


def busy_poll(has_jobs: bool) -> Select:
    """A select strategy that never sleeps: it spends a core to save each wake-up."""
    return Select.POLL
