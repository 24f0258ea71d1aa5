"""Attention in one pass over the keys and values. A work-group takes some rows of a head, a chunk of places at a time.

Each row keeps its greatest score so far, and rescales its sums whenever that rises. Where a few rows look at a long
cache, several groups share its chunks, and Maps weigh their sums together in a fixed order.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from nnkiln.backends.opencl.devices import Device
from nnkiln.backends.opencl.kernels.stages import GROUP_ITEMS, sharing
from nnkiln.backends.opencl.writer import KernelCode, KernelWriter
from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Kernel, Map, Op, Type, View, clamp, const, minimum, select
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.lowering.numerics.transcendental import fast_exp
from nnkiln.compiler.schedule.attention import ORDINARY_SCORE, Attention
from nnkiln.graph import DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import is_one, is_symbolic, typical

_LOWEST, _GREATEST = DType.FLOAT32.finite_limits  # as the first greatest score, −∞ would make NaN of a chunk of −∞
_FEW_ROWS, _MOST_PARTS = 8, 16
_USUAL_SIZES = 1, 32, 128  # the fewest heads, rows and places to expect, where a run decides
_PADDING_BYTES = 256  # that aligning the local arrays may take
_MOST_SUMS = 32  # of a work-item


def widest_head(device: Device) -> int:
    """A few keys and a few queries must fit in local memory."""
    return device.local_bytes // 64 if device.group_items >= 16 and device.local_bytes >= 4096 else 0


@frozen
class Tile:
    rows: int  # of a work-item
    places: int
    down: int  # work-items of a group
    across: int
    has_both: bool  # keys and values are staged at once, which spares a wait for memory
    parts: int = 1  # groups that share the chunks

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def chunk(self) -> int:
        return self.across * self.places

    def __str__(self) -> str:
        return f"{self.rows}x{self.places}_by_{self.down}x{self.across}{f'_split{self.parts}' * (self.parts > 1)}"

    def local_floats(self, depth: int, columns: int) -> int:
        keys, values = self.chunk * _pitch(depth), _padded(columns, self.across) * _pitch(self.chunk)
        staged = keys + values if self.has_both else max(keys, values)
        return staged + self.height * (_pitch(depth) + _pitch(self.chunk) + self.across + 1)


@frozen(eq=False, kw_only=True)
class TiledAttention(Attention):
    """With several parts, the output is [head, part, row, column] of plain sums. The last two are a total and a top."""

    tile: Tile


def best_tile(attention: Attention, device: Device) -> Tile:
    sizes = zip((index.extent for index in attention.at), _USUAL_SIZES, strict=True)
    heads, rows, places = (max(typical(size), usual) if is_symbolic(size) else size for size, usual in sizes)
    depth, columns, most = attention.keys.shape[2], attention.values.shape[1], min(GROUP_ITEMS, device.group_items)
    is_few = rows <= _FEW_ROWS
    if is_few:
        shapes = [(1, 1, down, across) for down in (rows, -(-rows // 2), 1) for across in (64, 32, 16)]
        shapes += [(1, 1, 1, 8), (1, 1, 1, 4)]
        tiles = [Tile(*shape, has_both) for shape in shapes for has_both in (True, False)]
    else:
        shapes = [(4, 4, 8, 16), (2, 4, 8, 16), (2, 2, 8, 16), (1, 4, 8, 16), (1, 2, 8, 16), (1, 2, 4, 16)]
        tiles = [Tile(*shape, False) for shape in (*shapes, (1, 1, 4, 16), (1, 1, 4, 8), (1, 1, 2, 4))]
    room = device.local_bytes - _PADDING_BYTES
    *tiles, smallest = (t for t in tiles if t.down * t.across <= most and 4 * t.local_floats(depth, columns) <= room)

    def suits(tile: Tile) -> bool:
        is_busy = tile.rows == 1 or heads * -(-rows // tile.height) >= 2 * device.compute_units
        has_registers = tile.rows == 1 or tile.rows * columns <= _MOST_SUMS * tile.across
        return is_busy and has_registers and tile.chunk < 2 * places and tile.height < 2 * rows

    tile = next(filter(suits, tiles), smallest)
    wanted = 2 * device.compute_units // (heads * -(-rows // tile.height)) if is_few and device.is_gpu else 1
    return replace(tile, parts=max(min(wanted, places // tile.chunk, _MOST_PARTS), 1))


def with_tile(kernel: Map, attention: Attention, device: Device) -> list[Kernel]:
    tile = best_tile(attention, device)
    tiled = TiledAttention(**vars(attention), tile=tile)
    if tile.parts == 1:
        return [replace(kernel, schedule=tiled)]
    (heads, _, rows, columns), parts = kernel.output.shape, tile.parts
    sums = _temporary(heads, parts, rows, columns + 2)
    weights = _temporary(heads, rows, parts)

    def weight(head: Expr, row: Expr, part: Expr) -> Expr:
        top = ir.reduce(Op.MAX, [parts], lambda other: sums[head, other, row, columns + 1])
        return fast_exp((sums[head, part, row, columns + 1] - top) * attention.beta)

    def weighed(column: Expr | int) -> Expr:
        head, _, row, _ = kernel.indices
        return ir.reduce(Op.ADD, [parts], lambda part: weights[head, row, part] * sums[head, part, row, column])

    mixed = weighed(kernel.indices[3]) * (1 / weighed(columns))
    return [
        replace(Map.of(sums, lambda *_: attention.mixed, kernel.origins), schedule=tiled),
        Map.of(weights, weight, kernel.origins),
        replace(kernel, value=substitute(kernel.value, {attention.mixed: mixed}), schedule=None),
    ]


def generate_attention(kernel: Map, attention: TiledAttention, writer: KernelWriter) -> KernelCode:
    return _Generator(kernel, attention, writer).generate()


class _Generator:
    def __init__(self, kernel: Map, attention: TiledAttention, writer: KernelWriter) -> None:
        self.kernel, self.attention, self.writer = kernel, attention, writer
        self.tile = tile = attention.tile
        heads, self.rows, self.places = (index.extent for index in attention.at)
        self.depth, self.columns = attention.keys.shape[2], attention.values.shape[1]
        self.own_columns, self.items = -(-self.columns // tile.across), tile.down * tile.across
        grid = heads, -(-self.rows // tile.height), tile.parts
        self.groups = math.prod(grid)
        self.head, down, self.part = ir.unravel(writer.group(self.groups, self.items), grid)
        self.top = down * tile.height
        self.item = writer.work_item("get_local_id", self.items)
        self.y, self.x = ir.unravel(self.item, (tile.down, tile.across))

        def lines(count: int, length: int) -> View:
            return writer.local_array(Type.F32, (count, _pitch(length))).sliced(1, 0, _padded(length, 4))

        self.queries, self.shares = lines(tile.height, self.depth), lines(tile.height, tile.chunk)
        self.keys, self.values = lines(tile.chunk, self.depth), lines(self.own_columns * tile.across, tile.chunk)
        if not tile.has_both:
            larger = max(self.keys.buffer, self.values.buffer, key=lambda buffer: buffer.size)
            self.keys, self.values = replace(self.keys, buffer=larger), replace(self.values, buffer=larger)
        self.partial = writer.local_array(Type.F32, (tile.height, tile.across))  # of each row's statistic
        self.tops, self.totals = writer.zeroed_floats(tile.rows), writer.zeroed_floats(tile.rows)
        self.mixed = writer.zeroed_floats(tile.rows, self.own_columns)

    def generate(self) -> KernelCode:
        writer, attention = self.writer, self.attention
        queries = attention.queries
        self._stage(self.queries, lambda row, k: queries.get((self.head, self._row(row), k)), is_by_line=True)
        self._reset()
        is_complete = const(False)
        if attention.shown[0].is_number:
            self._visit(const(0), const(self.places), self.part, const(self.tile.parts))
        else:
            is_complete = self._visit_shown()
        self._end(is_complete)
        return writer.finish(f"attention_{self.tile}", self.groups, self.items)

    def _read(self, element: str) -> Expr:
        return self.writer.variable(Type.F32, element)

    def _set(self, element: str, value: Expr | float) -> None:
        self.writer.line(f"{element} = {self.writer.value(const(value, Type.F32))};")

    def _row(self, row: Expr) -> Expr:
        """Those past the edge repeat the last, so that only stores need a test."""
        return minimum(self.top + row, self.rows - 1)

    @contextmanager
    def _own_rows(self) -> Iterator[tuple[Expr, Expr]]:
        """Each one's number in the work-item, and in the group."""
        with self.writer.unrolled(self.tile.rows) as own:
            yield own, own * self.tile.down + self.y

    def _reset(self) -> None:
        with self._own_rows() as (own, _):
            self._set(self.tops(own), _LOWEST)
            self._set(self.totals(own), 0.0)
            with self.writer.unrolled(self.own_columns) as column:
                self._set(self.mixed(own, column), 0.0)

    def _stage(self, lines: View, element: Callable[[Expr, Expr], Expr], *, is_by_line: bool) -> None:
        """Neighbouring work-items take neighbouring vectors of a line, or else the same one of neighbouring lines."""
        order = 1 if is_by_line else -1
        with sharing((lines.shape[0], lines.shape[1] // 4)[::order], self.writer, self.item, self.items, most=8) as at:
            line, vector = at[::order]
            run = [4 * vector + k for k in range(4)]
            self.writer.store_all(lines.buffer, [(lines.offset_of((line, k)), element(line, k)) for k in run])

    def _product(self, left: View, right: View) -> Callable[..., str]:
        """The sums along this work-item's lines of both."""
        writer, count = self.writer, right.shape[0] // self.tile.across
        sums = writer.zeroed_floats(self.tile.rows, count)
        with (
            writer.unrolled(left.shape[1] // 4, most=max(16 // (self.tile.rows * count), 2)) as step,
            writer.unrolled(count) as other,
        ):
            factors = writer.values(right[other * self.tile.across + self.x, 4 * step + k] for k in range(4))
            with self._own_rows() as (own, row):
                total = sums(own, other)
                for a, b in zip(writer.values(left[row, 4 * step + k] for k in range(4)), factors, strict=True):
                    total = writer.dialect.function(Op.MUL_ADD, Type.F32, a, b, total)
                writer.line(f"{sums(own, other)} = {total};")
        return sums

    def _across(self, combine: Op, row: Expr, start: str) -> Expr:
        """Of a row's partial statistics."""
        total = self._read(start)
        with self.writer.unrolled(self.tile.across // 4, most=16) as step:
            self.writer.values(parts := [self.partial[row, 4 * step + k] for k in range(4)])
            for part in parts:
                self.writer.accumulate(self.writer.value(total), combine, part)
        return total

    def _visit_shown(self) -> Expr:
        """Gives whether it has visited all places after all, as an unusual score asks."""
        writer, tile, attention, places = self.writer, self.tile, self.attention, self.places
        first, end = writer.variable(Type.I32, writer.value(const(places - 1))), writer.variable(Type.I32, "1")
        with writer.loop(tile.height) as row:
            at = {attention.at[0]: self.head, attention.at[1]: self._row(row)}
            for total, combine, own in zip((first, end), (Op.MIN, Op.MAX), attention.shown, strict=True):
                writer.accumulate(writer.value(total), combine, substitute(own, at))
        is_complete = writer.variable(Type.BOOL, "0")
        flags = writer.local_array(Type.I32, (tile.height,))
        with writer.loop(2) as attempt:
            is_due = attempt.equals(0) | is_complete
            start = select(is_complete, 0, clamp(first, 0, places - 1))
            stop = select(is_due, select(is_complete, places, clamp(end, 0, places)), 0)
            part, parts = select(is_complete, 0, self.part), select(is_complete, const(1), tile.parts)
            self._visit(start, stop, part, parts)
            has_begun = (start // tile.chunk + part) * tile.chunk < stop
            may_retry = attempt.equals(0) & has_begun & ((start > 0) | (stop < places))
            with self._own_rows() as (own, row), writer.when(self.x.equals(0)):
                is_unusual = abs(self._read(self.tops(own))) > ORDINARY_SCORE / min(attention.beta, 1)
                writer.store(flags.buffer, row, (may_retry & is_unusual).cast(Type.I32))
            writer.barrier()
            with writer.when(ir.reduce(Op.MAX, [tile.height], lambda row: flags[row]) > 0):
                writer.line(f"{writer.value(is_complete)} = 1;")
                self._reset()
            writer.barrier()
        return is_complete

    def _visit(self, start: Expr, stop: Expr, part: Expr, parts: Expr) -> None:
        writer, chunk = self.writer, self.tile.chunk
        name, last = writer.fresh_name(), writer.value((stop + chunk - 1) // chunk)
        first, step = writer.values([start // chunk + part, parts])
        with writer.block(f"for (int {name} = {first}; {name} < {last}; {name} += {step})"):
            self._add_chunk(writer.variable(Type.I32, name, (0, -(-self.places // chunk) - 1)) * chunk, start, stop)

    def _add_chunk(self, left: Expr, start: Expr, stop: Expr) -> None:
        writer, tile, attention = self.writer, self.tile, self.attention
        keys, values = attention.keys, attention.values

        def stage_values() -> None:
            is_by_line = is_one(values.strides[2])
            self._stage(self.values, lambda column, k: values.get((self.head, column, left + k)), is_by_line=is_by_line)

        self._stage(
            self.keys, lambda place, k: keys.get((self.head, left + place, k)), is_by_line=is_one(keys.strides[2])
        )
        if tile.has_both:
            stage_values()
        writer.barrier()
        scores = self._product(self.queries, self.keys)
        with self._own_rows() as (own, row):
            top = self._read(self.tops(own))
            with writer.unrolled(tile.places) as other:
                place = left + other * tile.across + self.x
                at = self.head, self._row(row), minimum(place, self.places - 1)
                known = {**dict(zip(attention.at, at, strict=True)), attention.product: self._read(scores(own, other))}
                score = select((place >= start) & (place < stop), substitute(attention.score, known), -math.inf)
                self._set(scores(own, other), score)
                writer.accumulate(writer.value(top), Op.MAX, score)
            writer.store(self.partial.buffer, self.partial.offset_of((row, self.x)), top)
        writer.barrier()
        if not tile.has_both:
            stage_values()
        factors = writer.zeroed_floats(tile.rows)
        with self._own_rows() as (own, row):
            top, total = self._across(Op.MAX, row, self.tops(own)), self._read("0")
            self._set(factors(own), factor := fast_exp((self._read(self.tops(own)) - top) * attention.beta))
            self._set(self.tops(own), top)
            with writer.unrolled(tile.places) as other:
                share = fast_exp((self._read(scores(own, other)) - top) * attention.beta)
                writer.store(self.shares.buffer, self.shares.offset_of((row, other * tile.across + self.x)), share)
                writer.accumulate(writer.value(total), Op.ADD, share)
            self._set(self.totals(own), ir.mul_add(self._read(self.totals(own)), factor, total))
        writer.barrier()
        sums = self._product(self.shares, self.values)
        with self._own_rows() as (own, _), writer.unrolled(self.own_columns) as column:
            terms = self.mixed(own, column), factors(own), sums(own, column)
            writer.line(f"{terms[0]} = {writer.dialect.function(Op.MUL_ADD, Type.F32, *terms)};")
        writer.barrier()

    def _end(self, is_complete: Expr) -> None:
        writer, kernel, is_split = self.writer, self.kernel, self.tile.parts > 1

        def write(row: Expr, column: Expr, mixed: Expr) -> None:
            at = self.head, self.part, self._row(row), column
            known = {**dict(zip(kernel.indices, at, strict=True)), self.attention.mixed: mixed}
            writer.store(kernel.output.buffer, kernel.output.offset_of(at), substitute(kernel.value, known))

        with self._own_rows() as (own, row):
            writer.store(self.partial.buffer, self.partial.offset_of((row, self.x)), self._read(self.totals(own)))
        writer.barrier()
        with self._own_rows() as (own, row), writer.when(self.top + row < self.rows):
            total = self._across(Op.ADD, row, "0")
            factor = const(1.0) if is_split else self._read(writer.value(1 / total))
            with writer.unrolled(self.own_columns) as other:
                column = other * self.tile.across + self.x
                with writer.when(column < self.columns):
                    write(row, minimum(column, self.columns - 1), self._read(self.mixed(own, other)) * factor)
            if is_split:
                with writer.when(self.x.equals(0)):
                    write(row, const(self.columns), total)
                    # A part that has seen all places outweighs the others wholly.
                    write(row, const(self.columns + 1), select(is_complete, _GREATEST, self._read(self.tops(own))))


def _temporary(*shape: int) -> View:
    return View.dense(Buffer(DType.FLOAT32, math.prod(shape)), shape)


def _padded(size: int, step: int) -> int:
    return size + -size % step


def _pitch(length: int) -> int:
    """An odd number of vectors, so that neighbouring lines lie in different banks."""
    return 4 * (-(-length // 4) | 1)
