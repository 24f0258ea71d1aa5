import pytest
from support import opencl


@pytest.fixture(autouse=True, scope="module")
def a_device():
    opencl.require()
