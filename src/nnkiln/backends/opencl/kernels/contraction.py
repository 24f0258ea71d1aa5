"""Convolutions and matrix products, as tiles of a matrix product whose left side is read straight from the image.

A work-item keeps `rows × columns` sums in registers. Where a layer has too few outputs to fill the device, the group
also splits the depth into slices, whose sums meet in local memory: one launch, and the same order on every run.
"""

import math
from collections.abc import Callable, Sequence

from nnkiln.backends.opencl.kernels.operands import Depth, Operands
from nnkiln.backends.opencl.kernels.tiling import Tile
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Expr, View, const, minimum, unravel
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.graph.sizes import is_long, typical

_UNROLLED_PRODUCTS = 256


def generate_contraction(operands: Operands, tile: Tile) -> KernelCode:
    return _Generator(operands, tile).generate()


class _Generator:
    def __init__(self, operands: Operands, tile: Tile) -> None:
        self.operands, self.tile, self.problem = operands, tile, operands.problem
        self.writer: KernelWriter = operands.writer
        writer, problem = self.writer, self.problem
        self.width = min(problem.width, tile.columns)
        self.grid = problem.layers, -(-problem.rows // tile.height), -(-problem.columns // tile.width)
        self.layer, down, across = unravel(writer.group(tile.groups(problem), tile.items), self.grid)
        self.top, self.left = down * tile.height, across * tile.width
        self.item = writer.work_item("get_local_id", tile.items)
        if tile.staged:
            self.slice, y, x = unravel(self.item, (tile.slices, tile.down, tile.across))
        else:  # neighbours then read neighbouring steps of one pixel
            y, self.slice, x = unravel(self.item, (tile.down, tile.slices, tile.across))
        # Within the group's tile. Neighbouring work-items take neighbouring vectors of columns.
        self.rows = [y + row * tile.down for row in range(tile.rows)]
        self.columns = [(x + n // self.width * tile.across) * self.width + n % self.width for n in range(tile.columns)]
        zero = writer.value(const(0, operands.sum_type))
        self.sums = [[writer.variable(operands.sum_type, zero) for _ in self.columns] for _ in self.rows]
        self.row_sums = [writer.variable(operands.sum_type, zero) for _ in self.rows]

    def generate(self) -> KernelCode:
        tile, operands = self.tile, self.operands
        (self._sum_staged if tile.staged else self._sum_directly)()
        channels = [operands.position(self.layer, const(0), self._column(column))[3] for column in self.columns]
        totals = [
            [operands.with_row_sum(total, row_sum, channel) for total, channel in zip(sums, channels, strict=True)]
            for sums, row_sum in zip(self.sums, self.row_sums, strict=True)
        ]
        if tile.slices > 1:
            self._finish_slices(totals)
        else:
            for row, sums in zip(self.rows, totals, strict=True):
                for at in range(0, tile.columns, self.width):
                    self._store(row, self.columns[at], sums[at : at + self.width])
        return self.writer.finish(f"contraction_{tile}", tile.groups(self.problem), tile.items)

    def _row(self, row: Expr) -> Expr:
        """Of the layer. Those past the edge repeat the last, so that only stores need a test."""
        return minimum(self.top + row, self.problem.rows - 1)

    def _column(self, column: Expr) -> Expr:
        last = self.problem.columns // self.width - 1
        return minimum((self.left + column) // self.width, last) * self.width + column % self.width

    def _multiply(self, pixel: Callable[[Expr, int], Expr], weight: Callable[[Expr, int], Expr]) -> None:
        """One step of every sum."""
        writer, lanes = self.writer, range(self.problem.step)
        pixels = [[pixel(row, lane) for lane in lanes] for row in self.rows]
        weights = [[weight(column, lane) for lane in lanes] for column in self.columns]
        writer.values(element for elements in (*pixels, *weights) for element in elements)
        weight_names = [writer.values(elements) for elements in weights]
        for elements, sums, row_sum in zip(pixels, self.sums, self.row_sums, strict=True):
            names = writer.values(elements)
            for total, factors in zip(map(writer.value, sums), weight_names, strict=True):
                writer.line(f"{total} = {self.operands.added(total, names, factors)};")
            if text := self.operands.row_sum_added(writer.value(row_sum), names):
                writer.line(f"{writer.value(row_sum)} = {text};")

    def _unroll(self, rounds: int) -> None:
        """The next loop, so that its loads overlap."""
        times = min(typical(rounds), _UNROLLED_PRODUCTS // (self.tile.rows * self.tile.columns * self.problem.step), 8)
        if times > 1 and self.writer.device.is_gpu:
            self.writer.line(f"#pragma unroll {times}")

    def _sum_directly(self) -> None:
        writer, operands, (height, width) = self.writer, self.operands, self.operands.kernel.taps
        rounds = -(-self.problem.steps // self.tile.slices)
        with writer.loop(height) as tap_y, writer.loop(width) as tap_x:
            self._unroll(rounds)
            with writer.loop(rounds) as round:
                depth = Depth(tap_y, tap_x, round * self.tile.slices + self.slice)
                self._multiply(
                    lambda row, lane: operands.pixel(self.layer, self._row(row), depth, lane),
                    lambda column, lane: operands.weight(self.layer, self._column(column), depth, const(lane)),
                )

    def _sum_staged(self) -> None:
        """The group copies a chunk of both sides to local memory, and fetches the next while it multiplies."""
        writer, tile, step = self.writer, self.tile, self.problem.step
        steps = tile.slices * tile.staged
        chunks = (*self.operands.kernel.taps, -(-self.problem.steps // steps))
        # A step of padding puts neighbouring rows in different banks.
        pixels = writer.local_array(self.operands.type, (tile.height, steps + 1, step))
        weights = writer.local_array(self.operands.type, (steps, step, tile.width))
        with writer.scope():
            first = self._fetch(unravel(const(0), chunks), pixels, weights)
            fetched = writer.values(value for _, _, elements in first for _, value in elements)
        held = [writer.variable(self.operands.type, name) for name in fetched]
        count = self.problem.taps * chunks[2]
        with writer.loop(count) as chunk:
            remaining = iter(held)
            for view, is_needed, elements in first:
                with writer.when(is_needed):
                    writer.store_all(view.buffer, [(offset, next(remaining)) for offset, _ in elements])
            writer.barrier()
            if is_long(count):
                following = self._fetch(unravel(minimum(chunk + 1, count - 1), chunks), pixels, weights)
                names = writer.values(value for _, _, elements in following for _, value in elements)
                for register, name in zip(held, names, strict=True):
                    writer.line(f"{writer.value(register)} = {name};")
            self._unroll(tile.staged)
            with writer.loop(tile.staged) as round:
                at = round * tile.slices + self.slice
                self._multiply(lambda row, lane: pixels[row, at, lane], lambda column, lane: weights[at, lane, column])
            writer.barrier()

    def _fetch(
        self, chunk: Sequence[Expr], pixels: View, weights: View
    ) -> list[tuple[View, Expr, list[tuple[Expr, Expr]]]]:
        """This work-item's vectors of a chunk: where each goes, whether it exists, and its offsets and values."""
        operands, (steps, lanes, columns) = self.operands, weights.shape

        def depth(step: Expr) -> Depth:
            return Depth(chunk[0], chunk[1], chunk[2] * steps + step)

        vectors = []
        for is_needed, (row, step) in self._shares((self.tile.height, steps)):
            values = [operands.pixel(self.layer, self._row(row), depth(step), lane) for lane in range(lanes)]
            vectors.append((pixels, is_needed, [(pixels.offset_of((row, step, n)), v) for n, v in enumerate(values)]))
        for is_needed, (step, lane, vector) in self._shares((steps, lanes, columns // self.width)):
            run = [vector * self.width + n for n in range(self.width)]
            values = [operands.weight(self.layer, self._column(column), depth(step), lane) for column in run]
            offsets = [weights.offset_of((step, lane, column)) for column in run]
            vectors.append((weights, is_needed, list(zip(offsets, values, strict=True))))
        return vectors

    def _shares(self, shape: tuple[int, ...]) -> list[tuple[Expr, tuple[Expr, ...]]]:
        """The points of a grid that fall to this work-item, each with whether it is on the grid at all."""
        count = math.prod(shape)
        places = [self.item + start for start in range(0, count, self.tile.items)]
        return [(place < count, unravel(minimum(place, count - 1), shape)) for place in places]

    def _finish_slices(self, totals: Sequence[Sequence[Expr]]) -> None:
        writer, tile = self.writer, self.tile
        parts = writer.local_array(self.operands.sum_type, (tile.slices, tile.height, tile.width))
        places = [parts.offset_of((self.slice, row, column)) for row in self.rows for column in self.columns]
        writer.store_all(parts.buffer, list(zip(places, (total for sums in totals for total in sums), strict=True)))
        writer.barrier()
        width = math.gcd(self.width, 1 << max(tile.height * tile.width // tile.items, 1).bit_length() - 1)
        for is_needed, (row, vector) in self._shares((tile.height, tile.width // width)):
            with writer.when(is_needed):
                run = [vector * width + n for n in range(width)]
                sums = [[parts[part, row, column] for part in range(tile.slices)] for column in run]
                self._store(row, run[0], [sum(terms[1:], start=terms[0]) for terms in sums])

    def _store(self, row: Expr, column: Expr, totals: Sequence[Expr]) -> None:
        """Finish the elements from `column` on, in one row of the group's tile."""
        writer, kernel, elements = self.writer, self.operands.kernel, []
        with writer.when((self.top + row < self.problem.rows) & (self.left + column < self.problem.columns)):
            places = [
                self.operands.position(self.layer, self._row(row), self._column(column + n)) for n in range(len(totals))
            ]
            finished = [self.operands.finished(total, at[3]) for total, at in zip(totals, places, strict=True)]
            for name, at in zip(writer.values(finished), places, strict=True):
                total = writer.variable(kernel.accumulator.type, name, kernel.accumulator.bounds)
                value = substitute(
                    kernel.value, {kernel.accumulator: total, **dict(zip(kernel.indices, at, strict=True))}
                )
                elements.append((kernel.output.offset_of(at), value))
            writer.store_all(kernel.output.buffer, elements)
