"""The loops of an integer filter, around the arithmetic that the DSP instructions or Helium supply."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.kernels.epilogue import Epilogue
from nnkiln.backends.firmware.kernels.operands import DEPTHWISE_CHANNELS, Operands
from nnkiln.backends.firmware.kernels.windows import Windows, repeat
from nnkiln.codegen.llvm.builder import Value, constant, element_bits
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode, KernelFunction
from nnkiln.codegen.llvm.isa import Isa
from nnkiln.compiler.ir import Buffer, Expr, Filter, const, loop_index, unravel
from nnkiln.graph import DType

_UNROLLED_TAPS = 9


class Frame:
    register_bytes: ClassVar[int]

    def __init__(self, kernel: Filter, row: Expr | None, narrow: Narrower, isa: Isa) -> None:
        self.kernel, self._narrow = kernel, narrow
        self.function = KernelFunction(isa)
        self.b = self.function.b
        self.windows = Windows(kernel, self.register_bytes)
        self.fields = 8 // (narrow.packed_bits(kernel.weights.buffer) or 8)  # weights in a byte
        self.scope, self._row = Evaluator(self.function), row
        self.pixels = self.windows.pixels if row is None else kernel.output.shape[2]
        if row is not None:
            self.scope.value(row)

    def generate(self) -> KernelCode:
        raise NotImplementedError

    def pack(self, steps: list[int], block_channels: int, dtype: DType = DType.INT8) -> None:
        """Lays out the weights for blocks of channels that take `steps` of the depth at a time."""
        self.operands = self.rearranged(Operands.of(self.kernel, sum(steps), dtype))
        self.epilogue = Epilogue(self.operands.kernel, self._narrow)
        self._weights = Buffer.constant(self.operands.in_blocks(block_channels, steps, self.fields))
        self._block_channels = block_channels

    def rearranged(self, operands: Operands) -> Operands:
        return operands

    def field(self, packed: Value, number: int) -> Value:
        """One of each byte's weights, in the byte's highest bits. `unscaled` makes up for that in the sum."""
        if self.fields == 1:
            return packed
        bits, b = 8 // self.fields, self.b
        mask = int.from_bytes(
            bytes([0xFF00 >> bits & 0xFF]) * (element_bits(packed.element) // 8), "little", signed=True
        )
        return b.binary("and", b.binary("shl", packed, number * bits), mask)

    def unscaled(self, total: Value) -> Value:
        return self.b.binary("ashr", total, 8 - 8 // self.fields)

    def scratch(self, nbytes: int) -> Value:
        return self.function.pointer(Buffer(DType.UINT8, nbytes, name="scratch"))

    def pixel(self, number: Expr) -> Sequence[Expr]:
        return unravel(number, self.kernel.output.shape[:3]) if self._row is None else (const(0), self._row, number)

    def each(self, scope: Evaluator, count: int, body: Callable[[Evaluator, Expr], object]) -> None:
        index = loop_index(count) if count > 1 else const(0)
        if count:
            self.b.for_each(0, count, lambda counter: body(scope.scope({index: counter}), index))

    def each_block(self, scope: Evaluator, body: Callable[[Evaluator, Expr, int, Value], Value]) -> None:
        """`body` takes the first channel of a block, their number and their weights, and gives the next block's."""
        size, weights = self._block_channels, self.function.pointer(self._weights)
        blocks, rest = divmod(self.kernel.output.shape[3], size)
        if blocks:
            block = loop_index(blocks)
            (weights,) = self.b.loop(
                0, blocks, lambda at, state: [body(scope.scope({block: at}), block * size, size, state[0])], [weights]
            )
        if rest:
            body(scope.scope(), const(blocks * size), rest, weights)

    def finish(self) -> KernelCode:
        return self.function.finish(type(self).__name__.lower(), items=1, cycles=0)


class DepthwiseFrame(Frame):
    """Inner pixels are read where they lie. The window of one at an edge is gathered, and the same code reads that."""

    def start_sums(self, starts: Value) -> list[Value]:
        raise NotImplementedError

    def add_tap(self, sums: list[Value], inputs: Value, weights: Value) -> list[Value]:
        raise NotImplementedError

    def store_sums(self, scope: Evaluator, pixel: Sequence[Expr], channel: Expr, sums: list[Value]) -> None:
        raise NotImplementedError

    def generate(self) -> KernelCode:
        self.pack([1] * int(np.prod(self.kernel.taps)), DEPTHWISE_CHANNELS)
        self.each(self.scope, self.pixels, lambda s, at: self._emit_pixel(s, self.pixel(at)))
        return self.finish()

    def _window(self, scope: Evaluator, pixel: Sequence[Expr]) -> tuple[Value, Value | int, int]:
        """Where it starts, and the bytes from row to row and from tap to tap."""
        b, windows = self.b, self.windows
        if not windows.has_edges:
            return windows.address(scope, pixel), windows.row_step, windows.tap_step
        scratch = self.scratch(windows.nbytes)
        if not windows.has_whole_rows:
            windows.gather_by_taps(scope, pixel, scratch)
            return scratch, windows.row_bytes, windows.tap_bytes
        inside = scope.value(windows.is_inside(pixel))
        b.expect(windows.inner_pixels)
        b.when(inside, lambda: None, lambda: windows.gather_by_taps(scope, pixel, scratch))
        row_step = b.select(inside, constant("i32", windows.row_step), constant("i32", windows.row_bytes))
        return b.select(inside, windows.address(scope, pixel), scratch), row_step, windows.tap_bytes

    def _emit_pixel(self, scope: Evaluator, pixel: Sequence[Expr]) -> None:
        b, (rows, columns) = self.b, self.kernel.taps
        window, row_step, tap_step = self._window(scope, pixel)

        def add_tap(state: list[Value]) -> list[Value]:
            inputs, weights, *sums = state
            sums = self.add_tap(sums, inputs, weights)
            return [b.advance(inputs, tap_step), b.advance(weights, DEPTHWISE_CHANNELS), *sums]

        def add_row(state: list[Value]) -> list[Value]:
            return [b.advance(state[0], row_step), *repeat(b, columns, 4, add_tap, state)[1:]]

        def emit_block(inner: Evaluator, channel: Expr, count: int, weights: Value) -> Value:
            inputs = b.advance(window, inner.index(channel * self.kernel.input.buffer.element_bytes))
            start = [inputs, b.advance(weights, count, "i32"), *self.start_sums(weights)]
            _, weights, *sums = repeat(b, rows, max(_UNROLLED_TAPS // columns // 2 + 1, 1), add_row, start)
            self.store_sums(inner, pixel, channel, sums)
            return weights

        self.each_block(scope, emit_block)
