"""Many rows of bytes times a `StoredMatrix` on the matrix unit, where long runs of products share a scale."""

import math
from collections.abc import Callable, Sequence

from nnkiln.backends.cpu.kernels.matrix_unit import ROWS, MatrixUnit
from nnkiln.backends.cpu.kernels.stored_packing import Streamed
from nnkiln.backends.cpu.kernels.stored_product import StoredProduct
from nnkiln.backends.cpu.memory import ALIGNMENT
from nnkiln.codegen.llvm.builder import Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Contraction, const, loop_index
from nnkiln.compiler.ir.stored import StoredMatrix
from nnkiln.graph.sizes import typical


class MatrixProduct(StoredProduct):
    """It multiplies whatever follows the last row too, and leaves those sums alone."""

    suffix = "_matrix"
    longest_run = 1 << 15
    steps_in_a_cycle = 5

    def __init__(self, kernel: Contraction, matrix: StoredMatrix, streamed: Streamed, isa: Isa) -> None:
        super().__init__(kernel, matrix, streamed, isa)
        self.unit_steps = math.gcd(self.run // 4, ROWS)
        self.unit = MatrixUnit(self.b, ROWS, self.unit_steps)

    def tile(self) -> tuple[int, int]:
        return 2 * ROWS, 2

    def around_items(self, emit: Callable[[], object]) -> None:
        self.unit.configure()
        emit()
        self.unit.release()

    def staged_tile(self, top: Value, tile: Value, numbers: Sequence[Value]) -> None:
        b, kernel, unit, lanes = self.b, self.kernel, self.unit, self.isa.lanes
        row, top = loop_index(self.rows), b.binary("add", top, b.binary("mul", tile, self.height))
        count = b.intrinsic("umin", b.binary("sub", b.number(self.rows), top), self.height)
        inputs = (
            Evaluator(self.function)
            .scope({row: top})
            .address(kernel.input.buffer, kernel.input.offset_of((0, 0, row, 0)))
        )
        row_bytes, runs = kernel.input.strides[2], self.matrix.depth // self.run
        # Each row fetches its share of the next item's weights.
        share = -(-self.vectors * self.vector_bytes // (max(typical(self.rows), self.height) * runs))
        ahead = b.advance(self.following_words(numbers), b.binary("mul", tile, self.height * share * runs))

        def add_part(_: Value, pointers: list[Value]) -> list[Value]:
            source, weights = pointers
            strips = [source, b.advance(source, ROWS * row_bytes)]
            unit.multiply(
                strips, row_bytes, [weights, b.advance(weights, self.register_bytes)], 2 * self.register_bytes
            )
            return [
                b.advance(source, 4 * self.unit_steps),
                b.advance(weights, 2 * self.register_bytes * self.unit_steps),
            ]

        def add_run(run: Value) -> None:
            if self.isa.polls:  # a signal's handler may have used the unit
                unit.configure()
            unit.clear()
            starts = (
                b.advance(inputs, b.binary("mul", run, self.run)),
                self.staged(b.binary("mul", run, self.run // (4 * self.steps))),
            )
            b.loop(0, self.run // (4 * self.unit_steps), add_part, starts)
            unit.store()
            scales = [
                self.factor(number, b.binary("udiv", run, self.matrix.block // self.run), 0) for number in numbers
            ]
            weight_sums = [b.load(self.weight_sums(run, vector), "i32", lanes) for vector in range(self.vectors)]
            fetched = b.advance(ahead, b.binary("mul", run, self.height * share))

            def add_row(k: Value) -> None:
                for line in range(0, share, ALIGNMENT):
                    b.prefetch(b.advance(b.advance(fetched, b.binary("mul", k, share)), line), level=2)
                scope = Evaluator(self.function).scope({row: b.binary("add", top, k)})
                point = b.splat(scope.value(const(kernel.zero_point_at(row))), lanes)
                for vector, total in enumerate(unit.sums(b.number(0), k)):
                    place = b.advance(
                        b.advance(self.totals, b.binary("mul", k, 2 * lanes), "float"), vector * lanes, "float"
                    )
                    exact = b.binary("add", total, b.binary("mul", weight_sums[vector], point))
                    so_far = b.select(
                        b.compare("ne", run, 0), b.load(place, "float", lanes), constant("float", 0, lanes)
                    )
                    b.store(place, b.intrinsic("fmuladd", b.convert("sitofp", exact, "float"), scales[vector], so_far))

            b.for_each(0, count, add_row)

        b.for_each(0, runs, add_run)
        self.finish(top, numbers[0])
