"""Depthwise convolution: an item is one row of the output, a tile some pixels of it × one strip of channels.

Each input is loaded once for all the pixels of the tile that use it. Where the multiply instruction sums pairs, two
taps are interleaved: from two rows where possible, since neighbouring pixels then share the interleaved register.
"""

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from nnkiln.backends.cpu.kernels.edges import emit_tile
from nnkiln.backends.cpu.kernels.epilogue import Epilogue, Strip, channel_order, fitted_rescale, strips_of
from nnkiln.backends.cpu.kernels.operands import dot_for
from nnkiln.codegen.llvm.builder import Value, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import (
    Buffer,
    Depthwise,
    Expr,
    View,
    const,
    loop_index,
    unravel,
)
from nnkiln.compiler.zero_points import centred_weights, initial_sums
from nnkiln.graph.sizes import interval, is_symbolic, typical

Tap: TypeAlias = tuple[int, int]
_UNROLLED_TAPS = 9


class DepthwiseGenerator:
    float_vectors = 1  # in a strip

    def __init__(self, kernel: Depthwise, isa: Isa) -> None:
        self.isa, self.dot = isa, dot_for(kernel, isa)
        self.function = KernelFunction(isa)
        self.b = self.function.b
        self.tile_channels = isa.lanes * (self.float_vectors if self.dot.input.is_float else 2)
        order = channel_order(kernel.output.shape[3], self.tile_channels, isa, in_pack_order=True)
        weights = centred_weights(kernel)
        kernel, initial = initial_sums(kernel, weights)
        if fitted := fitted_rescale(kernel, isa, order, weights, initial):
            initial = (initial + fitted.starts).astype(np.int32)
        self.kernel, self.epilogue = kernel, Epilogue(kernel, isa, order, fitted)
        self.initial_sums = Buffer.constant(initial[order])
        rows, columns = kernel.taps
        # Bands of as many rows as one multiply takes; an odd row at the end is a band of its own.
        self.bands = [
            (top, self.tap_groups(min(self.dot.depth, rows - top), columns)) for top in range(0, rows, self.dot.depth)
        ]
        self.weights = self._pack(weights[:, :, order])
        self.pixels = self._tile_pixels()

    def tap_groups(self, rows: int, columns: int) -> list[tuple[Tap, ...]]:
        """The taps that each multiply takes, in a band. A tap that comes up again has a weight of zero."""
        if self.dot.depth == 1 or rows == 2:
            return [tuple((row, column) for row in range(rows)) for column in range(columns)]
        starts = (max(min(column, columns - 2), 0) for column in range(0, columns, 2))
        return [((0, start), (0, min(start + 1, columns - 1))) for start in starts]

    def _pack(self, weights: np.typing.NDArray[np.generic]) -> View:
        """[tile, multiply, channel × depth]"""
        unused = weights.astype(self.dot.weight.numpy)
        taken = []
        for top, groups in self.bands:
            for row, column in (tap for group in groups for tap in group):
                taken.append(unused[top + row, column].copy())
                unused[top + row, column] = 0
        packed = np.reshape(taken, (-1, self.dot.depth, weights.shape[2] // self.tile_channels, self.tile_channels))
        return View.constant(packed.transpose(2, 0, 3, 1).reshape(packed.shape[2], packed.shape[0], -1))

    def _tile_pixels(self) -> int:
        width, vectors = self.kernel.output.shape[2], self.tile_channels // self.isa.lanes
        most = min(interval(width)[1], self.isa.registers // 2 // vectors, 8)
        if is_symbolic(width):
            return most
        return min(range(1, most + 1), key=lambda pixels: -(-width // pixels) * (pixels + 1.5))

    def generate(self) -> KernelCode:
        b, (batch, height, width, channels) = self.b, self.kernel.output.shape
        whole, rest = divmod(channels, self.tile_channels)
        row, tile = loop_index(batch * height), loop_index(-(-width // self.pixels))
        heights = list(dict.fromkeys([self.pixels, max(self.pixels // 2, 1), 1]))

        def emit_strips(scope: Evaluator, start: Expr, count: int) -> None:
            pixels = [(*unravel(row, (batch, height)), start + k) for k in range(count)]
            scope.hoist(pixels[0], [])
            if whole:
                strip = loop_index(whole)
                b.for_each(0, whole, lambda at: self._tile(scope.scope({strip: at}), pixels, strip, self.tile_channels))
            if rest:
                self._tile(scope, pixels, const(whole), rest)

        def emit_row(counter: Value) -> None:
            scope = Evaluator(self.function).scope({row: counter})
            self.start_row(scope, *unravel(row, (batch, height)))
            b.for_each(0, tile.extent, lambda at: emit_tile(scope.scope({tile: at}), tile, width, heights, emit_strips))

        b.for_each(self.function.begin, self.function.end, emit_row)
        name = f"depthwise_{self.dot.input}_{self.pixels}x{self.tile_channels}"
        return self.function.finish(name, row.extent, typical(self.kernel.multiply_adds) / self.isa.lanes)

    def _tile(self, scope: Evaluator, pixels: Sequence[Sequence[Expr]], number: Expr, width: int) -> None:
        kernel, b, lanes, window = self.kernel, self.b, self.isa.lanes, self.kernel.window
        (strip,) = strips_of(width, self.isa, in_pack_order=True)
        vectors, first_channel = strip.lanes.count // lanes, number * self.tile_channels
        batch, y, x = pixels[0]
        top, left = y * window.stride[0] - window.padding[0], x * window.stride[1] - window.padding[1]
        sums = self.first_sums(scope, first_channel, vectors, len(pixels))

        def add_band(scope: Evaluator, band: Expr, groups: Sequence[tuple[Tap, ...]], sums: list[Value]) -> list[Value]:
            rows = (band * self.dot.depth + row for row in range(groups[0][-1][0] + 1))
            starts = [
                kernel.input.offset_of((batch, top + row * window.dilation[0], left, first_channel)) for row in rows
            ]
            weights = self.weights.offset_of((number, band * len(self.bands[0][1]), 0))
            return self.add_band(scope, strip, starts, weights, groups, sums)

        looped = kernel.taps[0] // self.dot.depth if kernel.taps[0] * kernel.taps[1] > _UNROLLED_TAPS else 0
        if looped:
            band = loop_index(looped)
            sums = b.loop(0, looped, lambda at, s: add_band(scope.scope({band: at}), band, self.bands[0][1], s), sums)
        for remaining in range(looped, len(self.bands)):
            sums = add_band(scope, const(remaining), self.bands[remaining][1], sums)
        by_pixel = [sums[k * vectors : (k + 1) * vectors] for k in range(len(pixels))]
        if len(pixels) > 2 and self.epilogue.suits_a_loop(self.weights.shape[1], vectors):
            self.epilogue.emit_in_a_loop(scope, lambda k: (batch, y, x + k), by_pixel, [strip], *[first_channel] * 2)
        else:
            self.epilogue.emit(scope, pixels, by_pixel, [strip], first_channel, first_channel)

    def start_row(self, scope: Evaluator, batch: Expr, y: Expr) -> None:
        """May work out what serves the whole row."""

    def first_sums(self, scope: Evaluator, first_channel: Expr, vectors: int, pixels: int) -> list[Value]:
        element, lanes = element_of(self.initial_sums.dtype.numpy), self.isa.lanes
        addresses = (scope.address(self.initial_sums, first_channel + vector * lanes) for vector in range(vectors))
        return [self.b.load(address, element, lanes) for address in addresses] * pixels

    def uses(self, groups: Sequence[tuple[Tap, ...]], pixels: int) -> dict[tuple[Tap, ...], list[tuple[int, int]]]:
        """The pixels and multiplies that take each input."""
        window = self.kernel.window
        uses: dict[tuple[Tap, ...], list[tuple[int, int]]] = {}
        for pixel in range(pixels):
            for multiply, group in enumerate(groups):
                taken = tuple((row, pixel * window.stride[1] + column * window.dilation[1]) for row, column in group)
                uses.setdefault(taken, []).append((pixel, multiply))
        return uses

    def add_band(
        self,
        scope: Evaluator,
        strip: Strip,
        row_starts: Sequence[Expr],
        weights: Expr,
        groups: Sequence[tuple[Tap, ...]],
        sums: list[Value],
    ) -> list[Value]:
        b, dot, lanes, count = self.b, self.dot, self.isa.lanes, strip.lanes.count
        source, element, vectors = self.kernel.input, element_of(dot.input.numpy), count // lanes
        uses = self.uses(groups, len(sums) // vectors)

        @cache
        def load(buffer: Buffer, start: Expr, offset: int, count: int) -> Value:
            return b.load(scope.address(buffer, start, offset), element, count)

        sums = list(sums)
        for taken in sorted(uses):
            first, *second = (load(source.buffer, row_starts[row], x * source.strides[2], count) for row, x in taken)
            for vector in range(vectors):
                order = strip.lanes.order[vector * lanes : (vector + 1) * lanes]
                inputs = b.shuffle(first, [lane + tap * count for lane in order for tap in range(dot.depth)], *second)
                for pixel, multiply in uses[taken]:
                    offset = multiply * self.weights.strides[1] + vector * lanes * dot.depth
                    factors = load(self.weights.buffer, weights, offset, lanes * dot.depth)
                    sums[pixel * vectors + vector] = dot.accumulate(b, sums[pixel * vectors + vector], inputs, factors)
        return sums
