"""How many loops a group has by default."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def gil_is_on() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def default_loop_count() -> int:
    if setting := os.environ.get("LOOPGROUP_LOOPS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"LOOPGROUP_LOOPS is {setting!r}: set it to 1 or more, or unset it")
        return int(setting)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    usable = min([cpus or 1, *_container_quotas()])
    # Under the GIL, one loop runs Python while a second is in the kernel. A third only queues.
    return min(usable, 2) if gil_is_on() else usable


def _container_quotas() -> Iterator[int]:
    """The CPU limits of this process's control group and of those above it."""
    limits = [(_CGROUPS / "cpu/cpu.cfs_quota_us", _CGROUPS / "cpu/cpu.cfs_period_us")]
    folders = [Path()]
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                folders = [own, *own.parents]
    for files in (*limits, *([_CGROUPS / folder / "cpu.max"] for folder in folders)):
        with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
            quota, period = map(int, " ".join(file.read_text() for file in files).split())
            if quota > 0:
                yield math.ceil(quota / period)
