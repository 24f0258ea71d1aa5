"""Fills a view with one value. A network has dozens of halos, so their sizes are data and they share one function."""

import numpy as np

from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Kernel, Op
from nnkiln.compiler.ir.kernels import is_plain_map
from nnkiln.graph.sizes import at_most, is_one, typical

_STEP_BYTES = 32


def generate_fill(kernel: Kernel, isa: Isa) -> KernelCode | None:
    """None if `kernel` is not such a fill."""
    if not is_plain_map(kernel) or kernel.value.op is not Op.CONST or kernel.output.dtype.numpy.kind not in "iuf":
        return None
    view, size = kernel.output, kernel.output.buffer.element_bytes
    if len(view.shape) not in (2, 3) or not is_one(view.strides[-1]) or not at_most(_STEP_BYTES, view.shape[-1] * size):
        return None
    view = view.broadcast_to((1, *view.shape)[-3:])
    pattern = np.full(8 // size, kernel.value.attr).astype(view.dtype.numpy).view(np.int64).item()
    words = [pattern, view.offset * size, view.shape[1], view.shape[2] * size, *(s * size for s in view.strides[:2])]

    function = KernelFunction(isa)
    b, buffer = function.b, function.pointer(view.buffer)
    value, start, rows, length, *strides = map(function.word, words)
    vector, last = b.splat(value, _STEP_BYTES // 8), b.binary("sub", length, _STEP_BYTES)
    steps = b.binary("udiv", b.binary("add", length, _STEP_BYTES - 1), _STEP_BYTES)

    def fill_row(*at: Value) -> None:
        row = b.advance(buffer, start)
        for index, stride in zip(at, strides, strict=True):
            row = b.advance(row, b.binary("mul", index, stride))
        b.for_each(
            0,
            steps,
            lambda k: b.store(b.advance(row, b.intrinsic("umin", b.binary("mul", k, _STEP_BYTES), last)), vector),
        )

    b.for_each(function.begin, function.end, lambda outer: b.for_each(0, rows, lambda inner: fill_row(outer, inner)))
    return function.finish("fill", view.shape[0], typical(view.size) * size / _STEP_BYTES)
