"""The inner loops of a contraction: a tile's sums of products over all taps and input channels."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from nnkiln.backends.cpu.kernels import pairing, small_pairs
from nnkiln.backends.cpu.kernels.operands import needs_wide_sums
from nnkiln.backends.cpu.kernels.packing import PackedContraction
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import Value, constant, element_bits, element_of, index
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelFunction
from nnkiln.compiler.ir import loop_index, unravel
from nnkiln.graph.sizes import exact_quotient

_LONG_STEP = 256  # lanes of sums, beside which the loop itself costs nothing; unrolling it would cost compile time


@dataclass(frozen=True)
class Products:
    function: KernelFunction
    kernel: PackedContraction
    bases: Sequence[Value]  # the distinct pointers to the inputs of the tile's pixels
    places: Sequence[tuple[int, int]]  # for each pixel, which it uses and how many elements further on it starts
    prefetched_per_step: int  # bytes

    def sum(self, weights: Value, prefetched: Value, initial: Sequence[Value]) -> list[Value]:
        """The registers of each pixel in turn, which start from `initial`."""
        b, is_wide, fresh = self.function.b, needs_wide_sums(self.kernel), self._regrouped(list(initial))
        steps = self.kernel.depth_runs.steps

        def add_run(starts: list[Value], carried: list[Value]) -> list[Value]:
            row, ahead, *sums = self._run(starts, steps, [*carried[:2], *fresh] if is_wide else carried)
            if is_wide:
                sums = [b.binary("add", t, b.convert("sext", s, "i64")) for t, s in zip(carried[2:], sums, strict=True)]
            return [row, ahead, *sums]

        totals = [constant("i64", 0, self.function.isa.lanes)] * len(fresh) if is_wide else fresh
        return self._regrouped(self._over_runs(add_run, [weights, prefetched, *totals])[2:])

    def surpluses(self) -> list[Value]:
        """By how much each pixel's sums come out too large, through paired steps or shifted weights."""
        b, isa, kernel, run = self.function.b, self.function.isa, self.kernel, self.kernel.depth_runs.run
        width, dot, is_paired = math.gcd(run, 2 * isa.lanes), isa.word_dot, kernel.dot.pairs_steps

        def add(total: Value, inputs: Value) -> Value:
            factors = pairing.partners(b, inputs) if is_paired else constant("i16", -kernel.weight_shift, width)
            return dot.accumulate(b, total, inputs, factors)

        def add_run(starts: list[Value], totals: list[Value]) -> list[Value]:
            def add_load(along: Value, totals: list[Value]) -> list[Value]:
                return list(map(add, totals, self._inputs_at(starts, along, width)))

            return b.loop(0, run, add_load, totals, step=width)

        totals = self._over_runs(add_run, [constant("i32", 0, width // dot.depth)] * len(self.places))
        # Partners give each product twice, in neighbouring lanes.
        totals = [b.shuffle(total, range(0, total.lanes, 2 if is_paired else 1)) for total in totals]
        return [b.call(f"llvm.vector.reduce.add.{total.suffix}", "i32", 1, total) for total in totals]

    def copy_to_bytes(self, layout: small_pairs.Layout, tile: Value) -> None:
        b, run = self.function.b, self.kernel.depth_runs.run
        width = small_pairs.chunk_width(run)

        def copy_run(starts: list[Value], carried: list[Value]) -> list[Value]:
            def copy_chunk(along: Value, _: list[Value]) -> list[Value]:
                words = self._inputs_at(starts, along, width)
                small_pairs.copy_chunk(b, layout, tile, b.binary("add", carried[0], along), words)
                return []

            b.loop(0, run, copy_chunk, step=width)
            return [b.binary("add", carried[0], run)]

        small_pairs.clear(b, layout, tile)
        self._over_runs(copy_run, [index(0)])

    def sum_of_bytes(
        self, layout: small_pairs.Layout, tile: Value, weights: Value, prefetched: Value, initial: Sequence[Value]
    ) -> list[Value]:
        """Like `sum`, over what `copy_to_bytes` left in `tile`."""
        b, depth = self.function.b, self.kernel.dot.depth
        copied = replace(self, places=[(0, pixel * layout.inputs) for pixel in range(layout.pixels)])

        def add_extra_step(number: Value, sums: list[Value]) -> list[Value]:
            offset = small_pairs.offset_of_extra_step(b, layout, tile, number)
            own_weights = b.advance(weights, b.binary("mul", offset, self._step_bytes // depth))
            return copied._steps([b.advance(b.advance(tile, layout.excess), offset)], own_weights, sums, 1)

        sums = b.loop_if_any(small_pairs.extra_steps(b, layout, tile), add_extra_step, initial)
        return copied._run([tile], layout.inputs // depth, [weights, prefetched, *sums])[2:]

    def _inputs_at(self, starts: Sequence[Value], along: Value, count: int) -> list[Value]:
        """`count` neighbours for each pixel."""
        b, element = self.function.b, element_of(self.kernel.input.dtype.numpy)
        bases = [b.advance(start, along, element) for start in starts]
        return [b.load(b.advance(bases[base], distance, element), element, count) for base, distance in self.places]

    def _over_runs(self, body: Callable[[list[Value], list[Value]], list[Value]], carried: list[Value]) -> list[Value]:
        """carried = body(the bases, moved to the run's start; carried) for each run of neighbouring inputs."""
        kernel, depth, b = self.kernel, self.kernel.depth_runs, self.function.b
        run = loop_index(depth.rows * depth.columns * depth.parts)
        if run.extent == 1:
            return body(list(self.bases), carried)
        y, x, part = unravel(run, (depth.rows, depth.columns, depth.parts))
        strides, dilation = kernel.input.strides, kernel.window.dilation
        start = y * (dilation[0] * strides[1]) + x * (dilation[1] * strides[2]) + part * depth.steps * kernel.dot.depth

        def iterate(counter: Value, carried: list[Value]) -> list[Value]:
            offset = Evaluator(self.function).scope({run: counter}).index(start)
            return body([b.advance(base, offset, element_of(kernel.input.dtype.numpy)) for base in self.bases], carried)

        return b.loop(0, run.extent, iterate, carried)

    def _regrouped(self, sums: list[Value]) -> list[Value]:
        dot, vectors, sums = self.kernel.dot, len(sums) // len(self.places), list(sums)
        for first in range(0, len(sums), dot.pixels * vectors):
            for vector in range(vectors):
                together = slice(first + vector, first + dot.pixels * vectors, vectors)
                sums[together] = dot.regroup(self.function.b, sums[together])
        return sums

    def _run(self, starts: list[Value], steps: int, carried: list[Value]) -> list[Value]:
        """Advances the weights, the prefetch and the sums over inputs that lie side by side."""
        b, dot = self.function.b, self.kernel.dot
        element = element_of(dot.input.numpy)
        most = 4 if dot.pairs_steps else max(dot.steps_per_load, 2)
        unroll = next(count for count in (most, 2, 3, 1) if exact_quotient(steps, count) is not None)
        if most == 2 and self.kernel.steps_per_byte == 1 and (len(carried) - 2) * self.function.isa.lanes >= _LONG_STEP:
            unroll = 1

        def add_steps(along: Value, carried: list[Value]) -> list[Value]:
            weights, ahead, *sums = carried
            for line in range(0, unroll * self.prefetched_per_step, ALIGNMENT):
                b.prefetch(b.advance(ahead, line), level=2)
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

        stored, size = self.kernel.panels.dtype.numpy, lanes * dot.depth // dot.pixels
        step_bytes = self._step_bytes

        @cache
        def place_of_weights(step: int, number: int) -> Value:
            return b.advance(weights, step * step_bytes + number * size * stored.itemsize)

        @cache
        def stored_weights(step: int, number: int) -> Value:
            return b.load(place_of_weights(step, number), element_of(stored), size)

        def reloaded(step: int, number: int) -> Value:
            return b.load(place_of_weights(step, number), element_of(stored), size, afresh=True)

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

        if dot.pairs_steps:
            held = (self.function.isa.registers - len(sums) - 2 - dot.temporaries) // 2  # vectors of weights
            for step, pixel, vector in itertools.product(range(0, count, 2), range(pixels), range(vectors)):
                at, both = pixel * vectors + vector, (step, step + 1)
                spreads = [inputs(pixel, each)[0] for each in both]
                fetch = register_of_weights if vector < held else reloaded
                sums[at] = pairing.add_paired(b, dot, sums[at], spreads, [fetch(each, vector) for each in both])
            return sums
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
