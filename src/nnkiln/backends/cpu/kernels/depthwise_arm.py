"""Depthwise convolution on Arm, in strips of eight channels.

With dot products the inputs stay bytes. A table lookup puts a channel's taps from up to four rows into one lane, and
all the pixels whose windows hold that column share the result.
"""

from collections.abc import Sequence
from functools import cache

from nnkiln.backends.cpu.kernels.depthwise import DepthwiseGenerator, Tap
from nnkiln.backends.cpu.kernels.epilogue import Strip
from nnkiln.backends.cpu.kernels.streams import REGISTER_BYTES, Stream, copies, one_ahead
from nnkiln.codegen.llvm.builder import Value, constant_vector, element_of
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.compiler.ir import Expr

_CHANNELS = 8


class ArmDepthwise(DepthwiseGenerator):
    float_vectors = 2

    def tap_groups(self, rows: int, columns: int) -> list[tuple[Tap, ...]]:
        places = range(self.dot.depth)
        if rows == 1:
            return [tuple((0, min(x + k, columns - 1)) for k in places) for x in range(0, columns, self.dot.depth)]
        return [tuple((min(k, rows - 1), column) for k in places) for column in range(columns)]

    def start_row(self, scope: Evaluator, batch: Expr, y: Expr) -> None:
        kernel, window = self.kernel, self.kernel.window
        rows = (
            y * window.stride[0] - window.padding[0] + row * window.dilation[0] for row in range(min(kernel.taps[0], 5))
        )
        for offset in [
            kernel.output.offset_of((batch, y, 0, 0)),
            *(kernel.input.offset_of((batch, row, 0, 0)) for row in rows),
        ]:
            for term in offset.linear()[0]:
                scope.index(term)

    def first_sums(self, scope: Evaluator, first_channel: Expr, vectors: int, pixels: int) -> list[Value]:
        if self.isa.is_in_order or vectors == 1:
            return super().first_sums(scope, first_channel, vectors, pixels)
        element = element_of(self.initial_sums.dtype.numpy)
        return copies(self.b, scope.address(self.initial_sums, first_channel), element, vectors, pixels)

    def add_band(
        self,
        scope: Evaluator,
        strip: Strip,
        row_starts: Sequence[Expr],
        weights: Expr,
        groups: Sequence[tuple[Tap, ...]],
        sums: list[Value],
    ) -> list[Value]:
        b, dot, source, sums = self.b, self.dot, self.kernel.input, list(sums)
        element, vectors = element_of(dot.input.numpy), strip.lanes.count // 4
        uses = self.uses(groups, len(sums) // vectors)
        nbytes = len(groups) * _CHANNELS * dot.depth * dot.weight.numpy.itemsize
        registers = Stream(b, scope.address(self.weights.buffer, weights), element).read(nbytes, 2, nbytes)
        factors = [piece for register in registers for piece in b.split(register, 4 * dot.depth)]
        # A pair of registers lies too far from the last for an offset, so the load moves its pointer.
        is_paired = dot.input.is_float and vectors == 2
        columns = sorted({x for taken in uses for _, x in taken})
        stream = Stream(b, scope.address(source.buffer, row_starts[0], columns[0] * source.strides[2]), element)
        gaps = {x: after - x for x, after in zip(columns, [*columns[1:], columns[-1]], strict=True)}

        @cache
        def distance(pixels: int) -> Value | int:
            nbytes = pixels * source.strides[2] * source.buffer.element_bytes
            return b.opaque(b.number(nbytes)) if pixels else 0  # or LLVM would add it by itself

        @cache
        def load(row: int, x: int) -> Value:
            lanes = 4 if dot.input.is_float else _CHANNELS
            return b.load(scope.address(source.buffer, row_starts[row], x * source.strides[2]), element, lanes)

        def loaded(taken: tuple[Tap, ...]) -> list[Value]:
            if is_paired:
                return stream.take(2, distance(gaps[taken[0][1]]))
            return [load(*tap) for tap in dict.fromkeys(taken)]

        loads = map(loaded, order := sorted(uses))
        for taken, inputs in zip(order, one_ahead(loads) if self.isa.is_in_order else loads, strict=True):
            if not is_paired:
                inputs = b.split(inputs[0], 4) if dot.depth == 1 else self._interleaved(inputs, vectors)
            for pixel, multiply in uses[taken]:
                for vector in range(vectors):
                    at = pixel * vectors + vector
                    sums[at] = dot.accumulate(b, sums[at], inputs[vector], factors[2 * multiply + vector])
        return sums

    def _interleaved(self, taps: Sequence[Value], vectors: int) -> list[Value]:
        b, name = self.b, f"llvm.aarch64.neon.tbl{len(taps)}.v16i8"
        table = [b.shuffle(tap, [*range(_CHANNELS), *[-1] * _CHANNELS]) for tap in taps]
        picks = (
            [REGISTER_BYTES * k + 4 * vector + lane for lane in range(4) for k in range(4)] for vector in range(vectors)
        )
        return [b.call(name, "i8", 16, *table, constant_vector("i8", own)) for own in picks]  # zero beyond the table
