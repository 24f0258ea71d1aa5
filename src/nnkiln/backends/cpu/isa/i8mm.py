"""Armv8.6's `smmla`, which multiplies 2 pixels × 8 inputs by 8 inputs × 2 channels: twice the work of `sdot`.

The two registers that hold four channels of two pixels are regrouped, for the length of the inner loop, into the first
two channels of both pixels and the last two.
"""

from collections.abc import Sequence

from nnkiln.backends.cpu.isa.dotprod import DotProduct
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.isa import Dot
from nnkiln.graph import DType


class MatrixMultiply(Dot):
    def spread(self, b: Builder, pointers: Sequence[Value], lanes: int, steps: int) -> list[Value]:
        first, second = (b.load(pointer, "i8", 8 * steps) for pointer in pointers)
        return [
            b.shuffle(first, [row * first.lanes + 8 * step + k for row in range(2) for k in range(8)], second)
            for step in range(steps)
        ]

    def accumulate(self, b: Builder, total: Value, inputs: Value, weights: Value) -> Value:
        return b.call("llvm.aarch64.neon.smmla.v4i32.v16i8", "i32", 4, total, inputs, weights)

    def regroup(self, b: Builder, sums: Sequence[Value]) -> list[Value]:
        return [b.shuffle(sums[0], [half, half + 1, half + 4, half + 5], sums[1]) for half in (0, 2)]


class I8mm(DotProduct):
    name = "i8mm"
    features = (*DotProduct.features, "i8mm")
    matrix_dot = MatrixMultiply(DType.INT8, DType.INT8, depth=8, temporaries=1, latency=2, pixels=2, steps_per_load=2)
