"""Armv8.6's `smmla`, which multiplies 2 pixels × 8 inputs by 8 inputs × 2 channels: twice the work of `sdot`.

The two registers that hold four channels of two pixels are regrouped, for the length of the inner loop, into the first
two channels of both pixels and the last two.
"""

from collections.abc import Sequence

from nnkiln.backends.cpu.isa.dotprod import DotProduct
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.isa import Dot
from nnkiln.graph import DType


def _shuffled(b: Builder, first: Value, second: Value, picks: list[list[int]]) -> list[Value]:
    """The lower halves come last, as LLVM joins them in the place of `first`."""
    return [b.shuffle(first, own, second) for own in reversed(picks)][::-1]


class MatrixMultiply(Dot):
    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        first, second = (b.load(pointer, "i8", 8 * steps) for pointer in pointers)
        picks = ([row * first.lanes + 8 * step + k for row in range(2) for k in range(8)] for step in range(steps))
        return _shuffled(b, first, second, list(picks))

    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.call("llvm.aarch64.neon.smmla.v4i32.v16i8", "i32", 4, total, inputs, weights)

    def regroup(self, b: Builder, sums: Sequence[Value]) -> list[Value]:
        return _shuffled(b, sums[0], sums[1], [[0, 1, 4, 5], [2, 3, 6, 7]])


class I8mm(DotProduct):
    name = "i8mm"
    features = (*DotProduct.features, "i8mm")
    matrix_dot = MatrixMultiply(DType.INT8, DType.INT8, depth=8, temporaries=1, latency=2, pixels=2, steps_per_load=2)
