"""How the suite uses OpenCL: as a second compiled back end, on the default device. NNKILN_TEST_OPENCL changes that.

off        leaves it to the tests that name it
optimized  has PoCL optimise the kernels, as it does for a user
gpu        does the same, and has them generated as for a small GPU whatever the device is
"""

import os
import shutil
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from nnkiln.backends.opencl import backend, driver, session
from nnkiln.compiler.ir import Buffer, Map, Program, Role, View
from nnkiln.graph import BackendError, DType
from support import needs, pocl

MODE = os.environ.get("NNKILN_TEST_OPENCL", "")
assert MODE in ("", "off", "optimized", "gpu"), "NNKILN_TEST_OPENCL is 'off', 'optimized' or 'gpu'"

_HAS_TOOLS = bool(find_spec("pyopencl") and (shutil.which("ld") or not find_spec("pocl_binary_distribution")))
IS_COMPARED = MODE != "off" and _HAS_TOOLS
OPTIMIZES = MODE in ("optimized", "gpu")

_new_arena, _build = session.new_arena, driver.build


def works():
    """This opens the driver, which a child that is forked afterwards cannot use."""
    try:
        return _HAS_TOOLS and bool(driver.device_handles())
    except BackendError:
        return False


def require():
    needs.require(works(), "OpenCL needs pyopencl and a driver, and PoCL needs `ld` from binutils")


def quick_build(index, code, options):
    if isinstance(code, bytes) or not driver.is_pocl_wheel(index):
        return _build(index, code, options)
    if not OPTIMIZES:
        code, options = pocl.unoptimized(code, options)
    with pocl.short_links():
        program = _build(index, *pocl.with_short_header(code, options))
        assert program.binaries  # this is what links it
    return program


def as_gpu(device, **changes):
    """A device with the limits of a phone's GPU, and without exact division."""
    limits = {"group_items": 256, "local_bytes": 32768, "compute_units": 8}
    return replace(device, **{"kind": "gpu", "has_local_memory": True, "divides_exactly": False} | limits | changes)


def without(extension):
    return lambda device: replace(device, extensions=tuple(name for name in device.extensions if name != extension))


def only_with(extension):
    return lambda device: replace(device, extensions=(extension,))


def arena_of_garbage(queue, nbytes):
    arena = _new_arena(queue, nbytes)
    driver.pyopencl().enqueue_fill_buffer(queue, arena, np.uint8(0xFF), 0, nbytes)
    return arena


def pretend(monkeypatch, change):
    """From now on, the back end sees `change(device)` in the place of the device that it chose."""
    choose = backend.choose_device
    monkeypatch.setattr(backend, "choose_device", lambda wanted: change(choose(wanted)))


def elementwise(compiler, function, dtype, *arrays):
    """`function` of the elements of `arrays`, which builds an expression, as a back end computes it."""
    inputs = [View.dense(Buffer(DType.of(array.dtype), array.size, Role.INPUT), array.shape) for array in arrays]
    result = np.empty(arrays[0].shape, dtype)
    output = View.dense(Buffer(DType.of(result.dtype), result.size, Role.OUTPUT), result.shape)
    kernel = Map.of(output, lambda *at: function(*(view[at] for view in inputs)))
    program = Program((kernel,), tuple(view.buffer for view in inputs), (output.buffer,))
    compiler.load(compiler.compile(program))((*arrays, result))
    return result
