"""Names the processor, without which a timing says little."""

import ctypes
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^(?:model name|Model|Hardware)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1].strip()
    if sys.platform == "darwin":
        name, size = ctypes.create_string_buffer(256), ctypes.c_size_t(255)
        ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, ctypes.c_size_t(0))
        return name.value.decode() or platform.machine()
    return platform.processor() or platform.machine()
