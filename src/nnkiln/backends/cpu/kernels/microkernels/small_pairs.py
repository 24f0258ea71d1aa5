"""Exact sums from a byte multiply that adds neighbouring products in 16 bits, and would saturate on large inputs.

Two inputs that add up to at most 256 are safe with any int8 weights. After a ReLU nearly all pairs are. So a tile's
inputs are copied to bytes, and where a step may hold a larger pair, whatever exceeds 128 is taken out and multiplied in
an extra step. Any input gives the exact sum; one with large values everywhere takes twice the steps.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

from nnkiln.backends.cpu.kernels.microkernels.plain import Tile
from nnkiln.backends.cpu.kernels.microkernels.preparing import FEW_PIXELS, Preparing
from nnkiln.backends.cpu.kernels.operands import needs_wide_sums, pixel_count, within
from nnkiln.backends.cpu.kernels.tiling import Costs
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant, index
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.compiler.ir import Contraction
from nnkiln.compiler.zero_points import weight_bounds
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import at_most

_SAFE_INPUT = 128
_WIDEST_CHUNK, _NARROWEST_CHUNK = 32, 16  # inputs that are copied at a time
_STEP = 4  # inputs
_FEWEST_INPUTS = 128  # a shallow tile loses more to its extra steps than it can gain


class SmallPairs(Preparing):
    costs = Costs(
        step=1.55,  # for twice the depth, with some extra steps
        tile=12,
        preparing=lambda pixels, steps, lanes: steps * (pixels + 2) / 4 + 24,
        most_pixels=6,  # one large pair costs them all an extra step
    )
    passes = 2

    @staticmethod
    def suits(kernel: Contraction, run: int, has_scratch: bool) -> bool:
        """Where its int16 inputs are bytes that start from the real zero, so that most should be small."""
        if not has_scratch or not kernel.weights.is_constant or needs_wide_sums(kernel) or kernel.input_zero_point:
            return False
        if run % _NARROWEST_CHUNK or math.prod(kernel.taps) * kernel.depth < _FEWEST_INPUTS:
            return False
        least, greatest = weight_bounds(kernel)
        if at_most(pixel_count(kernel), FEW_PIXELS) and within((least, greatest), DType.INT4):
            return False  # the plain kernel reads them as nibbles
        return within(kernel.input.buffer.bounds, DType.UINT8) and within((0, greatest - least), DType.UINT8)

    @staticmethod
    def weight_shift(kernel: Contraction) -> int:
        """For each weight to fit int8. Each sum then lacks that many times the sum of its inputs."""
        least, greatest = weight_bounds(kernel)
        return max(greatest - DType.INT8.limits[1], 0) + min(least - DType.INT8.limits[0], 0)

    def has_surplus(self) -> bool:
        return bool(self.tiled.weight_shift)

    def factors(self, inputs: Value) -> Value:
        return constant("i16", -self.tiled.weight_shift, inputs.lanes)

    def scratch_bytes(self) -> int:
        return self.tiled.tiling.block * self._layout(self.tiled.tiling.pixels).nbytes

    def sums(
        self, scope: Evaluator, tile: Tile, weights: Value, prefetched: Value, initial: list[Value]
    ) -> list[Value]:
        b, depth, layout = self.b, self.dot.depth, self._layout(len(tile.places))
        starts, room = self.starts(scope, tile, initial), self._layout(self.tiled.tiling.pixels).nbytes
        copy = b.advance(self.function.scratch, scope.index(tile.number * room))
        self.prepare(scope, tile, lambda: self._copy_to_bytes(tile, layout, copy))
        copied = tile._replace(places=[(0, pixel * layout.inputs) for pixel in range(layout.pixels)])

        def add_extra_step(number: Value, sums: list[Value]) -> list[Value]:
            offset = b.convert("zext", b.load(_offset_place(b, layout, copy, number), "i32"), INDEX)
            own_weights = b.advance(weights, b.binary("mul", offset, self.step_bytes // depth))
            return self.steps(copied, [b.advance(b.advance(copy, layout.excess), offset)], own_weights, sums, 1)

        extra_steps = b.convert("zext", b.load(b.advance(copy, layout.count), "i32"), INDEX)
        sums = b.loop_if_any(extra_steps, add_extra_step, starts)
        return self.run(copied, [copy], layout.inputs // depth, [weights, prefetched, *sums])[2:]

    def _layout(self, pixels: int) -> "_Layout":
        return _Layout(pixels, self.tiled.depth.total_steps * self.dot.depth)

    def _copy_to_bytes(self, tile: Tile, layout: "_Layout", copy: Value) -> None:
        b, run = self.b, self.tiled.depth.run
        width = math.gcd(run, _WIDEST_CHUNK)

        def copy_run(starts: list[Value], carried: list[Value]) -> list[Value]:
            def copy_chunk(along: Value, _: list[Value]) -> list[Value]:
                words = self.inputs_at(tile, starts, along, width)
                _copy_chunk(b, layout, copy, b.binary("add", carried[0], along), words)
                return []

            b.loop(0, run, copy_chunk, step=width)
            return [b.binary("add", carried[0], run)]

        b.store(b.advance(copy, layout.count), constant("i32", 0))
        self.over_runs(tile, copy_run, [index(0)])


@frozen
class _Layout:
    """A tile in the scratch: a row of bytes for each pixel, the same of excess, then the extra steps to take."""

    pixels: int
    inputs: int  # of each pixel

    @property
    def excess(self) -> int:
        return self.pixels * self.inputs

    @property
    def count(self) -> int:
        """Of the extra steps, whose offsets in a row follow it."""
        return 2 * self.excess

    @property
    def offsets(self) -> int:
        return self.count + 4

    @property
    def nbytes(self) -> int:
        return -(-(self.offsets + self.inputs) // ALIGNMENT) * ALIGNMENT


def _copy_chunk(b: Builder, layout: _Layout, tile: Value, offset: Value, words: Sequence[Value]) -> None:
    """`words` has some neighbouring inputs of each pixel, which go to `offset` in its row."""
    rows = [b.convert("trunc", b.intrinsic("smin", b.intrinsic("smax", row, 0), 255), "i8") for row in words]
    start, lanes = b.advance(tile, offset), rows[0].lanes
    pairs = b.bitcast(reduce(partial(b.intrinsic, "umax"), rows), "i16")
    sums = b.binary("add", b.binary("and", pairs, 255), b.binary("lshr", pairs, 8))
    is_large = b.compare("ne", b.bitcast(b.intrinsic("usub.sat", sums, 2 * _SAFE_INPUT), "i32"), 0)
    mask = b.bitcast(b.convert("sext", is_large, "i32"), "i8")
    steps = b.convert("zext", b.bitcast(is_large, f"i{lanes // _STEP}"), "i32")
    for pixel, row in enumerate(rows):
        b.store(b.advance(start, pixel * layout.inputs), row)

    def take_out_excess(pixel: Value) -> None:
        place = b.advance(start, b.binary("mul", pixel, layout.inputs))
        row = b.load(place, "i8", lanes)
        excess = b.binary("and", b.intrinsic("usub.sat", row, _SAFE_INPUT - 256), mask)
        b.store(place, b.binary("sub", row, excess))
        b.store(b.advance(place, layout.excess), excess)

    def split() -> None:
        b.for_each(0, layout.pixels, take_out_excess)
        _list_steps(b, layout, tile, offset, steps)

    b.when(b.compare("ne", steps, 0), split)


def _list_steps(b: Builder, layout: _Layout, tile: Value, offset: Value, steps: Value) -> None:
    """`steps` has a bit for each step from `offset` on."""
    counter, first = b.advance(tile, layout.count), b.convert("trunc", offset, "i32")
    before = b.convert("zext", b.load(counter, "i32"), INDEX)
    after = b.binary("add", before, b.convert("zext", b.intrinsic("ctpop", steps), INDEX))

    def list_lowest(number: Value, carried: list[Value]) -> list[Value]:
        (left,) = carried
        step = b.intrinsic("cttz", left, constant("i1", 1))
        b.store(_offset_place(b, layout, tile, number), b.binary("add", first, b.binary("mul", step, _STEP)))
        return [b.binary("and", left, b.binary("sub", left, 1))]

    b.loop(before, after, list_lowest, [steps])
    b.store(counter, b.convert("trunc", after, "i32"))


def _offset_place(b: Builder, layout: _Layout, tile: Value, number: Value) -> Value:
    return b.advance(b.advance(tile, layout.offsets), index(number), "i32")
