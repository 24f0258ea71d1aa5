"""Attention in one pass over the keys and values, where they lie. An item of work is some rows of one head.

Places come a chunk at a time. Each row keeps its greatest score so far, and rescales its sums whenever that rises.
Many rows lie side by side in the lanes, so that each key and value is a scalar. Few rows have places in the lanes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm import arithmetic
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Expr, Map, Op, View, const, loop_index
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.lowering.numerics.transcendental import fast_exp
from nnkiln.compiler.schedule.attention import ORDINARY_SCORE, Attention
from nnkiln.graph import DType
from nnkiln.graph.sizes import at_most, is_one, typical

_UNROLLED = 2
_LOWEST = DType.FLOAT32.finite_limits[0]  # as the first greatest score, −∞ would make NaN of a chunk of −∞


def generate_attention(kernel: Map, attention: Attention, isa: Isa) -> KernelCode:
    return (_RowsInLanes if attention.has_rows_in_lanes else _PlacesInLanes)(kernel, attention, isa).generate()


class _Generator:
    height: int  # the rows of an item
    chunk: int
    grain: int  # the places in a register
    tops: Value  # each row's greatest score so far, `grain` times

    def __init__(self, kernel: Map, attention: Attention, isa: Isa) -> None:
        self.kernel, self.attention, self.isa, self.lanes = kernel, attention, isa, isa.lanes
        self.function = KernelFunction(isa)
        self.b = self.function.b
        self.head, self.row, self.place = attention.at
        self.depth, self.columns = attention.keys.shape[2], attention.values.shape[1]
        self.zero = constant("float", 0, isa.lanes)
        self.scratch_bytes = ALIGNMENT
        self.scope = Evaluator(self.function)  # within an item, it knows the head

    def room(self, floats: int) -> Value:
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + 4 * floats
        return self.b.advance(self.function.scratch, start)

    def at(self, start: Value, number: Value | int, stride: int, further: int = 0) -> Value:
        along = self.b.binary("mul", number, stride) if isinstance(number, Value) else number * stride
        return self.b.advance(self.b.advance(start, along, "float"), further, "float")

    def load(self, pointer: Value) -> Value:
        return self.b.load(pointer, "float", self.lanes)

    def spread(self, pointer: Value) -> Value:
        return self.b.splat(self.b.load(pointer, "float"), self.lanes)

    def start_of(self, view: View) -> Value:
        return self.scope.address(view.buffer, view.offset_of((self.head, 0, 0)))

    def with_lanes(self, counters: Mapping[Expr, Value], active: int) -> Evaluator:
        return self.scope.scope(counters, Lanes(loop_index(active), tuple(range(self.lanes))))

    def evaluate(self, scope: Evaluator, value: Expr, along: Expr, variable: Expr, register: Value) -> Value:
        """`value`, with `along` running over the lanes from where it stands, and `register` for `variable`."""
        assert scope.lanes is not None
        lane = scope.lanes.index
        return scope.vector(substitute(value, {along: along + lane, variable: scope.stand_in(register)}))

    def power(self, x: Value, top: Value) -> Value:
        scope = self.with_lanes({}, self.lanes)
        return scope.vector(fast_exp(scope.stand_in(self.b.binary("fsub", x, top)) * self.attention.beta))

    def greater(self, top: Value, x: Value) -> Value:
        return arithmetic.combine(self.b, Op.MAX, top, x)

    def over_columns(self, count: int, body: Callable[[Value], object]) -> None:
        """With the first of each register of them. The last may overlap the one before."""
        b, last = self.b, max(count - self.lanes, 0)
        b.for_each(
            0, -(-count // self.lanes), lambda k: body(b.intrinsic("umin", b.binary("mul", k, self.lanes), last))
        )

    def query(self, row: Value, first: Value) -> Value:
        active = min(self.depth, self.lanes)
        start = loop_index(self.depth - active + 1)
        scope = self.with_lanes({self.row: row, start: first}, active)
        assert scope.lanes is not None
        return scope.vector(self.attention.queries[self.head, self.row, start + scope.lanes.index])

    def write(self, row: Value, first: Value, mixed: Value) -> None:
        kernel, active = self.kernel, min(self.columns, self.lanes)
        start = loop_index(self.columns - active + 1)
        scope = self.with_lanes({self.row: row, start: first}, active)
        assert scope.lanes is not None
        at = self.head + 0, const(0), self.row + 0, start + scope.lanes.index
        known = {**dict(zip(kernel.indices, at, strict=True)), self.attention.mixed: scope.stand_in(mixed)}
        store(scope, kernel.output.buffer, kernel.output.offset_of(at), substitute(kernel.value, known))

    def generate(self) -> KernelCode:
        b, function, rows = self.b, self.function, self.row.extent
        tiles = -(-rows // self.height)

        def emit_item(item: Value) -> None:
            self.scope = Evaluator(function).scope({self.head: b.binary("udiv", item, tiles)})
            top = b.binary("mul", b.binary("urem", item, tiles), self.height)
            count = b.intrinsic("umin", b.binary("sub", b.number(rows), top), self.height)
            if self.attention.shown[0].is_number:
                self._visit(top, count, b.number(0), b.number(self.place.extent))
            else:
                self._visit_shown(top, count)
            self.end(top, count)

        b.for_each(function.begin, function.end, emit_item)
        cycles = typical(self.attention.multiply_adds(0)) / self.lanes
        name = f"attention_{self.height}_rows"
        return function.finish(name, self.head.extent * tiles, cycles, self.scratch_bytes)

    def _visit(self, top: Value, count: Value, first: Value, end: Value) -> None:
        b = self.b

        def emit_chunk(number: Value) -> None:
            start = b.binary("mul", number, self.chunk)
            begin, stop = (
                b.intrinsic("umax", start, first),
                b.intrinsic("umin", b.binary("add", start, self.chunk), end),
            )
            self.add_chunk(top, begin, b.binary("sub", stop, begin))

        self.begin(top, count)
        chunks = b.binary("udiv", b.binary("add", end, self.chunk - 1), self.chunk)
        b.for_each(b.binary("udiv", first, self.chunk), chunks, emit_chunk)

    def _visit_shown(self, top: Value, count: Value) -> None:
        b, places = self.b, self.place.extent
        first, end, is_due = (b.local(INDEX) for _ in range(3))
        for place, value in zip((first, end, is_due), (*self._shown(top, count), b.number(1)), strict=True):
            b.store(place, value)

        def any_unusual(k: Value, found: list[Value]) -> list[Value]:
            score = b.intrinsic("fabs", b.load(self.at(self.tops, k, self.grain), "float"))
            return [b.binary("or", found[0], b.compare("ogt", score, ORDINARY_SCORE / min(self.attention.beta, 1)))]

        def attempt() -> None:
            ends = b.load(first, INDEX), b.load(end, INDEX)
            self._visit(top, count, *ends)
            has_skipped = b.compare("ne", b.binary("sub", ends[1], ends[0]), places)
            again = b.binary("and", has_skipped, b.loop(0, count, any_unusual, [constant("i1", 0)])[0])
            for place, value in (
                (first, b.number(0)),
                (end, b.number(places)),
                (is_due, b.convert("zext", again, INDEX)),
            ):
                b.store(place, value)

        b.repeat_while(lambda: b.compare("ne", b.load(is_due, INDEX), 0), attempt)

    def _shown(self, top: Value, count: Value) -> tuple[Value, Value]:
        """To any of the rows. Another thread may be changing the mask, so nothing is taken on trust."""
        b, places = self.b, self.place.extent

        def widen(k: Value, ends: list[Value]) -> list[Value]:
            first, end = map(self.scope.scope({self.row: b.binary("add", top, k)}).index, self.attention.shown)
            return [b.intrinsic("umin", ends[0], first), b.intrinsic("smax", ends[1], end)]

        first, end = b.loop(0, count, widen, [b.number(places - 1), b.number(1)])
        end = b.intrinsic("umin", b.intrinsic("umax", end, b.binary("add", first, 1)), places)
        return b.binary("and", first, -self.grain), b.binary("and", b.binary("add", end, self.grain - 1), -self.grain)

    def begin(self, top: Value, count: Value) -> None:
        raise NotImplementedError

    def add_chunk(self, top: Value, first: Value, count: Value) -> None:
        raise NotImplementedError

    def end(self, top: Value, count: Value) -> None:
        raise NotImplementedError


class _RowsInLanes(_Generator):
    chunk, grain = 120, 1

    def __init__(self, kernel: Map, attention: Attention, isa: Isa) -> None:
        super().__init__(kernel, attention, isa)
        self.vectors = 1 if at_most(self.row.extent, isa.lanes) else 2
        self.height, self.scalars = self.vectors * isa.lanes, 8 if isa.registers > 16 else 6
        # Each has a line of `height` floats for each of its elements, and some to spare.
        spare, self.registers = max(self.scalars, isa.lanes), range(0, self.height, isa.lanes)
        self.queries, self.scores = self.room(self.height * (self.depth + spare)), self.room(self.height * self.chunk)
        self.mixed, self.tops, self.totals = (self.room(self.height * n) for n in (self.columns + spare, 1, 1))

    def line(self, start: Value, number: Value | int = 0) -> list[Value]:
        return [self.load(self.at(start, number, self.height, k)) for k in self.registers]

    def set_line(self, start: Value, number: Value | int, line: Sequence[Value]) -> None:
        for k, register in zip(self.registers, line, strict=True):
            self.b.store(self.at(start, number, self.height, k), register)

    def begin(self, top: Value, count: Value) -> None:
        b, lanes = self.b, self.lanes

        def transpose(vector: Value, first: Value) -> None:
            above = b.binary("mul", vector, lanes)
            rows = (b.binary("add", b.binary("add", top, above), k) for k in range(lanes))
            square = _transposed(b, [self.query(b.intrinsic("umin", row, self.row.extent - 1), first) for row in rows])
            start = b.advance(self.at(self.queries, first, self.height), above, "float")
            for k, register in enumerate(square):
                b.store(self.at(start, k, self.height), register)

        b.for_each(
            0, self.vectors, lambda vector: self.over_columns(self.depth, lambda first: transpose(vector, first))
        )
        b.for_each(0, self.columns + self.scalars, lambda k: self.set_line(self.mixed, k, [self.zero] * self.vectors))
        self.set_line(self.tops, 0, [constant("float", _LOWEST, lanes)] * self.vectors)
        self.set_line(self.totals, 0, [self.zero] * self.vectors)

    def _tile(self, scalars: Sequence[Value], stride: int, lines: Value, count: Value | int) -> list[list[Value]]:
        """For each of `scalars`, the sum of `count` of them, `stride` apart, times as many lines."""
        b, vectors = self.b, self.vectors

        def add_lines(together: int, _: Value, carried: list[Value]) -> list[Value]:
            along, start, *sums = carried
            pointers = [b.advance(scalar, along, "float") for scalar in scalars]
            for k in range(together):
                line = self.line(start, k)
                factors = (self.spread(self.at(pointer, k, stride)) for pointer in pointers)
                pairs = ((factor, register) for factor in factors for register in line)
                sums = [b.intrinsic("fmuladd", *pair, total) for pair, total in zip(pairs, sums, strict=True)]
            return [b.binary("add", along, together * stride), self.at(start, together, self.height), *sums]

        carried = [b.number(0), lines, *[self.zero] * len(scalars) * vectors]
        if isinstance(count, Value):
            pairs, rest = (b.binary(part, count, _UNROLLED) for part in ("udiv", "urem"))
            carried = b.short_loop(pairs, self.chunk // _UNROLLED, partial(add_lines, _UNROLLED), carried)
            carried = b.short_loop(rest, _UNROLLED - 1, partial(add_lines, 1), carried)
        else:
            together = math.gcd(count, _UNROLLED)
            carried = b.loop(0, count // together, partial(add_lines, together), carried)
        sums = carried[2:]
        return [sums[k : k + vectors] for k in range(0, len(sums), vectors)]

    def add_chunk(self, top: Value, first: Value, count: Value) -> None:
        b, attention, scalars = self.b, self.attention, self.scalars
        keys, values = attention.keys, attention.values
        key_start = self.at(self.start_of(keys), first, keys.strides[1])
        value_start = self.at(self.start_of(values), first, values.strides[2])

        def multiply_keys(tile: Value) -> None:
            start, last = b.binary("mul", tile, scalars), b.binary("sub", count, 1)
            places = [b.intrinsic("umin", b.binary("add", start, k), last) for k in range(scalars)]
            starts = [self.at(key_start, place, keys.strides[1]) for place in places]
            for k, line in enumerate(self._tile(starts, keys.strides[2], self.queries, self.depth)):
                self.set_line(self.at(self.scores, start, self.height), k, line)

        def score(k: Value, tops: list[Value]) -> list[Value]:
            line = []
            for above, product in zip(self.registers, self.line(self.scores, k), strict=True):
                at = {self.row: b.binary("add", top, above), self.place: b.binary("add", first, k)}
                line.append(
                    self.evaluate(
                        self.with_lanes(at, self.lanes), attention.score, self.row, attention.product, product
                    )
                )
            self.set_line(self.scores, k, line)
            return list(map(self.greater, tops, line))

        def raise_to_power(k: Value, totals: list[Value]) -> list[Value]:
            self.set_line(self.scores, k, line := list(map(self.power, self.line(self.scores, k), tops)))
            return [b.binary("fadd", *pair) for pair in zip(totals, line, strict=True)]

        def rescale_and_add(start: Value, number: Value | int, line: Sequence[Value]) -> None:
            terms = zip(self.line(start, number), factors, line, strict=True)
            self.set_line(start, number, [b.intrinsic("fmuladd", *term) for term in terms])

        def multiply_values(tile: Value) -> None:
            start = b.binary("mul", tile, scalars)
            columns = [b.intrinsic("umin", b.binary("add", start, k), self.columns - 1) for k in range(scalars)]
            starts = [self.at(value_start, column, values.strides[1]) for column in columns]
            for k, line in enumerate(self._tile(starts, values.strides[2], self.scores, count)):
                rescale_and_add(self.at(self.mixed, start, self.height), k, line)

        b.for_each(0, b.binary("udiv", b.binary("add", count, scalars - 1), scalars), multiply_keys)
        tops = b.loop(0, count, score, self.line(self.tops))
        factors = list(map(self.power, self.line(self.tops), tops))
        self.set_line(self.tops, 0, tops)
        rescale_and_add(self.totals, 0, b.loop(0, count, raise_to_power, [self.zero] * self.vectors))
        b.for_each(0, -(-self.columns // scalars), multiply_values)

    def end(self, top: Value, count: Value) -> None:
        b, lanes = self.b, self.lanes

        def write_square(vector: Value, first: Value) -> None:
            above = b.binary("mul", vector, lanes)
            inverse = b.binary("fdiv", constant("float", 1, lanes), self.load(b.advance(self.totals, above, "float")))
            start = b.advance(self.at(self.mixed, first, self.height), above, "float")
            square = [b.binary("fmul", self.load(self.at(start, k, self.height)), inverse) for k in range(lanes)]
            for k, register in enumerate(_transposed(b, square)):
                b.store(self.at(self.scores, k, lanes), register)
            row, rows = b.binary("add", top, above), b.intrinsic("umin", b.binary("sub", count, above), lanes)
            b.for_each(
                0, rows, lambda k: self.write(b.binary("add", row, k), first, self.load(self.at(self.scores, k, lanes)))
            )

        vectors = b.binary("udiv", b.binary("add", count, lanes - 1), lanes)
        b.for_each(
            0, vectors, lambda vector: self.over_columns(self.columns, lambda first: write_square(vector, first))
        )


class _PlacesInLanes(_Generator):
    """Places, depth and columns all come in whole registers."""

    chunk = 128

    def __init__(self, kernel: Map, attention: Attention, isa: Isa) -> None:
        super().__init__(kernel, attention, isa)
        self.height, self.grain = self.row.extent // attention.row_groups, isa.lanes
        sizes = self.depth, self.columns, isa.lanes, isa.lanes
        self.queries, self.mixed, self.tops, self.totals = (self.room(self.height * size) for size in sizes)
        self.scores = self.room(self.chunk)

    def begin(self, top: Value, count: Value) -> None:
        b = self.b

        def start_row(k: Value) -> None:
            query, mixed = self.at(self.queries, k, self.depth), self.at(self.mixed, k, self.columns)
            row = b.binary("add", top, k)
            self.over_columns(self.depth, lambda first: b.store(self.at(query, first, 1), self.query(row, first)))
            self.over_columns(self.columns, lambda first: b.store(self.at(mixed, first, 1), self.zero))
            b.store(self.at(self.tops, k, self.lanes), constant("float", _LOWEST, self.lanes))
            b.store(self.at(self.totals, k, self.lanes), self.zero)

        b.for_each(0, self.height, start_row)

    def _product(self, vector: Value, matrix: Value, strides: Sequence[int], count: Value | int) -> Value:
        """Lane i has Σ vector[k] × matrix[i, k]. One of the matrix's `strides` is 1."""
        b, lanes = self.b, self.lanes

        def add_rows(k: Value, sums: list[Value]) -> list[Value]:
            factor, start = self.load(self.at(vector, k, 1)), self.at(matrix, k, 1)
            return [
                b.intrinsic("fmuladd", factor, self.load(self.at(start, i, strides[0])), s) for i, s in enumerate(sums)
            ]

        def add_columns(k: Value, sums: list[Value]) -> list[Value]:
            factors, start = self.at(vector, k, 1), self.at(matrix, k, strides[1])
            pairs = ((self.spread(self.at(factors, j, 1)), self.load(self.at(start, j, strides[1]))) for j in range(4))
            return [b.intrinsic("fmuladd", *pair, total) for pair, total in zip(pairs, sums, strict=True)]

        if not is_one(strides[1]):
            sums = b.loop(0, count, add_columns, [self.zero] * 4, step=4)
            return b.binary("fadd", b.binary("fadd", *sums[:2]), b.binary("fadd", *sums[2:]))
        sums = b.loop(0, count, add_rows, [self.zero] * lanes, step=lanes)
        while distance := len(sums) // 2:
            sums = [b.binary("fadd", *_exchanged(b, sums[k], sums[k + distance], distance)) for k in range(distance)]
        return sums[0]

    def _across(self, combine: Op, register: Value) -> Value:
        return self.b.splat(self.scope.across(combine, register), self.lanes)

    def add_chunk(self, top: Value, first: Value, count: Value) -> None:
        b, attention, lanes = self.b, self.attention, self.lanes
        keys, values = attention.keys, attention.values
        key_start = self.at(self.start_of(keys), first, keys.strides[1])
        value_start = self.at(self.start_of(values), first, values.strides[2])

        def add_row(k: Value) -> None:
            query, mixed = self.at(self.queries, k, self.depth), self.at(self.mixed, k, self.columns)
            own_top, own_total = self.at(self.tops, k, lanes), self.at(self.totals, k, lanes)

            def score(along: Value, tops: list[Value]) -> list[Value]:
                product = self._product(query, self.at(key_start, along, keys.strides[1]), keys.strides[1:], self.depth)
                scope = self.with_lanes(
                    {self.row: b.binary("add", top, k), self.place: b.binary("add", first, along)}, lanes
                )
                scores = self.evaluate(scope, attention.score, self.place, attention.product, product)
                b.store(self.at(self.scores, along, 1), scores)
                return [self.greater(tops[0], scores)]

            def raise_to_power(along: Value, totals: list[Value]) -> list[Value]:
                place = self.at(self.scores, along, 1)
                b.store(place, powers := self.power(self.load(place), greatest))
                return [b.binary("fadd", totals[0], powers)]

            def rescale_and_add(place: Value, register: Value) -> None:
                b.store(place, b.intrinsic("fmuladd", self.load(place), factor, register))

            def multiply_values(column: Value) -> None:
                product = self._product(
                    self.scores, self.at(value_start, column, values.strides[1]), values.strides[1:], count
                )
                rescale_and_add(self.at(mixed, column, 1), product)

            greatest = self._across(Op.MAX, b.loop(0, count, score, [self.load(own_top)], step=lanes)[0])
            factor = self.power(self.load(own_top), greatest)
            b.store(own_top, greatest)
            rescale_and_add(own_total, b.loop(0, count, raise_to_power, [self.zero], step=lanes)[0])
            self.over_columns(self.columns, multiply_values)

        b.for_each(0, self.height, add_row)

    def end(self, top: Value, count: Value) -> None:
        b = self.b

        def write_row(k: Value) -> None:
            total = self._across(Op.ADD, self.load(self.at(self.totals, k, self.lanes)))
            inverse, mixed = (
                b.binary("fdiv", constant("float", 1, self.lanes), total),
                self.at(self.mixed, k, self.columns),
            )
            row = b.binary("add", top, k)
            self.over_columns(
                self.columns,
                lambda first: self.write(row, first, b.binary("fmul", self.load(self.at(mixed, first, 1)), inverse)),
            )

        b.for_each(0, self.height, write_row)


def _exchanged(b: Builder, low: Value, high: Value, distance: int) -> tuple[Value, Value]:
    """Of two rows of a square, `distance` apart: each pair of lanes that far apart is transposed with the other's."""
    lanes = low.lanes
    first = b.shuffle(low, [lanes + k - distance if k & distance else k for k in range(lanes)], high)
    return first, b.shuffle(low, [lanes + k if k & distance else k + distance for k in range(lanes)], high)


def _transposed(b: Builder, rows: list[Value]) -> list[Value]:
    distance = len(rows)
    while distance := distance // 2:
        for k in range(len(rows)):
            if not k & distance:
                rows[k], rows[k + distance] = _exchanged(b, rows[k], rows[k + distance], distance)
    return rows
