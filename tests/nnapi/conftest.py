import pytest
from nnapi.library import Library
from support.needs import require_c_library_tools

from nnkiln import nnapi
from nnkiln.nnapi.c.build import build_library


@pytest.fixture(scope="session")
def nn(tmp_path_factory):
    """The C library, loaded into this process."""
    require_c_library_tools()
    return Library(build_library(tmp_path_factory.mktemp("library"))[0])


@pytest.fixture(params=["cpu", "reference"])
def device(request):
    return next(device for device in nnapi.devices() if device.backend == request.param)
