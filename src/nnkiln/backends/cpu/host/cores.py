"""How many threads this process can really keep busy, and how large a core's cache is."""

import ctypes
import math
import os
import struct
import sys
from itertools import takewhile
from pathlib import Path

from nnkiln.graph.cgroups import allowed_cores, folders_of, read

USUAL_CACHE_BYTES = 512 << 10
_DEVICES = Path("/sys/devices")
_SLOW = 0.6  # of the fastest core's capacity. A Cortex-A55 beside an A76 has 0.4, and the middle of three kinds 0.8.
_CPU_SET = struct.Struct("<18xB13x")  # Windows' record of a core, with its class of efficiency
_L2 = Path("/sys/devices/system/cpu/cpu0/cache/index2")


def cache_bytes() -> int:
    """A core's share of its L2."""
    size, sharers = read(_L2 / "size"), read(_L2 / "shared_cpu_map").replace(",", "")
    try:
        threads = int(read(_L2.parents[1] / "topology" / "thread_siblings").replace(",", ""), 16).bit_count()
        return (int(size.strip().removesuffix("K")) << 10) * threads // int(sharers, 16).bit_count()
    except (ValueError, ZeroDivisionError):  # not Linux, or it does not say
        return USUAL_CACHE_BYTES


def usable_cores() -> int:
    """Rounds a quota down: a process that overspends it is stopped for the rest of each period."""
    return max(1, math.floor(min(allowed_cores(), _cgroup_quota())))


def default_threads() -> int:
    """Where a CPU has slow cores too, every layer would wait for those. Systems put busy threads on the fast ones."""
    return min(usable := usable_cores(), _fast_cores() or usable)


def _fast_cores() -> int:
    """Of those allowed; zero if the system does not say."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int(0), ctypes.c_size_t(4)
        name, query = b"hw.perflevel0.logicalcpu", ctypes.CDLL(None).sysctlbyname
        query(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
        return count.value
    if sys.platform == "win32":
        records, size = ctypes.create_string_buffer(1 << 16), ctypes.c_uint32(0)
        ctypes.CDLL("kernel32").GetSystemCpuSetInformation(records, len(records), ctypes.byref(size), None, 0)
        classes = [rank for (rank,) in _CPU_SET.iter_unpack(records[: size.value - size.value % _CPU_SET.size])]
        return classes.count(max(classes, default=0))
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    if listed := read(_DEVICES / "cpu_core/cpus").strip():  # Intel's
        ranges = (list(map(int, part.split("-"))) for part in listed.split(","))
        return len(allowed & {core for ends in ranges for core in range(ends[0], ends[-1] + 1)})
    texts = (read(_DEVICES / f"system/cpu/cpu{core}/cpu_capacity").strip() for core in allowed)
    capacities = list(map(int, takewhile(str.isdecimal, texts)))
    least = _SLOW * max(capacities, default=0)
    return sum(capacity > least for capacity in capacities)


def _cgroup_quota() -> float:
    """The tightest CPU limit, in cores."""
    quota = math.inf
    for folder in folders_of("cpu"):
        version_1 = f"{read(folder / 'cpu.cfs_quota_us')} {read(folder / 'cpu.cfs_period_us')}"
        limit = (read(folder / "cpu.max") or version_1).split()
        if len(limit) == 2 and all(map(str.isdigit, limit)) and int(limit[1]):
            quota = min(quota, int(limit[0]) / int(limit[1]))
    return quota
