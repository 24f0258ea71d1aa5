"""Refuses what cannot fit before it is allocated. A system that overcommits would grant it, then end the process."""

import ctypes
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from nnkiln.graph import cgroups
from nnkiln.graph.errors import OutOfMemory

UNCHECKED_BYTES = 1 << 26  # asking the system takes less than a hundredth of the time that filling these does
_MEMINFO, _STATUS = Path("/proc/meminfo"), Path("/proc/self/status")
_unchecked = 0


def require(nbytes: int, subject: str | Callable[[], str]) -> None:
    """Raise OutOfMemory unless the process may take `nbytes` more, for `subject`."""
    global _unchecked
    _unchecked += nbytes
    if _unchecked < UNCHECKED_BYTES:
        return
    _unchecked = 0
    left, limit = min(room(), default=(nbytes, ""))
    if nbytes > left:
        raise OutOfMemory(
            f"there is not enough memory for {subject if isinstance(subject, str) else subject()}: that takes about "
            f"{amount(nbytes)}, and {limit} leaves {amount(max(left, 0))}"
        )


def trim_heap() -> None:
    """After large temporaries. glibc keeps what a thread has freed, even once that thread has ended."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def amount(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 1 << 30 else f"{nbytes / 2**20:,.1f} MiB"


def room() -> Iterator[tuple[int, str]]:
    """The bytes that each limit leaves, and its name. Windows needs none of this: it refuses what it cannot give."""
    machine = _figures(_MEMINFO)
    if "MemAvailable" in machine:
        yield 1024 * (machine["MemAvailable"] + machine.get("SwapFree", 0)), "the machine"
    else:
        with suppress(AttributeError, ValueError, OSError):
            yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), "the machine"
    folders = list(cgroups.folders_of("memory"))
    swap = min([1024 * machine.get("SwapFree", 0), *_left_in(folders, "swap.max", "swap.current")])
    for folder in folders:
        figures = _figures(folder / "memory.stat")
        for limit, usage, prefix, extra in (
            ("max", "current", "", swap + figures.get("slab_reclaimable", 0)),
            ("limit_in_bytes", "usage_in_bytes", "total_", swap),
            ("memsw.limit_in_bytes", "memsw.usage_in_bytes", "total_", 0),  # version 1 limits the sum with swap
        ):
            cached = sum(figures.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            for left in _left_in([folder], limit, usage):
                yield left + cached + extra, "the process's cgroup"
    if sys.platform == "linux":
        import resource

        for kind, field, flag in ((resource.RLIMIT_AS, "VmSize", "v"), (resource.RLIMIT_DATA, "VmData", "d")):
            if (allowed := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
                yield allowed - 1024 * _figures(_STATUS).get(field, 0), f"`ulimit -{flag}`"


def _left_in(folders: list[Path], limit: str, usage: str) -> Iterator[int]:
    for folder in folders:
        if (most := cgroups.read(folder / f"memory.{limit}").strip()).isdigit():
            yield int(most) - int(cgroups.read(folder / f"memory.{usage}") or 0)


def _figures(path: Path) -> dict[str, int]:
    return {name: int(number) for name, number in re.findall(r"^(\w+):?\s+(\d+)", cgroups.read(path), re.MULTILINE)}
