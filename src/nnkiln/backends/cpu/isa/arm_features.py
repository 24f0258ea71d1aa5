"""What an Arm64 CPU can do. LLVM reports no dot products on Linux, and nothing at all on macOS or Windows."""

import ctypes
import sys

_AT_HWCAP, _AT_HWCAP2 = 16, 26
_LINUX_BITS = {"dotprod": (_AT_HWCAP, 20), "i8mm": (_AT_HWCAP2, 13)}
_WINDOWS_DOT = 43
_DARWIN_NAMES = {"dotprod": b"hw.optional.arm.FEAT_DotProd", "i8mm": b"hw.optional.arm.FEAT_I8MM"}


def arm_features() -> frozenset[str]:
    return frozenset(["neon", *filter(_has, _LINUX_BITS)])


def _has(feature: str) -> bool:
    system: str = sys.platform
    if system in ("linux", "android"):
        vector, bit = _LINUX_BITS[feature]
        return bool(
            ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))(vector) >> bit & 1
        )
    if system == "darwin":
        value, size = ctypes.c_int(0), ctypes.c_size_t(4)
        query = ctypes.CDLL(None).sysctlbyname
        query(_DARWIN_NAMES[feature], ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
        return bool(value.value)
    return (
        system == "win32"
        and feature == "dotprod"
        and bool(ctypes.CDLL("kernel32").IsProcessorFeaturePresent(_WINDOWS_DOT))
    )
