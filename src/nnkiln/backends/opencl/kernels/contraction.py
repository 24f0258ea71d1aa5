"""Convolutions and matrix products, as tiles of a matrix product whose left side is read straight from the image.

A work-item keeps `rows × columns` sums in registers. Where a layer has too few outputs to fill the device, the group
also splits the depth into slices, whose sums meet in local memory: one launch, and the same order on every run.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from nnkiln.backends.opencl.kernels.indices import Indices
from nnkiln.backends.opencl.kernels.operands import Operands
from nnkiln.backends.opencl.kernels.tiles import BOTH, STEP, Tile
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler.ir import Expr, View, const, minimum, unravel
from nnkiln.compiler.ir.rewrite import loads, substitute
from nnkiln.compiler.ir.views import dense_strides

_LANES = range(STEP)
_Step: TypeAlias = Callable[[Expr, Expr], list[Expr]]  # the elements of a round's step, for a row or a vector


def generate_contraction(operands: Operands, tile: Tile, writer: KernelWriter) -> KernelCode:
    return _Generator(operands, tile, writer).generate()


class _Generator:
    """Columns go in vectors of four. Rows and vectors count from the corner of the group's tile."""

    def __init__(self, operands: Operands, tile: Tile, writer: KernelWriter) -> None:
        self.operands, self.tile, self.writer, self.at = operands, tile, writer, Indices(writer)
        grid = operands.layers, _covering(operands.rows, tile.height), _covering(operands.columns, tile.width)
        self.groups, self.chunks = math.prod(grid), _covering(operands.steps, tile.steps)
        self.layer, self.down, self.across = self.at.unravel(writer.group(self.groups, tile.items), grid)
        self.item = writer.work_item("get_local_id", tile.items)
        if tile.staged == BOTH:  # NVIDIA's local memory serves a vector to two work-items at once if they are near
            pair = math.gcd(tile.down, 2)
            self.slice, y, self.x, odd = unravel(self.item, (tile.slices, tile.down // pair, tile.across, pair))
            self.y = y * pair + odd
        else:  # neighbours read neighbouring steps of one pixel
            self.y, self.slice, self.x = self.at.unravel(self.item, (tile.down, tile.slices, tile.across))
        self.sums = writer.private_array(operands.sum_type, (tile.rows, tile.columns + bool(operands.ones)))
        with self.writer.unrolled(self.sums.size) as n:
            writer.store(self.sums.buffer, n, const(0, operands.sum_type))
        # The slices' sums take the place of what was staged.
        self.shares_local = operands.type is operands.sum_type
        words = max(tile.staged_words, tile.partial_sums * self.shares_local)
        self.local = writer.local_array(operands.type, (words,)).buffer

    def generate(self) -> KernelCode:
        self._sum()
        if self.tile.slices > 1:
            self._finish_slices()
        else:
            with self._totals() as (row, vector, totals):
                self._store(row, vector, lambda: totals)
        name = f"{'depthwise_' * bool(self.operands.feeder)}contraction_{self.tile}"
        return self.writer.finish(name, self.groups, self.tile.items)

    def _own_row(self, number: Expr) -> Expr:
        return self.at.sum(self.y, (number, self.tile.down))

    def _own_vector(self, number: Expr) -> Expr:
        return self.at.sum(self.x, (number, self.tile.across))

    def _own_step(self, number: Expr) -> Expr:
        return self.at.sum(self.slice, (number, self.tile.slices))

    def _row(self, row: Expr) -> Expr:
        """Of the layer. Those past the edge repeat the last, so that only stores need a test."""
        return self.at.clamped(self.at.sum(row, (self.down, self.tile.height)), self.operands.rows - 1)

    def _columns(self, vector: Expr) -> list[Expr]:
        width, first = self.operands.width, self.at.sum(vector, (self.across, self.tile.width // STEP))
        runs = [first * (STEP // width) + n for n in range(STEP // width)]
        kept = [self.at.clamped(run, self.operands.columns // width - 1) for run in runs]
        return [run * width + n for run in kept for n in range(width)]

    def _step(self, chunk: Expr, within: Expr) -> Expr:
        return self.at.sum(within, (chunk, self.tile.steps), may_reach=self.tile.steps)

    def _multiply(self, pixel: _Step, weight: _Step) -> None:
        """This work-item's steps of a chunk."""
        writer, tile = self.writer, self.tile
        with writer.unrolled(tile.ahead) as round:
            if self.operands.ones:
                with writer.unrolled(tile.rows) as r:
                    self._add(r, const(tile.columns), writer.values(pixel(round, r)), self.operands.ones)
            with writer.unrolled(tile.columns // STEP) as v:
                weights = writer.values(weight(round, v))
                with writer.unrolled(tile.rows) as r:
                    pixels = writer.values(pixel(round, r))
                    for n in _LANES:
                        self._add(r, v * STEP + n, pixels, weights[n::STEP])

    def _add(self, row: Expr, column: Expr, pixels: Sequence[str], weights: Sequence[str]) -> None:
        total = self.writer.in_place(self.sums, (row, column))
        self.writer.line(f"{total} = {self.operands.added(self.writer, total, pixels, weights)};")

    def _sum(self) -> None:
        """Each round multiplies the chunk that the one before fetched, so a chunk's loads are all under way at once."""
        writer, at, tile = self.writer, self.at, self.tile
        (pixels, weights), is_fed = self._staging(), bool(self.operands.feeder and tile.staged)
        held_pixels = writer.private_array(self.operands.type, (tile.held_pixels, STEP))
        held_weights = writer.private_array(self.operands.type, (tile.held_weights, STEP))

        def pixel(round: Expr, r: Expr) -> list[Expr]:
            if tile.staged:
                place = ~chunk & 1, self._own_step(round), self._own_row(r)
                return [pixels[(*place, lane)] for lane in _LANES]
            return [held_pixels[round * tile.rows + r, lane] for lane in _LANES]

        def weight(round: Expr, v: Expr) -> list[Expr]:
            if tile.staged == BOTH:
                step, vector = self._own_step(round), self._own_vector(v)
                return [weights[~chunk & 1, step, lane, vector, n] for lane in _LANES for n in _LANES]
            return [held_weights[round * tile.columns + v * STEP + lane, n] for lane in _LANES for n in _LANES]

        def fetch() -> None:
            with writer.when(is_left):
                with self._weights_to_fetch() as (number, (step, lane, vector)):
                    values = self.operands.weights(at, self.layer, self._columns(vector), self._step(chunk, step), lane)
                    writer.store_all(held_weights.buffer, [(number * STEP + n, values[n]) for n in _LANES])
                with self._pixels_to_fetch() as (number, (row, step)):
                    place = self.layer, self._row(row), self._step(chunk, step)
                    if is_fed:  # nothing is gained by holding what has been waited for
                        self.operands.fetch_pixels(at, *place, self.local, pixels.offset_of((chunk & 1, step, row, 0)))
                    else:
                        self.operands.fetch_pixels(at, *place, held_pixels.buffer, number * STEP)

        with at.loop(self.chunks + 1) as chunk:
            is_left = at.below(chunk, self.chunks)
            if tile.staged == BOTH:  # all that is multiplied is in local memory, so the registers are free already
                fetch()
            with writer.when(chunk > 0):
                self._multiply(pixel, weight)
            if tile.staged != BOTH:
                fetch()
            if tile.staged and not is_fed:
                with writer.when(is_left), self._pixels_to_fetch() as (number, (row, step)):
                    self._stage(pixels, (chunk & 1, step, row), held_pixels, number)
            if tile.staged == BOTH:
                with writer.when(is_left), self._weights_to_fetch() as (number, place):
                    self._stage(weights, (chunk & 1, *place), held_weights, number)
            if tile.staged:
                writer.barrier()

    @contextmanager
    def _pixels_to_fetch(self) -> Iterator[tuple[Expr, Sequence[Expr]]]:
        """The number of each vector among those held, with its row and its step."""
        tile = self.tile
        if tile.staged:
            with self._shares((tile.height, tile.steps), is_short=not self.operands.feeder) as share:
                yield share
        else:
            with self.writer.unrolled(tile.ahead) as round, self.at.repeating(tile.rows, not self.operands.feeder) as r:
                yield round * tile.rows + r, (self._own_row(r), self._own_step(round))

    @contextmanager
    def _weights_to_fetch(self) -> Iterator[tuple[Expr, Sequence[Expr]]]:
        """The same, with the step, the lane of that, and the vector of columns."""
        tile, writer = self.tile, self.writer
        if tile.staged == BOTH:
            with self._shares((tile.steps, STEP, tile.width // STEP)) as share:
                yield share
        else:
            with (
                writer.unrolled(tile.ahead) as round,
                writer.unrolled(tile.columns // STEP) as v,
                writer.unrolled(STEP) as lane,
            ):
                yield round * tile.columns + v * STEP + lane, (self._own_step(round), lane, self._own_vector(v))

    def _staging(self) -> tuple[View, View]:
        """[half, step, row, lane] and [half, step, lane, vector, column]. Chunks take the halves in turn."""
        tile, half = self.tile, self.tile.staged_words // 2
        row = (tile.steps | 1) * STEP  # an odd number of steps puts neighbouring rows in different banks
        strides = (STEP, row) if tile.staged == BOTH else (tile.height * STEP, STEP)
        weights = 2, tile.steps, STEP, tile.width // STEP, STEP
        return (
            View(self.local, (2, tile.steps, tile.height, STEP), (half, *strides, 1)),
            View(self.local, weights, (half, *dense_strides(weights)[1:]), tile.height * row),
        )

    def _stage(self, target: View, place: Sequence[Expr], held: View, share: Expr) -> None:
        self.writer.store_all(target.buffer, [(target.offset_of((*place, n)), held[share, n]) for n in _LANES])

    @contextmanager
    def _shares(self, grid: tuple[int, ...], is_short: bool = True) -> Iterator[tuple[Expr, Sequence[Expr]]]:
        """The points of a grid that fall to this work-item."""
        count, items = math.prod(grid), self.tile.items
        with self.at.repeating(_covering(count, items), is_short) as share:
            place = share * items + self.item
            with self.writer.when(place < count):
                place = minimum(place, count - 1)
                yield share, unravel(place, grid) if self.tile.staged == BOTH else self.at.unravel(place, grid)

    @contextmanager
    def _totals(self) -> Iterator[tuple[Expr, Expr, list[Expr]]]:
        """Each of this work-item's vectors of sums, with its row and its place in that."""
        tile, operands = self.tile, self.operands
        with self.writer.unrolled(tile.rows) as r, self.writer.unrolled(tile.columns // STEP) as v:
            vector, totals = self._own_vector(v), [self.sums[r, v * STEP + n] for n in _LANES]
            if operands.ones:
                channels = [operands.position(self.layer, const(0), column)[3] for column in self._columns(vector)]
                row_sum = self.sums[r, tile.columns]
                totals = [operands.with_row_sum(t, row_sum, c) for t, c in zip(totals, channels, strict=True)]
            yield self._own_row(r), vector, totals

    def _finish_slices(self) -> None:
        writer, at, tile, type = self.writer, self.at, self.tile, self.operands.sum_type
        grid = tile.height, tile.width // STEP
        buffer = self.local if self.shares_local else writer.local_array(type, (tile.partial_sums,)).buffer
        parts = View(buffer, (tile.slices, *grid, STEP), dense_strides((tile.slices, *grid, STEP)))
        with self._totals() as (row, vector, totals):
            writer.store_all(buffer, [(parts.offset_of((self.slice, row, vector, n)), totals[n]) for n in _LANES])
        writer.barrier()

        def summed() -> list[Expr]:
            sums = [writer.variable(type, "0") for _ in _LANES]
            with at.loop(tile.slices, unrolled=min(tile.slices, 8) if tile.staged == BOTH else 4) as part:
                names = writer.values(total + parts[part, row, vector, n] for n, total in enumerate(sums))
                for total, name in zip(sums, names, strict=True):
                    writer.line(f"{writer.value(total)} = {name};")
            return sums

        with at.loop(_covering(math.prod(grid), tile.items)) as share:
            place = at.sum(self.item, (share, tile.items))
            with writer.when(at.below(place, math.prod(grid))):
                row, vector = at.unravel(place, grid)
                self._store(row, vector, summed)

    def _store(self, row: Expr, vector: Expr, totals: Callable[[], Sequence[Expr]]) -> None:
        writer, at, operands, kernel = self.writer, self.at, self.operands, self.operands.kernel
        own_row = at.sum(row, (self.down, self.tile.height))
        own_vector = at.sum(vector, (self.across, self.tile.width // STEP))
        with writer.when(at.below(own_row, operands.rows) & at.below(own_vector * STEP, operands.columns)):
            kept = writer.named(own_row.type, writer.value(own_row), (0, operands.rows - 1))
            places = [operands.position(self.layer, kept, column) for column in self._columns(vector)]
            values = [substitute(kernel.value, dict(zip(kernel.indices, place, strict=True))) for place in places]
            writer.values(filter(writer.can_compute, loads(*values)))  # they arrive while the slices are summed
            finished = [operands.finished(total, place[3]) for total, place in zip(totals(), places, strict=True)]
            widened, elements = [total.cast(kernel.accumulator.type) for total in finished], []
            for name, place, value in zip(writer.values(widened), places, values, strict=True):
                total = writer.named(kernel.accumulator.type, name, kernel.accumulator.bounds)
                elements.append((kernel.output.offset_of(place), substitute(value, {kernel.accumulator: total})))
            for start in range(0, STEP, operands.width):
                with writer.when(at.below(own_vector * STEP + start, operands.columns) if start else const(True)):
                    writer.store_all(kernel.output.buffer, elements[start : start + operands.width])


def _covering(count: int, size: int) -> int:
    return (count + size - 1) // size
