"""Rows times a `StoredMatrix`. An item of work is a few registers of channels, over a block of rows.

Few rows wait for memory, so they unpack each weight as it arrives. Many rows unpack an item's weights once, into the
scratch. A run of products is summed exactly in registers, and then scaled and added to float totals on the stack.
"""

from collections.abc import Callable, Sequence
from functools import cache

from nnkiln.backends.cpu.kernels.stored_packing import Streamed
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import Value, constant, element_bits, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.codegen.llvm.lanes import Lanes
from nnkiln.codegen.llvm.stores import store
from nnkiln.compiler.ir import Contraction, Expr, const, loop_index
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.ir.stored import GRAIN, StoredMatrix
from nnkiln.graph.sizes import at_most, is_symbolic, typical

_FEW_ROWS = 4
_MOST_TILE_ROWS, _MOST_VECTORS = 8, 4
_TILES_IN_A_BLOCK = 32  # whose inputs stay in L2
_UNROLLED_STEPS = 8
_USUAL_ROWS = 32  # where their number comes at run time
_BYTES_IN_A_CYCLE = 4  # from memory
_BYTES_AHEAD = 1024  # in each stream of weights


class StoredProduct:
    suffix = ""  # of the kernel's name
    longest_run = 2048  # neither overflows nor drifts
    steps_in_a_cycle = 1.5
    words_at_once = 1  # of a vector
    word_element = "i32"  # as they are loaded

    def __init__(self, kernel: Contraction, matrix: StoredMatrix, streamed: Streamed, isa: Isa) -> None:
        self.kernel, self.matrix, self.streamed, self.isa, self.dot = kernel, matrix, streamed, isa, streamed.dot
        self.function = KernelFunction(isa)
        self.b, dot = self.function.b, streamed.dot
        self.rows, self.all_vectors = kernel.output.shape[2], -(-matrix.channels // isa.lanes)
        self.is_staged = is_symbolic(self.rows) or not at_most(self.rows, _FEW_ROWS)
        self.has_zero_points = bool(kernel.row_zero_points or kernel.input_zero_point)
        self.height, self.vectors = self.tile()

        self.panels = -(-self.all_vectors // self.vectors)
        # From one of an item's vectors to the next. Memory serves a few long streams best.
        self.apart = 1 if self.is_staged else self.panels
        longest = dot.short_steps * dot.depth or self.longest_run
        self.run = next(run for run in range(longest, 0, -GRAIN) if matrix.block % run == 0)
        self.steps_in_a_word = 32 // matrix.bits // dot.depth
        self.steps = max(_UNROLLED_STEPS, self.steps_in_a_word)  # in one round of the innermost loop
        self.round_bytes = self.steps // self.steps_in_a_word * 4 * isa.lanes  # of one vector's words
        self.vector_bytes = matrix.depth * matrix.bits // 8 * isa.lanes
        self.weight_element = element_of(dot.weight.numpy)
        self.register_bytes = isa.lanes * dot.depth * dot.weight.numpy.itemsize
        sum_element = "float" if dot.input.is_float else "i16" if dot.short_steps else "i32"
        self.zero = constant(sum_element, 0, dot.sum_registers * isa.lanes * 32 // element_bits(sum_element))
        self.sum_bytes = dot.sum_registers * isa.lanes * 4
        self.totals = self.b.local(f"<{isa.lanes} x float>", self.height * self.vectors)
        self.zero_points = self.b.local("i32", self.height)
        self.staged_bytes = matrix.depth // dot.depth * self.vectors * self.register_bytes

    def tile(self) -> tuple[int, int]:
        """Its rows and its registers of channels."""
        dot, isa, most = self.dot, self.isa, min(_MOST_VECTORS, self.all_vectors)
        if not self.is_staged:
            sums = (self.rows + self.has_zero_points) * dot.sum_registers
            return self.rows, max(min(most, (isa.registers - 7) // sums), 1)

        def cycles(tile: tuple[int, int]) -> float:
            height, vectors = tile
            tiles = (_USUAL_ROWS / height + 0.5) if is_symbolic(self.rows) else -(-self.rows // height)
            step = max(height * vectors / 2 + (height + vectors) / 8, (height + vectors) / 1.5, dot.latency * 1.2)
            return step * tiles * -(-self.all_vectors // vectors)

        def fits(height: int, vectors: int) -> bool:
            held = vectors + (height if dot.steps_per_load > 1 else 1)
            return height * vectors * dot.sum_registers + held + dot.temporaries <= isa.registers

        tiles = ((h, v) for h in range(1, _MOST_TILE_ROWS + 1) for v in range(1, most + 1) if fits(h, v))
        return min(tiles, key=cycles)

    def around_items(self, emit: Callable[[], object]) -> None:
        emit()

    def following_words(self, numbers: Sequence[Value]) -> Value:
        """Where the next staged item's weights start."""
        following = self.b.binary("mul", self.b.binary("add", numbers[0], self.vectors), self.vector_bytes)
        return self.b.advance(self.function.pointer(self.streamed.words), following)

    def generate(self) -> KernelCode:
        b, function, matrix = self.b, self.function, self.matrix
        panels, block = self.panels, self.height * _TILES_IN_A_BLOCK
        items = panels * -(-self.rows // block)

        def emit_item(item: Value) -> None:
            first = b.binary("mul", b.binary("urem", item, panels), self.vectors if self.is_staged else 1)
            numbers = [b.binary("add", first, k * self.apart) for k in range(self.vectors)]
            if self.all_vectors % self.vectors:
                numbers = [b.intrinsic("umin", number, self.all_vectors - 1) for number in numbers]
            if not self.is_staged:
                self._tile_from(b.number(0), numbers, self._unpacked(numbers, prefetches=True))
                return
            self._stage(numbers)
            top = b.binary("mul", b.binary("udiv", item, panels), block)
            count = b.intrinsic("umin", b.binary("sub", b.number(self.rows), top), block)
            tiles = b.binary("udiv", b.binary("add", count, self.height - 1), self.height)
            b.for_each(0, tiles, lambda tile: self.staged_tile(top, tile, numbers))

        self.around_items(lambda: b.for_each(function.begin, function.end, emit_item))
        steps = typical(self.rows) * self.all_vectors * matrix.depth / self.dot.depth
        cycles = max(
            steps * (1 if self.dot.latency > 1 else 2) / self.steps_in_a_cycle,
            self.streamed.words.nbytes / _BYTES_IN_A_CYCLE,
        )
        sums_bytes = matrix.depth // self.run * self.vectors * self.sum_bytes
        scratch = (ALIGNMENT + self.staged_bytes + sums_bytes) * self.is_staged
        name = (
            f"product_{self.dot.input}_by_int{matrix.bits}_{self.height}x{self.vectors * self.isa.lanes}{self.suffix}"
        )
        return function.finish(name, items, cycles, scratch)

    def _unpacked(
        self, numbers: Sequence[Value], *, prefetches: bool
    ) -> Callable[[Value], Callable[[int, int], Value]]:
        """By a round's number, and then by step and vector: a register of weights, straight from the model's words."""
        b, matrix, dot, lanes = self.b, self.matrix, self.dot, self.isa.lanes
        words = self.function.pointer(self.streamed.words)
        starts = [b.advance(words, b.binary("mul", number, self.vector_bytes)) for number in numbers]

        def in_round(number: Value) -> Callable[[int, int], Value]:
            along = b.binary("mul", number, self.round_bytes)
            pointers = [b.advance(start, along) for start in starts]
            for pointer in pointers if prefetches else ():
                for line in range(0, self.round_bytes, ALIGNMENT):
                    b.prefetch(b.advance(pointer, _BYTES_AHEAD + line), level=1)

            @cache
            def word(number: int, vector: int) -> Value:
                count = lanes * 32 // element_bits(self.word_element)
                return b.load(b.advance(pointers[vector], number * 4 * lanes), self.word_element, count)

            @cache
            def factor(vector: int, part: int) -> Value:
                block = b.binary("udiv", number, matrix.block // (self.steps * dot.depth))
                return self.factor(numbers[vector], block, part)

            def weights(step: int, vector: int) -> Value:
                own, place = divmod(step, self.steps_in_a_word)
                together = [word(own - own % self.words_at_once + k, vector) for k in range(self.words_at_once)]
                fields = self.field(together[own % self.words_at_once], place)
                if not dot.weight.is_float:
                    return b.convert("trunc", fields, self.weight_element)
                real = b.convert("sitofp", fields, "float")
                return b.intrinsic("fmuladd", real, factor(vector, 0), factor(vector, 1)) if matrix.has_shifts else real

            return weights

        return in_round

    def field(self, word: Value, place: int) -> Value:
        """The weights of one of a word's steps, as integers."""
        b, bits, field_bits = self.b, self.matrix.bits, 32 // self.dot.depth
        fields = b.bitcast(b.binary("lshr", word, place * bits) if place else word, f"i{field_bits}")
        fields = b.binary("and", fields, (1 << bits) - 1) if field_bits > bits else fields
        return b.binary("add", fields, -1 << bits - 1)

    def factor(self, vector: Value, block: Value, part: int) -> Value:
        b, matrix, lanes, factors = self.b, self.matrix, self.isa.lanes, self.streamed.factors
        element, each = element_of(factors.dtype.numpy), (1 + matrix.has_shifts) * lanes
        start = b.advance(
            self.function.pointer(factors), b.binary("mul", vector, matrix.depth // matrix.block * each), element
        )
        pointer = b.advance(b.advance(start, b.binary("mul", block, each), element), part * lanes, element)
        if not part:
            blocks_ahead = self.vectors * matrix.depth // matrix.block if self.is_staged else 16
            b.prefetch(b.advance(pointer, blocks_ahead * each, element), level=2)
        return b.convert("fpext", b.load(pointer, element, lanes), "float")

    def _over_run(
        self, run: Value, sums: list[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        b, rounds = self.b, self.run // (self.steps * self.dot.depth)
        first = b.binary("mul", run, rounds)
        return b.loop(0, rounds, lambda k, sums: body(b.binary("add", first, k), sums), sums)

    def sums_of_run(
        self, run: Value, sums: list[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        return self._over_run(run, sums, body)

    def as_staged(self, weights: Callable[[int, int], Value]) -> Callable[[int, int], Value]:
        return weights

    def _ones(self) -> Value:
        return constant(element_of(self.dot.input.numpy), 1, self.isa.lanes * self.dot.depth)

    def staged(self, number: Value) -> Value:
        """Where a round's weights lie in the scratch, by step and vector."""
        along = self.b.binary("mul", number, self.steps * self.vectors * self.register_bytes)
        return self.b.advance(self.b.advance(self.function.scratch, along), ALIGNMENT)

    def weight_sums(self, run: Value, vector: int) -> Value:
        """Where minus the sum of a run's weights lies."""
        b, size = self.b, self.sum_bytes
        start = b.advance(self.function.scratch, b.binary("mul", run, self.vectors * size))
        return b.advance(start, ALIGNMENT + self.staged_bytes + vector * size)

    def _stage(self, numbers: Sequence[Value]) -> None:
        b, unpacked = self.b, self._unpacked(numbers, prefetches=False)

        def copy_round(number: Value, sums: list[Value]) -> list[Value]:
            weights, target = cache(unpacked(number)), self.staged(number)
            staged = self.as_staged(weights)
            for step in range(self.steps):
                for vector in range(self.vectors):
                    register = weights(step, vector)
                    b.store(
                        b.advance(target, (step * self.vectors + vector) * self.register_bytes), staged(step, vector)
                    )
                    if sums:
                        sums[vector] = self.dot.accumulate(b, sums[vector], self._ones(), register)
            return sums

        def copy_run(run: Value) -> None:
            sums = self._over_run(run, [self.zero] * self.vectors * self.has_zero_points, copy_round)
            for vector, total in enumerate(sums):
                b.store(self.weight_sums(run, vector), b.binary("sub", self.zero, total))

        b.for_each(0, self.matrix.depth // self.run, copy_run)

    def staged_tile(self, top: Value, tile: Value, numbers: Sequence[Value]) -> None:
        """Each tile fetches its share of the next item's weights, so that memory and multipliers work at once."""
        b = self.b
        tiles = min(-(-(_USUAL_ROWS if is_symbolic(self.rows) else self.rows) // self.height), _TILES_IN_A_BLOCK)
        share = -(-self.vectors * self.round_bytes // tiles)
        rounds = self.matrix.depth // (self.steps * self.dot.depth)
        ahead = b.advance(self.following_words(numbers), b.binary("mul", tile, share * rounds))

        def in_round(number: Value) -> Callable[[int, int], Value]:
            source, fetched = self.staged(number), b.advance(ahead, b.binary("mul", number, share))
            for line in range(0, share, ALIGNMENT):
                b.prefetch(b.advance(fetched, line), level=2)
            count = self.isa.lanes * self.dot.depth
            return lambda step, vector: b.load(
                b.advance(source, (step * self.vectors + vector) * self.register_bytes), self.weight_element, count
            )

        self._tile_from(b.binary("add", top, b.binary("mul", tile, self.height)), numbers, in_round)

    def _tile_from(
        self, top: Value, numbers: Sequence[Value], in_round: Callable[[Value], Callable[[int, int], Value]]
    ) -> None:
        """Rows past the last repeat it, and are not stored."""
        b, kernel, dot, lanes, vectors = self.b, self.kernel, self.dot, self.isa.lanes, self.vectors
        row, element, starts = loop_index(self.rows), element_of(dot.input.numpy), []
        for k in range(self.height):
            at = b.binary("add", top, k)
            scope = Evaluator(self.function).scope({row: b.intrinsic("umin", at, self.rows - 1) if k else at})
            starts.append(scope.address(kernel.input.buffer, kernel.input.offset_of((0, 0, row, 0))))
            if self.has_zero_points:
                point = const(kernel.zero_point_at(row))
                point = point & 0xFFFF if dot.short_steps and dot.input.limits[0] else point  # it goes in both halves
                b.store(b.advance(self.zero_points, k, "i32"), scope.value(point * (0x10001 if dot.short_steps else 1)))
        for k in range(self.height * vectors):
            b.store(b.advance(self.totals, k * lanes, "float"), constant("float", 0, lanes))
        sums_weights = self.has_zero_points and not self.is_staged  # as a further row, of ones

        def add_round(number: Value, sums: list[Value]) -> list[Value]:
            weights, along = cache(in_round(number)), b.binary("mul", number, self.steps * dot.depth)
            return self.multiply(weights, [b.advance(start, along, element) for start in starts], sums)

        def add_run(run: Value) -> None:
            sums = [self.zero] * (self.height + sums_weights) * vectors
            if self.has_zero_points and self.is_staged:
                places = (self.weight_sums(run, vector) for vector in range(vectors))
                sums = self._by_zero_points([b.load(place, self.zero.element, self.zero.lanes) for place in places])
            sums = self.sums_of_run(run, sums, add_round)
            if sums_weights:
                surplus = self._by_zero_points(sums[-vectors:])
                sums = [b.binary("sub", total, other) for total, other in zip(sums, surplus, strict=False)]
            self._add_to_totals(run, numbers, sums)

        b.for_each(0, self.matrix.depth // self.run, add_run)
        self.finish(top, numbers[0])

    def multiply(
        self, weights: Callable[[int, int], Value], pointers: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        """One round. Any sums beyond those of the rows are of the weights alone."""
        b, dot, vectors, element = self.b, self.dot, self.vectors, element_of(self.dot.input.numpy)

        @cache
        def inputs(k: int, step: int) -> list[Value]:
            return dot.spread(
                b, [b.advance(pointers[k], step * dot.depth, element)], self.isa.lanes, dot.steps_per_load
            )

        pairs = [(k, vector) for k in range(len(sums) // vectors) for vector in range(vectors)]
        for step in range(self.steps):
            place = step % dot.steps_per_load
            for k, vector in pairs if self.is_staged else sorted(pairs, key=lambda pair: pair[1]):
                spread = inputs(k, step - place)[place] if k < self.height else self._ones()
                sums[k * vectors + vector] = dot.accumulate(
                    b, sums[k * vectors + vector], spread, weights(step, vector)
                )
        return sums

    def _by_zero_points(self, weight_sums: Sequence[Value]) -> list[Value]:
        b, products = self.b, []
        is_small = not self.dot.short_steps and self.run << self.matrix.bits - 1 < 1 << 15
        for k in range(self.height):
            point = b.splat(b.load(b.advance(self.zero_points, k, "i32"), "i32", afresh=True), self.sum_bytes // 4)
            for total in weight_sums:
                products.append(
                    self.isa.multiply_small(b, total, point)
                    if is_small
                    else b.binary("mul", total, b.bitcast(point, total.element))
                )
        return products

    def _add_to_totals(self, run: Value, numbers: Sequence[Value], sums: Sequence[Value]) -> None:
        b, matrix, lanes = self.b, self.matrix, self.isa.lanes
        scales = []
        if not matrix.has_shifts:
            block = b.binary("udiv", run, matrix.block // self.run)
            scales = [self.factor(number, block, 0) for number in numbers]
        for k, partial in enumerate(sums):
            place = b.advance(self.totals, k * lanes, "float")
            real, total = b.convert("sitofp", self.dot.widened(b, partial), "float"), b.load(place, "float", lanes)
            scale = scales and scales[k % self.vectors]
            b.store(place, b.intrinsic("fmuladd", real, scale, total) if scale else b.binary("fadd", real, total))

    def finish(self, top: Value, first: Value) -> None:
        b, kernel, lanes = self.b, self.kernel, self.isa.lanes
        whole, rest = divmod(self.matrix.channels, lanes)
        row, vector = loop_index(self.rows), loop_index(whole)

        def finish_register(scope: Evaluator, total: Value, start: Expr, active: int) -> None:
            spread = Lanes(loop_index(active), tuple(range(lanes)))
            inner = scope.scope(lanes=spread if active > 1 else None)
            at = const(0), const(0), row + 0, start + spread.index
            value = substitute(
                kernel.value, {**dict(zip(kernel.indices, at, strict=True)), kernel.accumulator: inner.stand_in(total)}
            )
            store(inner, kernel.output.buffer, kernel.output.offset_of(at), value)

        def finish_row(k: Value) -> None:
            outer = Evaluator(self.function).scope({row: b.binary("add", top, k)})
            totals = b.advance(self.totals, b.binary("mul", k, self.vectors * lanes), "float")

            def finish_vector(j: Value) -> None:
                total, number = (
                    b.load(b.advance(totals, b.binary("mul", j, lanes), "float"), "float", lanes),
                    b.binary("add", first, b.binary("mul", j, self.apart)),
                )
                scope = outer.scope({vector: number})
                if rest:
                    b.when(
                        b.compare("ult", number, whole),
                        lambda: finish_register(scope, total, vector * lanes, lanes),
                        lambda: finish_register(outer, total, const(whole * lanes), rest),
                    )
                else:
                    finish_register(scope, total, vector * lanes, lanes)

            b.for_each(
                0,
                b.intrinsic(
                    "umin",
                    b.binary("udiv", b.binary("sub", b.number(self.all_vectors + self.apart - 1), first), self.apart),
                    self.vectors,
                ),
                finish_vector,
            )

        b.for_each(0, b.intrinsic("umin", b.binary("sub", b.number(self.rows), top), self.height), finish_row)
