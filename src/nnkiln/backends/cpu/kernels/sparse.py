"""A pointwise layer that multiplies only by the weights that are not zero.

For that the lanes must hold pixels, not channels. So a tile of pixels is turned into the scratch, each output channel
adds up the rows that it has weights for, and the sums are turned back for the epilogue.
"""

from collections.abc import Sequence

from nnkiln.backends.cpu.kernels.epilogue import Epilogue, Pixel, strips_of
from nnkiln.backends.cpu.kernels.operands import pixel_count
from nnkiln.backends.cpu.kernels.sparse_packing import QUAD, Sparse
from nnkiln.backends.cpu.kernels.tiling import input_offset
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import INDEX, Builder, Value, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Contraction, Expr, const, loop_index, minimum, unravel


def generate_sparse(kernel: Contraction, sparse: Sparse, isa: Isa) -> KernelCode:
    return _Generator(kernel, sparse, isa).generate()


class _Generator:
    def __init__(self, kernel: Contraction, sparse: Sparse, isa: Isa) -> None:
        self.kernel, self.sparse, self.isa, self.function = kernel, sparse, isa, KernelFunction(isa)
        self.b, self.epilogue = self.function.b, Epilogue(kernel, isa, sparse.order)
        self.pixels, self.element = sparse.vectors * isa.lanes, "float" if sparse.dot.input.is_float else "i32"
        self.inputs = self.b.advance(self.function.scratch, ALIGNMENT)  # past the pool's word
        self.sums = self.b.advance(self.inputs, sparse.words * self.pixels, self.element)

    def generate(self) -> KernelCode:
        """An item is a chunk of channels of a tile. A thread turns a tile for the first chunk that it takes of it."""
        b, sparse, function, count = self.b, self.sparse, self.function, pixel_count(self.kernel)
        work = -(-count // self.pixels), -(-self.kernel.output.shape[3] // sparse.chunk)
        item = loop_index(work[0] * work[1])
        tile, chunk = unravel(item, work)
        first = minimum(tile * self.pixels, count - self.pixels)

        def emit_item(counter: Value) -> None:
            scope = Evaluator(function).scope({item: counter})
            scope.index(first)
            is_new = b.binary("or", b.compare("eq", scope.index(chunk), 0), b.compare("eq", counter, function.begin))
            b.when(is_new, lambda: self._turn_inputs(scope.scope(), first))
            self._chunk(scope, first, chunk)

        b.for_each(function.begin, function.end, emit_item)
        name, scratch_bytes = (
            f"sparse_{sparse.dot.input}_{self.pixels}x{sparse.team}",
            ALIGNMENT + 4 * self.pixels * (sparse.words + sparse.chunk),
        )
        return function.finish(name, item.extent, sparse.cycles, scratch_bytes)

    def _pixel(self, number: Expr) -> Pixel:
        return unravel(number, self.kernel.output.shape[:3])

    def _turn_inputs(self, scope: Evaluator, first: Expr) -> None:
        b, kernel, words, lanes = self.b, self.kernel, self.sparse.words, self.isa.lanes
        vector = loop_index(self.sparse.vectors)

        def turn_vector(at: Value) -> None:
            inner = scope.scope({vector: at})
            offsets = (input_offset(kernel, self._pixel(first + vector * lanes + k)) for k in range(lanes))
            rows = [inner.address(kernel.input.buffer, offset) for offset in offsets]
            column = b.advance(self.inputs, b.binary("mul", at, lanes), self.element)

            def turn_quad(number: Value) -> None:
                word = b.intrinsic("umin", b.binary("mul", number, QUAD), words - QUAD)
                target = b.advance(column, b.binary("mul", word, self.pixels), self.element)
                for k, row in enumerate(_turned(b, [b.advance(row, word, self.element) for row in rows], self.element)):
                    b.store(b.advance(target, k * self.pixels, self.element), row)

            b.for_each(0, -(-words // QUAD), turn_quad)

        b.for_each(0, vector.extent, turn_vector)

    def _chunk(self, scope: Evaluator, first: Expr, chunk: Expr) -> None:
        b, sparse, channels, width = self.b, self.sparse, self.kernel.output.shape[3], 2 * self.isa.lanes
        teams, strips, (whole, rest) = sparse.chunk // sparse.team, sparse.chunk // width, divmod(channels, width)
        team, quad, strip = (
            loop_index(-(-channels // sparse.team)),
            loop_index(self.pixels // QUAD),
            loop_index(max(whole, 1)),
        )
        record = team * (2 + 2 * sparse.team)
        begin, end = scope.index(chunk * teams), scope.index(minimum((chunk + 1) * teams, team.extent))
        b.for_each(begin, end, lambda at: self._add_up(scope.scope({team: at}).address(sparse.teams, record)))

        def finish_quad(at: Value) -> None:
            inner = scope.scope({quad: at})
            pixels = [self._pixel(first + quad * QUAD + k) for k in range(QUAD)]
            for pixel in pixels:
                for term in self.kernel.output.offset_of((*pixel, 0)).linear()[0]:
                    inner.index(term)

            def finish_strips() -> None:
                begin, end = inner.index(chunk * strips), inner.index(minimum((chunk + 1) * strips, whole))
                b.for_each(
                    begin, end, lambda n: self._finish(inner.scope({strip: n}), at, pixels, strip * width, width)
                )

            if whole:
                b.when(inner.value(chunk * strips < whole), finish_strips)
            if rest:
                is_last = inner.value(chunk.equals(whole // strips))
                b.when(is_last, lambda: self._finish(inner.scope(), at, pixels, const(whole * width), rest))

        b.for_each(0, quad.extent, finish_quad)

    def _finish(self, scope: Evaluator, quad: Value, pixels: Sequence[Pixel], channel: Expr, width: int) -> None:
        b, lanes, strips = self.b, self.isa.lanes, strips_of(width, self.isa, in_pack_order=self.sparse.in_pack_order)
        place = b.binary("add", b.binary("mul", quad, QUAD), scope.index(channel % self.sparse.chunk * self.pixels))
        start = b.advance(self.sums, place, self.element)
        rows = [b.advance(start, lane * self.pixels, self.element) for lane in range(strips[0].lanes.count)]
        turned = (_turned(b, rows[lane : lane + lanes], self.element) for lane in range(0, len(rows), lanes))
        self.epilogue.emit(scope, pixels, list(zip(*turned, strict=True)), strips, channel, channel)

    def _add_up(self, record: Value) -> None:
        b, sparse, dot, lanes = self.b, self.sparse, self.sparse.dot, self.isa.lanes
        members, vectors = range(sparse.team), range(sparse.vectors)

        def number(pointer: Value, position: int) -> Value:
            return b.convert("zext", b.load(b.advance(pointer, position, "i32"), "i32"), INDEX)

        def step(_: Value, carried: list[Value]) -> list[Value]:
            entries, totals, results = carried[0], iter(carried[1:]), []
            for member in members:
                row = b.advance(self.inputs, number(entries, 2 * member))
                word = b.load(b.advance(entries, 2 * member + 1, "i32"), self.element)
                weights = b.bitcast(b.splat(word, lanes), element_of(dot.weight.numpy))
                for vector in vectors:
                    inputs = b.load(b.advance(row, 4 * lanes * vector), element_of(dot.input.numpy), lanes * dot.depth)
                    results.append(dot.accumulate(b, next(totals), inputs, weights))
            return [b.advance(entries, 2 * sparse.team, "i32"), *results]

        starts = (b.load(b.advance(record, 2 + sparse.team + member, "i32"), self.element) for member in members)
        initial = [b.splat(start, lanes) for start in starts for _ in vectors]
        entries = b.advance(self.function.pointer(sparse.entries), number(record, 0), "i64")
        totals = iter(b.loop(0, number(record, 1), step, [entries, *initial])[1:])
        for member in members:
            row = b.advance(self.sums, b.binary("mul", number(record, 2 + member), self.pixels), self.element)
            for vector in vectors:
                b.store(b.advance(row, vector * lanes, self.element), next(totals))


def _turned(b: Builder, rows: Sequence[Value], element: str) -> list[Value]:
    """For each of four words, a vector that has it from every row. Loads do what crosses the 128-bit lanes."""
    lanes = len(rows)
    quads = [b.load(row, element, QUAD) for row in rows]
    vectors = [b.concatenate(quads[k::QUAD]) for k in range(QUAD)]

    def mixed(x: Value, y: Value, pattern: Sequence[int]) -> Value:
        return b.shuffle(
            x, [start + k % QUAD + k // QUAD * lanes for start in range(0, lanes, QUAD) for k in pattern], y
        )

    pairs = [[mixed(vectors[k], vectors[k + 1], pattern) for k in (0, 2)] for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))]
    return [mixed(low, high, pattern) for low, high in pairs for pattern in ((0, 2, 4, 6), (1, 3, 5, 7))]
