import pytest

from nnkiln.backends.cpu.host.processor import host_identity


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The disk cache is on, in this folder, which does not exist yet."""
    host_identity()  # asked once a process: its entry would fall to whichever test came first
    monkeypatch.setenv("NNKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("NNKILN_CACHE_MB")
    return tmp_path / "cache"


@pytest.fixture
def entries(folder):
    """Lists the cache's files but for the kernels', the largest first."""
    return lambda: sorted(set(folder.glob("*/*")) - set(folder.glob("*/kernels")), key=lambda p: -p.lstat().st_size)
