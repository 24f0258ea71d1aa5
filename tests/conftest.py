import pytest
from support import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def builds(monkeypatch):
    """The programs that the CPU back end is asked to compile during the test."""
    from nnkiln.backends.llvm import CpuBackend

    programs, build = [], CpuBackend.build
    monkeypatch.setattr(CpuBackend, "build", lambda self, program: programs.append(program) or build(self, program))
    return programs
