"""This machine as LLVM sees it. The disk cache keeps the answer, as loading LLVM would be much of a warm start."""

from functools import cache
from pathlib import Path
from typing import Any

from nnkiln.backends.features import features_seen_by_numpy
from nnkiln.backends.locks import before_any_fork
from nnkiln.cache import DiskCache

_TELLING_FIELDS = ("vendor_id", "cpu family", "model", "flags")


def host_architecture() -> str:
    return str(_description()["triple"]).split("-")[0].replace("arm64", "aarch64")


def host_cpu() -> str:
    return str(_description()["cpu"])


def host_features() -> frozenset[str]:
    return frozenset(_description()["features"])


def host_identity() -> object:
    """All outside nnkiln that code for this machine depends on."""
    import llvmlite  # which may be missing where only the reference runs

    return llvmlite.__version__, _description()


@cache
def _description() -> dict[str, Any]:
    import llvmlite

    marks = _marks_of_x86()
    disk = DiskCache(marks, llvmlite.__version__, llvmlite.__file__) if marks else DiskCache()
    return disk.remember(disk.name("host"), _ask_llvm)


def _marks_of_x86() -> object:
    """What tells this processor from any other that shares the cache; nothing if there is no such thing at hand."""
    try:
        with Path("/proc/cpuinfo").open() as stream:
            first_core = stream.read(1 << 13).partition("\n\n")[0]
        fields = {key.strip(): value for key, _, value in (line.partition(":") for line in first_core.splitlines())}
        return (seen := features_seen_by_numpy()) and ([fields[name] for name in _TELLING_FIELDS], seen)
    except (OSError, KeyError):
        return None


def _ask_llvm() -> dict[str, Any]:
    with before_any_fork():
        import llvmlite.binding as llvm

        try:
            features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
        except RuntimeError:  # it cannot tell on this system
            features = frozenset()
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
        return {"llvm": llvm.llvm_version_info, "triple": triple, "cpu": cpu, "features": features}
