"""How the suite uses OpenCL. Building a program takes PoCL most of a second, so most checks leave it out.

By default `check` also runs on OpenCL the first model in which it meets each operator. With NNKILN_TEST_OPENCL=all,
OpenCL takes the CPU's place as the compiled back end of every test. NNKILN_TEST_OPENCL=gpu does the same, and has the
kernels generated as for a GPU whatever the device is.
"""

import os
from dataclasses import replace

import numpy as np

from nnkiln.backends.opencl import backend, driver, session
from nnkiln.compiler.ir import Buffer, Map, Program, Role, View
from nnkiln.graph import DType

MODE = os.environ.get("NNKILN_TEST_OPENCL", "")
assert MODE in ("", "all", "gpu"), "NNKILN_TEST_OPENCL is 'all' or 'gpu'"

# PoCL otherwise builds each kernel twice, and optimises for longer than any test runs.
QUICK_BUILDS = {"POCL_WORK_GROUP_SPECIALIZATION": "0", "POCL_WORK_GROUP_METHOD": "loops"}
UNOPTIMIZED = {"POCL_EXTRA_BUILD_FLAGS": "-cl-opt-disable"}

_met = set()
_new_arena = session.new_arena


def is_sampled(model):
    names = {operator.name for subgraph in model.subgraphs for operator in subgraph.operators}
    is_new = not names <= _met
    _met.update(names)
    return is_new and not MODE


def as_gpu(device, **changes):
    """A device with the limits of a phone's GPU, and without exact division."""
    limits = {"group_items": 256, "local_bytes": 32768, "compute_units": 8}
    return replace(device, **{"kind": "gpu", "has_local_memory": True, "divides_exactly": False} | limits | changes)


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
