import os
import signal
import sys

import pytest
from support import BACKENDS, opencl, oracle, pocl, sizes
from support.guard import hostile_arena

from nnkiln.backends.cpu.host import calling, executable
from nnkiln.runtime import general

# The suite neither reads nor fills the user's disk cache. The cache's own tests turn it on, in a folder of theirs.
os.environ["NNKILN_CACHE_MB"] = "0"
os.environ.update(pocl.SETTINGS)
# A shell's background job starts with Ctrl-C ignored, and the tests that send one would never end.
signal.signal(signal.SIGINT, signal.default_int_handler)

_IS_HERE = {"linux": sys.platform == "linux", "unix": sys.platform != "win32", "windows": sys.platform == "win32"}
_NEEDING_LINUX = ["graph/test_mapping.py", "nnapi/test_execution.py", "fuzz"]
_NEEDING_LINUX += [f"{door}/test_c_library.py" for door in ("litert", "nnapi")]
_NEEDING_LINUX += [f"safety/test_{name}.py" for name in ("fuzzing", "limits", "memory_limits")]
collect_ignore = [] if _IS_HERE["linux"] else _NEEDING_LINUX


def pytest_runtest_setup(item):
    for system, is_here in _IS_HERE.items():
        if item.get_closest_marker(system) and not is_here:
            pytest.skip(f"it is for {system}")


@pytest.fixture(autouse=True, scope="session")
def hostile_arenas():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable, "aligned_zeros", hostile_arena)
        patch.setattr(calling, "aligned_zeros", hostile_arena)
        yield


@pytest.fixture(autouse=True, scope="session")
def general_programs_fail_loudly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(general, "give_up", sizes.give_up_loudly)
        yield


@pytest.fixture(autouse=True, scope="session")
def opencl_under_test():
    """Device buffers start full of garbage, long serial kernels run on the device, and a test that lacks one skips."""
    from nnkiln.backends.opencl import backend, driver, obstacles, queues
    from nnkiln.backends.opencl.devices import choose_device

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queues.Queue, "allocate", opencl.full_of_garbage)
        patch.setattr(obstacles, "MOST_SERIAL_STATEMENTS", 1 << 200)
        patch.setattr(driver, "build", opencl.quick_build)
        patch.setattr(backend, "choose_device", lambda wanted: opencl.require() or choose_device(wanted))
        patch.setattr(backend, "_miscompiled_operator", lambda index: "")  # tests count builds, and spoil drivers
        if opencl.MODE == "gpu":
            opencl.pretend(patch, opencl.as_gpu)
        yield


@pytest.fixture(autouse=True)
def cpu_tests_leave_opencl_out(request, monkeypatch):
    """So do all but one of the runs of a test that is repeated for each instruction set."""
    isa = request.getfixturevalue("isa") if "isa" in request.fixturenames else "portable"
    if request.path.parent.name == "cpu" or isa != "portable":
        monkeypatch.setattr(oracle, "COMPILED", ["cpu"])


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def builds(monkeypatch):
    """The programs that the compiled back end is asked to compile during the test."""
    from nnkiln.backends.cpu import CpuBackend
    from nnkiln.backends.opencl import OpenClBackend

    def record(kind):
        build = kind.compile
        monkeypatch.setattr(kind, "compile", lambda self, program: programs.append(program) or build(self, program))

    programs = []
    record(CpuBackend)
    record(OpenClBackend)
    return programs
