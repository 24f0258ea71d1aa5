"""What the driver of `pyopencl[pocl]` needs in order to work. It is one build from 2022, and gets no more releases."""

import ctypes
import shutil
from typing import Any

from nnkiln.backends.features import features_seen_by_numpy
from nnkiln.graph import BackendError

_VERSION = "PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
_UNKNOWN_CPU = "x86_64-unknown-linux-gnu-generic"
_CPU_NAME_OFFSET = 0x280  # of `llvm_cpu` in that build's `_cl_device_id`


def drives(handle: Any) -> bool:
    return _VERSION in handle.platform.version


def require_linker() -> None:
    """Without one it aborts the process. Other builds of PoCL bring their own."""
    if not shutil.which("ld"):
        raise BackendError(
            "PoCL links kernels with `ld`, which is not on PATH. Install binutils, or use another `device` or "
            'backend="cpu".'
        )


def name_unknown_cpu(handle: Any) -> None:
    """Its LLVM calls a newer CPU, such as Zen 5, "generic", and its clang then builds nothing.

    It has no setting for the name, so that is overwritten in place, by one of at most seven letters.
    """
    if drives(handle) and handle.version.endswith(_UNKNOWN_CPU):
        name = ctypes.POINTER(ctypes.c_char * 8).from_address(handle.int_ptr + _CPU_NAME_OFFSET).contents
        has = features_seen_by_numpy().get
        name.value = b"skx" if has("AVX512_SKX") else b"haswell" if has("AVX2") else b"x86-64"
