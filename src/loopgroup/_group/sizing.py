"""How many loops a group has by default."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from .._locks import gil_is_on

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def default_loop_count() -> int:
    if setting := os.environ.get("LOOPGROUP_LOOPS", "").strip():
        if not setting.isdecimal() or int(setting) < 1:
            raise ValueError(f"LOOPGROUP_LOOPS is {setting!r}: set it to 1 or more, or unset it")
        return int(setting)
    # Under the GIL, one loop runs Python while a second is in the kernel. A third only queues.
    return min(usable_cpus(), 2) if gil_is_on() else usable_cpus()


def usable_cpus() -> int:
    return min([_cpu_count() or 1, *_container_quotas()])


def _cpu_count() -> int | None:
    if (override := os.environ.get("PYTHON_CPU_COUNT", "")).isdecimal():
        return int(override)
    if sys.version_info >= (3, 13):
        return os.process_cpu_count()  # It knows of `-X cpu_count` too.
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def _container_quotas() -> Iterator[int]:
    """The CPU limits of this process's control group and of those above it."""
    version_1 = version_2 = Path()
    with contextlib.suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                version_2 = Path(path.lstrip("/"))
            elif "cpu" in controllers.split(","):
                version_1 = Path(path.lstrip("/"))
    for root, own, names in (
        (_CGROUPS / "cpu", version_1, ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
        (_CGROUPS, version_2, ("cpu.max",)),
    ):
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
                text = " ".join((root / folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield math.ceil(quota / period)
