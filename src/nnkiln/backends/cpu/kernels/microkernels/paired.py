"""Two steps of a sum of products in one multiplication, by Winograd's identity for inner products:

    a₀·w₀ + a₁·w₁ = (a₀ + w₁)·(a₁ + w₀) − a₀·a₁ − w₀·w₁

The products of weights are constants, and join the bias. Those of inputs are summed once for each pixel, and serve all
its channels. That takes as many instructions as before, but adders outnumber multipliers. It is exact wherever an input
plus a weight fits 16 bits.
"""

import itertools

import numpy as np

from nnkiln.backends.cpu.kernels.microkernels.plain import Factors
from nnkiln.backends.cpu.kernels.microkernels.preparing import FEW_PIXELS, Preparing
from nnkiln.backends.cpu.kernels.operands import needs_wide_sums, pixel_count, within
from nnkiln.backends.cpu.kernels.tiling import Costs
from nnkiln.codegen.llvm.builder import Value
from nnkiln.compiler.ir import Contraction
from nnkiln.compiler.zero_points import weight_bounds
from nnkiln.graph import Array, DType
from nnkiln.graph.sizes import at_most

_NARROWEST_LOAD = 8  # elements


class Paired(Preparing):
    suffix = "_paired"
    costs = Costs(
        step=0.87,
        finishing=0.5,
        preparing=lambda pixels, steps, lanes: pixels * (steps / lanes + 4) + 8,
        most_vectors=2,
        held_registers=4,  # two of inputs and two of weights; any other weights are read from memory
        most_in_a_block=2048,  # whose surpluses are on the stack
    )
    most_unrolled = 4
    surplus_repeats = 2

    @staticmethod
    def suits(kernel: Contraction, run: int, has_scratch: bool) -> bool:
        if not kernel.weights.is_constant or needs_wide_sums(kernel) or run % _NARROWEST_LOAD:
            return False
        if at_most(pixel_count(kernel), FEW_PIXELS):  # its weights would be twice as large
            return False
        inputs, weights = kernel.input.buffer.bounds, weight_bounds(kernel)
        return within((inputs[0] + weights[0], inputs[1] + weights[1]), DType.INT16)

    @staticmethod
    def surplus_of_weights(panels: Array) -> Array:
        """Σ w₀·w₁, from panels of [batch, panel, step, lane in the panel, depth]. It may wrap."""
        batch, count, steps = panels.shape[:3]
        by_pair = panels.reshape(batch, count, steps // 2, 2, -1)
        sums = np.einsum("bpsl,bpsl->bpl", by_pair[:, :, :, 0], by_pair[:, :, :, 1], dtype=np.int32)
        return np.asarray(sums.reshape(batch, -1, panels.shape[4]).sum(axis=2))

    def has_surplus(self) -> bool:
        return True

    def factors(self, inputs: Value) -> Value:
        """a₁ in the place of each a₀, and the other way round. A step has two inputs."""
        return self.b.shuffle(inputs, [lane ^ 2 for lane in range(inputs.lanes)])

    def multiply(self, factors: Factors, pixels: int, sums: list[Value], count: int) -> list[Value]:
        b, vectors = self.b, len(sums) // pixels
        held = (self.isa.registers - len(sums) - 2 - self.dot.temporaries) // 2  # vectors of weights
        for step, pixel, vector in itertools.product(range(0, count, 2), range(pixels), range(vectors)):
            at, both = pixel * vectors + vector, (step, step + 1)
            a0, a1 = (factors.inputs(pixel, each)[0] for each in both)
            w0, w1 = ((factors.weights if vector < held else factors.reloaded)(each, vector) for each in both)
            sums[at] = self.dot.accumulate(b, sums[at], b.binary("add", a0, w1), b.binary("add", a1, w0))
        return sums
