import os

import numpy as np
import pytest
from support import BACKENDS
from support.guard import guarded

from nnkiln.backends.llvm import executable
from nnkiln.backends.llvm.memory import ALIGNMENT, aligned_zeros

# The suite neither reads nor fills the user's disk cache. The cache's own tests turn it on, in a folder of theirs.
os.environ["NNKILN_CACHE_MB"] = "0"


@pytest.fixture(autouse=True, scope="session")
def hostile_arenas():
    """Every arena and scratch area of the CPU back end starts full of garbage, and ends at an unmapped page."""

    def allocate(shape):
        [size] = shape
        if size > 1 << 28:  # the tests of running out of memory
            return aligned_zeros(shape)
        return guarded(np.full(size + -size % ALIGNMENT, 0xFF, np.uint8))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "aligned_zeros", allocate)
        yield


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def builds(monkeypatch):
    """The programs that the CPU back end is asked to compile during the test."""
    from nnkiln.backends.llvm import CpuBackend

    programs, build = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, program: programs.append(program) or build(self, program))
    return programs
