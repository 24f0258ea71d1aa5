"""Two steps of a sum of products in one multiplication, by Winograd's identity for inner products:

    a₀·w₀ + a₁·w₁ = (a₀ + w₁)·(a₁ + w₀) − a₀·a₁ − w₀·w₁

The products of weights are constants, and join the bias. Those of inputs are summed once for each pixel, and serve all
its channels. That takes as many instructions as before, but adders outnumber multipliers. It is exact wherever an input
plus a weight fits 16 bits.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.backends.cpu.kernels.operands import needs_wide_sums, within
from nnkiln.codegen.llvm.builder import Builder, Value
from nnkiln.codegen.llvm.isa import Dot
from nnkiln.compiler.ir import Contraction
from nnkiln.compiler.zero_points import weight_bounds
from nnkiln.graph import Array, DType

_NARROWEST_LOAD = 8  # elements


def can_pair(kernel: Contraction, run: int) -> bool:
    """`run` inputs lie side by side. What follows them may be any number, so no load may reach it."""
    if kernel.weights.value is None or needs_wide_sums(kernel) or run % _NARROWEST_LOAD:
        return False
    inputs, weights = kernel.input.buffer.bounds, weight_bounds(kernel)
    return within((inputs[0] + weights[0], inputs[1] + weights[1]), DType.INT16)


def weight_products(panels: Array) -> Array:
    """Σ w₀·w₁ for [batch, lane], from panels of [batch, panel, step, lane in the panel, depth]. It may wrap."""
    batch, count, steps = panels.shape[:3]
    by_pair = panels.reshape(batch, count, steps // 2, 2, -1)
    sums = np.einsum("bpsl,bpsl->bpl", by_pair[:, :, :, 0], by_pair[:, :, :, 1], dtype=np.int32)
    return np.asarray(sums.reshape(batch, -1, panels.shape[4]).sum(axis=2))


def add_paired(b: Builder, dot: Dot, total: Value, inputs: Sequence[Value], weights: Sequence[Value]) -> Value:
    return dot.accumulate(b, total, b.binary("add", inputs[0], weights[1]), b.binary("add", inputs[1], weights[0]))


def partners(b: Builder, inputs: Value) -> Value:
    """a₁ in the place of each a₀, and the other way round. A step has two inputs."""
    return b.shuffle(inputs, [lane ^ 2 for lane in range(inputs.lanes)])
