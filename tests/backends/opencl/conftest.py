import pytest
from support import opencl, oracle

from nnkiln.backends.opencl import driver


@pytest.fixture(autouse=True, scope="module")
def checks_on_opencl_alone():
    opencl.require()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(oracle, "COMPILED", ["opencl"])
        yield


@pytest.fixture
def built(monkeypatch):
    """Each source or binary that the driver is given during the test."""
    codes, build = [], driver.build
    monkeypatch.setattr(driver, "build", lambda index, code, options: codes.append(code) or build(index, code, options))
    return codes


@pytest.fixture
def traffic(monkeypatch):
    return opencl.Traffic(monkeypatch)


@pytest.fixture(params=["pinned", "mapped"])
def way(request, monkeypatch):
    """The device has memory of its own, or shares the host's."""
    opencl.pretend(monkeypatch, opencl.with_own_memory if request.param == "pinned" else opencl.with_shared_memory)
    return request.param


@pytest.fixture
def disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("NNKILN_CACHE_MB", "100")
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path))
