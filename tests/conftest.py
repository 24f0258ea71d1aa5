import os

import pytest
from support import BACKENDS
from support.guard import hostile_arena

from nnkiln.backends.llvm import executable

# The suite neither reads nor fills the user's disk cache. The cache's own tests turn it on, in a folder of theirs.
os.environ["NNKILN_CACHE_MB"] = "0"


@pytest.fixture(autouse=True, scope="session")
def hostile_arenas():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "aligned_zeros", hostile_arena)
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
