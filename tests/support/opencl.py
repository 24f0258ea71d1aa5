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

from nnkiln.backends.opencl import backend, driver, exchange, queues
from nnkiln.compiler.ir import Buffer, Map, Program, Role, View
from nnkiln.graph import BackendError, DType
from support import needs, pocl

MODE = os.environ.get("NNKILN_TEST_OPENCL", "")
assert MODE in ("", "off", "optimized", "gpu"), "NNKILN_TEST_OPENCL is 'off', 'optimized' or 'gpu'"

_HAS_TOOLS = bool(find_spec("pyopencl") and (shutil.which("ld") or not find_spec("pocl_binary_distribution")))
IS_COMPARED = MODE != "off" and _HAS_TOOLS
OPTIMIZES = MODE in ("optimized", "gpu")

_allocate, _build = queues.Queue.allocate, driver.build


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


def with_own_memory(device):
    return replace(device, shares_memory=False)


def with_shared_memory(device):
    return replace(device, shares_memory=True)


def full_of_garbage(queue, nbytes, is_mappable=False):
    buffer = _allocate(queue, nbytes, is_mappable)
    driver.pyopencl().enqueue_fill_buffer(queue.raw, buffer, np.uint8(0xFF), 0, nbytes).wait()
    return buffer


class Traffic:
    """Counts from now on the bytes that the driver copies to and from a device, and that are copied for it.

    A mapping copies nothing. `staged` has the bytes that the host moved between a caller's arrays and an exchange.
    """

    def __init__(self, monkeypatch):
        self.clear()
        for name in ("write", "read", "map", "allocate"):
            monkeypatch.setattr(queues.Queue, name, self._counting(name, getattr(queues.Queue, name)))
        fill, fetch = exchange.Exchange.fill, exchange.Exchange.fetch
        monkeypatch.setattr(exchange.Exchange, "fill", lambda e, arrays: self._stage(e._sent) or fill(e, arrays))
        monkeypatch.setattr(exchange.Exchange, "fetch", lambda e, arrays: self._stage(e._fetched) or fetch(e, arrays))

    def clear(self):
        self.writes, self.reads, self.allocations, self.waits, self.staged = [], [], [], 0, 0

    @property
    def copied(self):
        return sum(self.writes) + sum(self.reads)

    @property
    def crossed(self):
        """What went between a caller's arrays and the device, whether its memory is the host's or not."""
        return max(self.copied, self.staged)

    def _stage(self, spans):
        self.staged += sum(stop - start for _, start, stop in spans)

    def _counting(self, name, method):
        def counted(queue, *arguments, **options):
            self.waits += name == "map" or options.get("waits", False)
            if name == "allocate":
                self.allocations.append(arguments[0])
            elif name != "map":
                (self.writes if name == "write" else self.reads).append(arguments[2].nbytes)
            return method(queue, *arguments, **options)

        return counted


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
