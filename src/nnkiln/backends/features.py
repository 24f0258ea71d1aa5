"""What the processor can do, without LLVM."""

import sys

import numpy as np


def features_seen_by_numpy() -> dict[str, bool]:
    """It has asked the one that we run on, whereas an emulator passes on the real one's /proc/cpuinfo."""
    core = "core" if np.__version__.startswith("1.") else "_core"
    return getattr(sys.modules.get(f"numpy.{core}._multiarray_umath"), "__cpu_features__", {})
