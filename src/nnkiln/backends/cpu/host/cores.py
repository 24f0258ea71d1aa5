"""How many threads this process can really keep busy."""

import math
import os

from nnkiln.graph.cgroups import folders_of, read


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
