"""Keeps an outlier within its own windows, where a float convolution runs by Winograd's algorithm.

A transform mixes all the pixels of a tile, so each output gets rounding errors in proportion to the largest, and a NaN
reaches them all. The input stage therefore weighs the tile's energy against that of each of its four middle pixels, one
of which is in every window. Where the tile is too uneven, or not finite, the output stage computes it directly.
"""

from collections.abc import Sequence

import numpy as np

from nnkiln.backends.cpu.kernels.tiling import input_offset
from nnkiln.cache.weights import packed
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.compiler.ir import Buffer, Contraction, Expr, View, loop_index, unravel
from nnkiln.graph import Array, mapping
from nnkiln.graph.frozen import frozen

MIDDLE_PIXELS = 4
_MOST_UNEVEN = 2.0**11  # in energy. An output's error is about 3e-7 of its window's own result times the root of this.
_CHAINS = 4  # of the other pixels' multiply-adds, to hide their latency


@frozen(eq=False)
class Guard:
    margins: View  # [tile, middle pixel]: its energy less its share of the tile's
    least_margin: float  # below zero, as a bias hides the errors beside an empty window
    importance: Buffer  # of each input channel: the mean square of its weights, over that of all
    weights: Buffer  # [strip of channels, tap, input channel, lane]

    @staticmethod
    def of(weights_ohwi: Array, biases: Array, order: Array, lanes: int, margins: View) -> "Guard":
        def fill(by_strip: Array) -> None:
            for strip, channels in zip(by_strip, order.reshape(-1, lanes), strict=True):
                strip[...] = weights_ohwi[channels].reshape(lanes, 9, -1).transpose(1, 2, 0)

        shape = order.size // lanes, 9, weights_ohwi.shape[3], lanes
        by_strip = packed(shape, np.float32, fill, weights_ohwi, "Winograd's guard", order)
        with np.errstate(all="ignore"):
            squares = np.einsum("otcl,otcl->c", by_strip, by_strip, dtype=np.float64) / (order.size * 9)
            typical = max(squares.mean(), np.finfo(np.float64).tiny)
            floor = np.nan_to_num(np.float32(np.median(np.square(biases, dtype=np.float64)) / (9 * typical)))
            importance = Buffer.constant((squares / typical).astype(np.float32))
        mapping.release(by_strip)  # few runs read it
        return Guard(margins, -float(floor), importance, Buffer.constant(by_strip))

    def no_energies(self, lanes: int) -> list[Value]:
        """Those of the middle pixels, and of all others together."""
        return [constant("float", 0, lanes)] * (MIDDLE_PIXELS + 1)

    def record(self, scope: Evaluator, tile: Expr, energies: Sequence[Value]) -> None:
        b, (*middles, others) = scope.b, energies
        total = b.binary("fadd", _sum(b, middles), others)
        margins = [b.intrinsic("fmuladd", total, -1 / _MOST_UNEVEN, middle) for middle in middles]
        b.store(scope.address(self.margins.buffer, self.margins.offset_of((tile, 0))), _sums_of_lanes(b, margins))

    def is_even(self, scope: Evaluator, tile: Expr) -> Value:
        b, address = scope.b, scope.address(self.margins.buffer, self.margins.offset_of((tile, 0)))
        holds = b.compare("oge", b.load(address, "float", MIDDLE_PIXELS), self.least_margin)
        return b.call(f"llvm.vector.reduce.and.{holds.suffix}", "i1", 1, holds)


class Energies:
    """Of one vector of channels, gathered as the transform loads each pixel of a tile."""

    def __init__(self, b: Builder, size: int) -> None:
        self._b, self._middle = b, (size // 2 - 1, size // 2)
        self._middles: list[Value] = []
        self._chains: list[Value] = []

    def noting(self, y: int, x: int, pixel: Value) -> Value:
        b = self._b
        if y in self._middle and x in self._middle:
            self._middles.append(b.binary("fmul", pixel, pixel))
        elif len(self._chains) < _CHAINS:
            self._chains.append(b.binary("fmul", pixel, pixel))
        else:
            self._chains.append(b.intrinsic("fmuladd", pixel, pixel, self._chains.pop(0)))
        return pixel

    def added_to(self, totals: Sequence[Value], importance: Value) -> list[Value]:
        own = [*self._middles, _sum(self._b, self._chains)]
        return [self._b.intrinsic("fmuladd", x, importance, total) for x, total in zip(own, totals, strict=True)]


def emit_directly(
    scope: Evaluator,
    kernel: Contraction,
    guard: Guard,
    pixels: Sequence[Sequence[Expr]],
    first_channel: Expr,
    biases: Value,
) -> list[Value]:
    """The sums of one register of channels for each of `pixels`, which lie at constant distances from the first."""
    b, lanes, strides = scope.b, biases.lanes, kernel.input.strides
    tap = loop_index(9)
    y, x = unravel(tap, (3, 3))
    first, *_ = offsets = [input_offset(kernel, pixel) for pixel in pixels]

    def add_tap(at: Value, sums: list[Value]) -> list[Value]:
        outer = scope.scope({tap: at})
        source = outer.address(kernel.input.buffer, first + y * strides[1] + x * strides[2])
        filters = outer.address(guard.weights, (first_channel * 9 + tap * lanes) * kernel.depth)

        def add_channel(at: Value, sums: list[Value]) -> list[Value]:
            weights = b.load(b.advance(filters, b.binary("mul", at, lanes), "float"), "float", lanes)
            start = b.advance(source, at, "float")
            inputs = (b.load(b.advance(start, (offset - first).attr, "float"), "float") for offset in offsets)
            return [b.intrinsic("fmuladd", b.splat(x, lanes), weights, s) for x, s in zip(inputs, sums, strict=True)]

        return b.loop(0, kernel.depth, add_channel, sums)

    return b.loop(0, tap.extent, add_tap, [biases] * len(pixels))


def _sum(b: Builder, terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return b.binary("fadd", _sum(b, terms[:half]), _sum(b, terms[half:])) if half else terms[0]


def _sums_of_lanes(b: Builder, vectors: Sequence[Value]) -> Value:
    """A lane for each of four vectors. Neighbours are added within 128 bits first, where shuffles are cheapest."""
    lanes = vectors[0].lanes
    if lanes < MIDDLE_PIXELS:
        return b.gather_scalars([_sum(b, b.split(vector, 1)) for vector in vectors], MIDDLE_PIXELS)

    def pair_sums(first: Value, second: Value) -> Value:
        evens = [start + pick for start in range(0, lanes, 4) for pick in (0, 2, lanes, lanes + 2)]
        return b.binary("fadd", *(b.shuffle(first, [pick + odd for pick in evens], second) for odd in range(2)))

    total = pair_sums(pair_sums(*vectors[:2]), pair_sums(*vectors[2:]))
    while total.lanes > MIDDLE_PIXELS:
        total = b.binary("fadd", *b.split(total, total.lanes // 2))
    return total
