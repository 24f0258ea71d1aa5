"""Rows of bytes times a `StoredMatrix` on Arm, where its fields are stored with their signs.

For a dot product, a narrow field only moves to the top of its byte. That makes it too large by a power of two, which
comes off the scale. With `smmla`, staged weights lie in its form, and so do the sums for the length of a run.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

from nnkiln.backends.cpu.kernels.stored_product import StoredProduct
from nnkiln.codegen.llvm.builder import Value
from nnkiln.codegen.llvm.isa import Dot

_PAIRED_TILE = 4  # rows, and registers of channels


class ArmProduct(StoredProduct):
    word_element = "i8"  # LLVM would move a load to where its type changes, away from its neighbour

    @cached_property
    def _by_pairs(self) -> Dot | None:
        return self.isa.matrix_dot if self.is_staged else None

    @cached_property
    def _spare_bits(self) -> int:
        return 8 - self.matrix.bits

    def tile(self) -> tuple[int, int]:
        height, vectors = (_PAIRED_TILE, min(_PAIRED_TILE, self.all_vectors)) if self._by_pairs else super().tile()
        self.words_at_once = 2 if height <= 2 else 1  # which one instruction loads
        return height, vectors

    def field(self, word: Value, place: int) -> Value:
        b, spare = self.b, self._spare_bits
        above = spare - place * self.matrix.bits
        fields = b.binary("shl", word, above) if above else word
        if self.dot.short_steps:
            return b.binary("ashr", fields, spare)
        return b.binary("and", fields, -1 << spare) if place else fields

    def factor(self, vector: Value, block: Value, part: int) -> Value:
        scale = super().factor(vector, block, part)
        return (
            scale
            if self.dot.short_steps or not self._spare_bits
            else self.b.binary("fmul", scale, 0.5**self._spare_bits)
        )

    def as_staged(self, weights: Callable[[int, int], Value]) -> Callable[[int, int], Value]:
        def of_two_steps(step: int, vector: int) -> Value:
            first, second = (self.b.bitcast(weights(step - step % 2 + k, vector), "i32") for k in (0, 1))
            return self.b.bitcast(self.b.shuffle(first, [step % 2 * 2 + k for k in (0, 4, 1, 5)], second), "i8")

        return of_two_steps if self._by_pairs else weights

    def sums_of_run(
        self, run: Value, sums: list[Value], body: Callable[[Value, list[Value]], list[Value]]
    ) -> list[Value]:
        return self._regrouped(super().sums_of_run(run, self._regrouped(sums), body))

    def _regrouped(self, sums: list[Value]) -> list[Value]:
        sums, vectors = list(sums), self.vectors
        if self._by_pairs:
            for upper in (at for at in range(len(sums)) if at // vectors % 2 == 0):
                both = slice(upper, upper + 2 * vectors, vectors)
                sums[both] = self._by_pairs.regroup(self.b, sums[both])
        return sums

    def multiply(
        self, weights: Callable[[int, int], Value], pointers: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        if self._by_pairs:
            return self._multiply_pairs(self._by_pairs, weights, pointers, sums)
        if self.dot.sum_registers == 1:
            return super().multiply(weights, pointers, sums)
        b, dot, vectors, pointers = self.b, self.dot, self.vectors, list(pointers)
        counted = range(self.height * vectors, len(sums))
        partial: list[Value | None] = [None] * len(counted)  # the round's sums of weights, in few bits
        for step in range(self.steps):
            registers = [weights(step, vector) for vector in range(vectors)]
            for k, pointer in enumerate(pointers):
                (inputs,), pointers[k] = dot.spread(b, [pointer], 4, 1), b.opaque(b.advance(pointer, dot.depth))
                own = slice(k * vectors, (k + 1) * vectors)
                sums[own] = dot.accumulate_each(b, sums[own], [inputs] * vectors, registers)
            partial = [self._with_weights(*both) for both in zip(partial, registers, strict=False)]
        for at, total in zip(counted, partial, strict=True):
            assert total is not None
            sums[at] = b.binary("add", sums[at], b.convert("sext", total, self.zero.element))
        return sums

    def _with_weights(self, total: Value | None, weights: Value) -> Value:
        """In lanes half as wide as those of the sums."""
        term = (
            weights if self.dot.short_steps else self.b.call("llvm.aarch64.neon.saddlp.v8i16.v16i8", "i16", 8, weights)
        )
        return self.b.binary("add", total, term) if total else term

    def _multiply_pairs(
        self, dot: Dot, weights: Callable[[int, int], Value], pointers: Sequence[Value], sums: list[Value]
    ) -> list[Value]:
        b, vectors = self.b, self.vectors
        for first in range(0, self.steps, 4):
            places = [b.advance(pointer, 4 * first) for pointer in pointers]
            inputs = [dot.spread(b, places[k : k + 2], 4, 2) for k in range(0, len(places), 2)]
            for step in range(first, first + 4):
                registers = [weights(step, vector) for vector in range(vectors)]
                for pair, own in enumerate(inputs):
                    row = slice((2 * pair + step % 2) * vectors, (2 * pair + step % 2 + 1) * vectors)
                    sums[row] = dot.accumulate_each(b, sums[row], [own[step % 4 // 2]] * vectors, registers)
        return sums
