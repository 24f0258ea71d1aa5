"""The inner loops of a contraction: a tile's sums of products over all taps and input channels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from nnkiln.backends.llvm.builder import Value, constant, element_bits, element_of
from nnkiln.backends.llvm.evaluator import Evaluator
from nnkiln.backends.llvm.function import KernelFunction
from nnkiln.backends.llvm.kernels.operands import needs_wide_sums
from nnkiln.backends.llvm.kernels.packing import PackedContraction
from nnkiln.backends.llvm.memory import ALIGNMENT
from nnkiln.compiler.ir import loop_index, unravel


@dataclass(frozen=True)
class Products:
    function: KernelFunction
    kernel: PackedContraction
    bases: Sequence[Value]  # the distinct pointers to the inputs of the tile's pixels
    places: Sequence[tuple[int, int]]  # for each pixel, which it uses and how many elements further on it starts
    prefetched_per_step: int  # bytes

    def sum(self, weights: Value, prefetched: Value, initial: Sequence[Value]) -> list[Value]:
        """The registers of each pixel in turn, where every pixel starts from `initial`."""
        kernel, depth, b = self.kernel, self.kernel.depth_runs, self.function.b
        is_wide, run = needs_wide_sums(kernel), loop_index(depth.rows * depth.columns * depth.parts)
        y, x, part = unravel(run, (depth.rows, depth.columns, depth.parts))
        strides, dilation = kernel.input.strides, kernel.window.dilation
        start = y * (dilation[0] * strides[1]) + x * (dilation[1] * strides[2]) + part * depth.steps * kernel.dot.depth
        fresh = self._regrouped([*initial] * len(self.places))

        def add_run(counter: Value, carried: list[Value]) -> list[Value]:
            offset = Evaluator(self.function).scope({run: counter}).index(start)
            row, ahead, *sums = self._run(offset, [*carried[:2], *fresh] if is_wide else carried)
            if is_wide:
                sums = [b.binary("add", t, b.convert("sext", s, "i64")) for t, s in zip(carried[2:], sums, strict=True)]
            return [row, ahead, *sums]

        totals = [constant("i64", 0, self.function.isa.lanes)] * len(fresh) if is_wide else fresh
        return self._regrouped(b.loop(0, run.extent, add_run, [weights, prefetched, *totals])[2:])

    def _regrouped(self, sums: list[Value]) -> list[Value]:
        dot, vectors, sums = self.kernel.dot, len(sums) // len(self.places), list(sums)
        for first in range(0, len(sums), dot.pixels * vectors):
            for vector in range(vectors):
                together = slice(first + vector, first + dot.pixels * vectors, vectors)
                sums[together] = dot.regroup(self.function.b, sums[together])
        return sums

    def _run(self, start: Value, carried: list[Value]) -> list[Value]:
        """Advances the weights, the prefetch and the sums over inputs that lie side by side."""
        b, dot, steps = self.function.b, self.kernel.dot, self.kernel.depth_runs.steps
        element = element_of(dot.input.numpy)
        unroll = next(count for count in (max(dot.steps_per_load, 2), 2, 3, 1) if steps % count == 0)
        starts = [b.advance(pointer, start, element) for pointer in self.bases]

        def add_steps(along: Value, carried: list[Value]) -> list[Value]:
            weights, ahead, *sums = carried
            for line in range(0, unroll * self.prefetched_per_step, ALIGNMENT):
                b.prefetch(b.advance(ahead, line))
            sums = self._steps([b.advance(pointer, along, element) for pointer in starts], weights, sums, unroll)
            following = b.advance(weights, unroll * self._step_bytes)
            return [following, b.advance(ahead, unroll * self.prefetched_per_step), *sums]

        return b.loop(0, steps * dot.depth, add_steps, carried, step=unroll * dot.depth)

    @property
    def _step_bytes(self) -> int:
        return self.kernel.panel_step_bytes(self.function.isa)

    def _steps(self, bases: Sequence[Value], weights: Value, sums: list[Value], count: int) -> list[Value]:
        b, dot, lanes = self.function.b, self.kernel.dot, self.function.isa.lanes
        pixels, vectors = len(self.places), len(sums) // len(self.places)
        per_load = math.gcd(count, dot.steps_per_load)

        @cache
        def inputs(first_pixel: int, step: int) -> list[Value]:
            places, element = self.places[first_pixel : first_pixel + dot.pixels], element_of(dot.input.numpy)
            pointers = [b.advance(bases[base], distance + step * dot.depth, element) for base, distance in places]
            return dot.spread(b, pointers, lanes, per_load)

        @cache
        def stored_weights(step: int, number: int) -> Value:
            stored, size = element_of(self.kernel.panels.dtype.numpy), lanes * dot.depth // dot.pixels
            return b.load(b.advance(b.advance(weights, step * self._step_bytes), number * size, stored), stored, size)

        @cache
        def register_of_weights(step: int, number: int) -> Value:
            place, element = step % self.kernel.steps_per_byte, element_of(dot.weight.numpy)
            value = stored_weights(step - place, number)
            if self.kernel.steps_per_byte == 2:
                bits = element_bits(element)
                value = b.convert("sext", value, f"i{bits}")
                value = (
                    b.binary("ashr", value, 4)
                    if place
                    else b.binary("ashr", b.binary("shl", value, bits - 4), bits - 4)
                )
            return b.convert(
                "sext" if not dot.weight.is_float else "fpext" if value.is_float else "sitofp", value, element
            )

        # The shorter side of the tile stays in registers while the longer one passes by.
        pairs = [(pixel, vector) for pixel in range(pixels) for vector in range(vectors)]
        if vectors > pixels or dot.steps_per_load > 1:
            pairs.sort(key=lambda pair: pair[1])
        for step in range(count):
            for pixel, vector in pairs:
                part, at = pixel % dot.pixels, pixel * vectors + vector
                factors = register_of_weights(step, vector * dot.pixels + part)
                spread = inputs(pixel - part, step - step % per_load)[step % per_load]
                sums[at] = dot.accumulate(b, sums[at], spread, factors)
        return sums
