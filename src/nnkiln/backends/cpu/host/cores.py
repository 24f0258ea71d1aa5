"""How many threads this process can really keep busy, and how large a core's cache is."""

import math
import os
from pathlib import Path

from nnkiln.graph.cgroups import folders_of, read

USUAL_CACHE_BYTES = 512 << 10
_L2 = Path("/sys/devices/system/cpu/cpu0/cache/index2")


def cache_bytes() -> int:
    """A core's share of its L2."""
    size, sharers = read(_L2 / "size"), read(_L2 / "shared_cpu_map").replace(",", "")
    try:
        threads = int(read(_L2.parents[1] / "topology" / "thread_siblings").replace(",", ""), 16).bit_count()
        return (int(size.strip().removesuffix("K")) << 10) * threads // int(sharers, 16).bit_count()
    except (ValueError, ZeroDivisionError):  # not Linux, or it does not say
        return USUAL_CACHE_BYTES


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Rounds a quota down: a process that overspends it is stopped for the rest of each period."""
    return max(1, math.floor(min(allowed_cores(), _cgroup_quota())))


def _cgroup_quota() -> float:
    """The tightest CPU limit, in cores."""
    quota = math.inf
    for folder in folders_of("cpu"):
        version_1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        limit = (read(folder / "cpu.max") or version_1).split()
        if len(limit) == 2 and all(map(str.isdigit, limit)) and int(limit[1]):
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota
