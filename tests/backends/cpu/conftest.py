import pytest

from nnkiln.backends.cpu import runnable_isas


@pytest.fixture(params=runnable_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", request.param)
    return request.param
