"""Where Linux tells a process's limits on CPU time and memory."""

import os
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def folders_of(controller: str) -> Iterator[Path]:
    """Those of this process's groups, in version 1 or 2, and of all groups above them."""
    for line in filter(None, read(_MEMBERSHIP).split("\n")):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_ROOT / controllers / part for part in (group, *group.parents))


def read(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
