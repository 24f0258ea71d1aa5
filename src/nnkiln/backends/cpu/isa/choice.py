"""Picks the instruction set: the best that the CPU has and gets right, or the one that NNKILN_ISA names."""

import os
import warnings
from functools import cache
from itertools import takewhile

from nnkiln.backends.cpu.host.processor import host_architecture, host_features, host_identity
from nnkiln.backends.cpu.isa.amx import Amx, is_amx_permitted
from nnkiln.backends.cpu.isa.arm_features import arm_features
from nnkiln.backends.cpu.isa.avx2 import Avx2
from nnkiln.backends.cpu.isa.avx512 import Avx512
from nnkiln.backends.cpu.isa.dotprod import DotProduct
from nnkiln.backends.cpu.isa.i8mm import I8mm
from nnkiln.backends.cpu.isa.neon import Neon
from nnkiln.backends.cpu.isa.stand_in import StandIn
from nnkiln.backends.cpu.isa.vnni import Avx512Vnni, AvxVnni
from nnkiln.backends.locks import before_any_fork
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.graph import BackendError

_BEST_FIRST = (Amx(), Avx512Vnni(), Avx512(), AvxVnni(), Avx2(), I8mm(), DotProduct(), Neon(), Isa())
ISAS = {isa.name: isa for isa in _BEST_FIRST}


def _runs_here(isa: Isa) -> bool:
    features = arm_features() if host_architecture() == "aarch64" else host_features()
    is_there = isa.architecture in ("", host_architecture()) and features.issuperset(isa.features)
    return is_there and (not isa.has_matrix_unit or is_amx_permitted())


def _runnable() -> dict[str, Isa]:
    native = [isa for isa in ISAS.values() if _runs_here(isa)]
    imitable = (isa for isa in ISAS.values() if isa.architecture == "x86_64" and not isa.has_matrix_unit)
    missing = [isa for isa in imitable if isa not in native]
    return {isa.name: isa for isa in (*native, *map(StandIn, missing))}


def runnable_isas() -> list[str]:
    """The values that NNKILN_ISA may have on this CPU."""
    return list(_runnable())


def chosen_isa() -> Isa:
    runnable, name = _runnable(), os.environ.get("NNKILN_ISA", "").strip().lower()
    if name and name not in runnable:
        reason = "this CPU lacks" if name in ISAS else "is no instruction set that nnkiln knows"
        raise BackendError(f"NNKILN_ISA is {name!r}, which {reason}. Unset it, or use one of {', '.join(runnable)}.")
    return runnable[name] if name else _first_sound(tuple(isa for isa in runnable.values() if isa.name in ISAS))


@cache
def _first_sound(candidates: tuple[Isa, ...]) -> Isa:
    """The last is the portable set. A verdict holds for as long as the CPU, its system, LLVM and nnkiln do."""

    def faults_before_the_first_sound() -> list[str]:
        with before_any_fork():
            from nnkiln.backends.cpu.isa.trial import fault_of

            return list(takewhile(bool, map(fault_of, candidates[:-1])))

    disk = DiskCache(host_identity(), os.uname().release if hasattr(os, "uname") else "")
    faults = disk.remember(disk.name("trial", [isa.name for isa in candidates]), faults_before_the_first_sound)
    if faults:
        failed = "; ".join(f"{isa.name}: {fault}" for isa, fault in zip(candidates, faults, strict=False))
        message = f"using {candidates[len(faults)].name}, as this CPU failed a known-answer check of {failed}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return candidates[len(faults)]
