"""How many threads this process can really keep busy."""

import math
import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Rounds a quota down: a process that overspends it is stopped for the rest of each period."""
    return max(1, math.floor(min(allowed_cores(), cgroup_quota(_CGROUPS, _read(_MEMBERSHIP)))))


def cgroup_quota(root: Path, membership: str) -> float:
    """The tightest CPU limit, in cores, on the groups that `membership` lists and on those above them."""
    quota = math.inf
    for line in filter(None, membership.split("\n")):
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for folder in (root / controllers / part for part in (group, *group.parents)):
            version_1 = f"{_read(folder / 'cpu.cfs_quota_us')} {_read(folder / 'cpu.cfs_period_us')}"
            limit = (_read(folder / "cpu.max") or version_1).split()
            if len(limit) == 2 and all(map(str.isdigit, limit)) and int(limit[1]):
                quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
