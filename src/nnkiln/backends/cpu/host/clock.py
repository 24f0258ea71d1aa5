"""The clock that generated code reads, for profiles and between polls. A kernel may take under a microsecond."""

import ctypes
import sys
import time
from functools import cache

from nnkiln.backends.cpu.host.loader import LoadedCode
from nnkiln.backends.cpu.host.processor import host_identity
from nnkiln.cache import DiskCache
from nnkiln.codegen.llvm.isa import Isa

_ON_WINDOWS = """
define i32 @clock(i32 %ticks_a_second, ptr %moment) nounwind {
  call i32 @QueryPerformanceCounter(ptr %moment)
  %ticks = load i64, ptr %moment
  %rate = zext i32 %ticks_a_second to i64
  %seconds = udiv i64 %ticks, %rate
  %rest = urem i64 %ticks, %rate
  %scaled = mul i64 %rest, 1000000000
  %nanoseconds = udiv i64 %scaled, %rate
  %second_word = getelementptr i64, ptr %moment, i64 1
  store i64 %seconds, ptr %moment
  store i64 %nanoseconds, ptr %second_word
  ret i32 0
}
declare i32 @QueryPerformanceCounter(ptr)
"""


@cache
def system_clock() -> tuple[int, int]:
    """The address of a function like `clock_gettime`, and its first argument."""
    if sys.platform == "win32":
        rate = ctypes.c_int64()
        ctypes.CDLL("kernel32").QueryPerformanceFrequency(ctypes.byref(rate))
        return _windows_code().address("clock"), rate.value
    # On macOS, CLOCK_MONOTONIC counts whole microseconds.
    which = time.CLOCK_MONOTONIC_RAW if sys.platform == "darwin" else time.CLOCK_MONOTONIC
    return ctypes.cast(ctypes.CDLL(None).clock_gettime, ctypes.c_void_p).value or 0, which


@cache
def _windows_code() -> LoadedCode:
    from nnkiln.backends.cpu.machine import emit_object

    disk = DiskCache(host_identity())
    return LoadedCode(disk.remember(disk.name("clock"), lambda: emit_object(_ON_WINDOWS, Isa())))
