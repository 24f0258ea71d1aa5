"""Integer filters for the Cortex-M4, M7 and M33. SMLAD adds two 16-bit products, and SXTB16 widens two bytes.

A convolution widens the windows of a few pixels into scratch, once for all channels. Each word of weights is then
widened once for those pixels: with four, 16 products take 15 instructions and 11 registers.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.backends.firmware.kernels.frame import Frame
from nnkiln.backends.firmware.kernels.operands import Operands
from nnkiln.backends.firmware.kernels.windows import load_aligned, repeat
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.compiler.ir import Expr, Filter, const
from nnkiln.graph import DType

_STEP = 4  # of the depth: a word of weights
_MOST_SCRATCH_BYTES = 6144
_CHANNELS_FOR_PIXELS = {1: 4, 2: 2}  # more pixels leave registers for one channel


def _widened(b: Builder, word: Value, dtype: DType = DType.INT8, zero_point: int = 0) -> list[Value]:
    """Bytes 0 and 2, and bytes 1 and 3, each pair as two int16 less `zero_point`."""
    sources, sign = (word, b.intrinsic("fshr", word, word, 8)), "u" if dtype is DType.UINT8 else "s"
    if not zero_point:
        return [b.call(f"llvm.arm.{sign}xtb16", "i32", 1, source) for source in sources]
    offsets = constant("i32", (-zero_point & 0xFFFF) * 0x10001)
    return [b.call(f"llvm.arm.{sign}xtab16", "i32", 1, offsets, source) for source in sources]


def _words(b: Builder, pointer: Value, count: int) -> list[Value]:
    """Two at a time. A volatile load is the only one that LLVM is sure to keep whole, as an LDRD."""
    words = []
    for number in range(0, count - 1, 2):
        both = b.emit("i64", 1, f"load volatile i64, {b.advance(pointer, number, 'i32')}, align 4")
        words += [b.convert("trunc", half, "i32") for half in (both, b.binary("lshr", both, 32))]
    return words + [b.load(b.advance(pointer, last, "i32"), "i32") for last in range(len(words), count)]


class Convolution(Frame):
    register_bytes = 4

    def rearranged(self, operands: Operands) -> Operands:
        if self.kernel.input.dtype is not DType.INT16:
            return operands
        # Such inputs pair up with their neighbours, so the weights' bytes 0 and 2 must be neighbours too.
        return replace(
            operands, weights=operands.weights.reshape(-1, _STEP)[:, [0, 2, 1, 3]].reshape(operands.weights.shape)
        )

    def generate(self) -> KernelCode:
        windows, size = self.windows, self.kernel.input.buffer.element_bytes
        self._steps = -(-windows.nbytes // size // _STEP // self.fields) * self.fields
        self._reads_input = windows.lie_whole and windows.nbytes == self._steps * _STEP * size
        most = min(self.pixels, max(_MOST_SCRATCH_BYTES // (2 * _STEP * self._steps), 1))
        fitting = [count for count in (4, 5, 3) if count <= most and self.pixels % count == 0]
        self._pixels = fitting[0] if fitting else min(most, 4)
        self.pack([_STEP] * self._steps, min(_CHANNELS_FOR_PIXELS.get(self._pixels, 1), 4 if self.fields == 1 else 2))
        self._staging = None if self._reads_input else self.scratch(self._steps * _STEP * size)
        self._columns = self.scratch(self._pixels * self._steps * 2 * _STEP) if self._pixels > 1 else None
        scope, (groups, rest) = self.scope, divmod(self.pixels, self._pixels)
        self.each(scope, groups, lambda inner, group: self._emit_group(inner, group * self._pixels, self._pixels))
        if rest:
            self._emit_group(scope, const(groups * self._pixels), rest)
        return self.finish()

    def _window(self, scope: Evaluator, number: Expr) -> Value:
        if self._staging is None:
            return self.windows.address(scope, self.pixel(number))
        self.windows.gather(scope, self.pixel(number), self._staging)
        return self._staging

    def _read_window(self, pointer: Value) -> tuple[list[Value], Value]:
        """One step of a window as two pairs, and where the next step lies."""
        b, dtype = self.b, self.kernel.input.dtype
        alignment, count = self.windows.alignment if self._reads_input else 4, dtype.bits // 8
        words = [load_aligned(b, b.advance(pointer, at, "i32"), alignment, "i32") for at in range(count)]
        return words if dtype is DType.INT16 else _widened(b, words[0], dtype), b.advance(pointer, count, "i32")

    def _fill_column(self, window: Value, column: Value, pixels: int) -> None:
        def widen(pointers: list[Value]) -> list[Value]:
            pairs, following = self._read_window(pointers[0])
            for number, pair in enumerate(pairs):
                self.b.store(self.b.advance(pointers[1], number, "i32"), pair)
            return [following, self.b.advance(pointers[1], 2 * pixels, "i32")]

        repeat(self.b, self._steps, 4, widen, [window, column])

    def _emit_group(self, scope: Evaluator, first: Expr, pixels: int) -> None:
        b, columns = self.b, self._columns

        def fill(inner: Evaluator, at: Expr) -> None:
            self._fill_column(self._window(inner, first + at), b.advance(inputs, inner.index(at * 2), "i32"), pixels)

        inputs = columns or self._window(scope, first)
        if columns:
            self.each(scope, pixels, fill)

        def add_steps(state: list[Value]) -> list[Value]:
            source, weights, *sums = state
            channels, words = len(sums) // pixels, list[Value]()
            # LLVM keeps this order, so each operand is loaded as late as it can be, to spare registers.
            for field in range(self.fields):
                factors: dict[int, list[Value]] = {}
                for pixel in range(pixels):
                    pairs, source = (
                        (_words(b, source, 2), b.advance(source, 2, "i32")) if columns else self._read_window(source)
                    )
                    for channel in range(channels):
                        if channel == len(words):
                            words += _words(b, b.advance(weights, channel, "i32"), min(channels - channel, 2))
                        if channel not in factors:
                            word = self.field(words[channel], field)
                            factors[channel] = _widened(b, word, zero_point=self.operands.weight_zero_point)
                        at = pixel * channels + channel
                        for pair, factor in zip(pairs, factors[channel], strict=True):
                            sums[at] = b.call("llvm.arm.smlad", "i32", 1, pair, factor, sums[at])
            return [source, b.advance(weights, channels, "i32"), *sums]

        def emit_block(inner: Evaluator, channel: Expr, count: int, starts: Value) -> Value:
            first_sums = _words(b, starts, count) if self.fields == 1 else [constant("i32", 0)] * count
            state = [inputs, b.advance(starts, count, "i32"), *first_sums * pixels]
            _, weights, *sums = repeat(b, self._steps // self.fields, 4 // self.fields, add_steps, state)
            if self.fields > 1:
                sums = [
                    b.binary("add", self.unscaled(s), t)
                    for s, t in zip(sums, _words(b, starts, count) * pixels, strict=True)
                ]
            for at in range(pixels):
                self.epilogue.store(inner, self.pixel(first + at), channel, sums[at * count : (at + 1) * count])
            return weights

        self.each_block(scope, emit_block)


class Patches(Frame):
    """For windows of two or three columns. Neighbouring pixels share most, so each is widened and loaded once.

    The scratch is [row, pair of channels, column]. With four pixels, 48 products take 39 instructions.
    """

    register_bytes = 4

    @staticmethod
    def suits(kernel: Filter, narrow: Narrower) -> bool:
        if narrow.packed_bits(kernel.weights.buffer):
            return False
        is_plain = kernel.input.dtype.bits == 8 and kernel.window.dilation[1] == 1 and kernel.depth % _STEP == 0
        is_shared = kernel.window.stride[1] < kernel.taps[1] <= 3 and kernel.output.shape[2] >= 3
        return is_plain and is_shared and kernel.taps[0] * kernel.depth * 20 <= _MOST_SCRATCH_BYTES

    def rearranged(self, operands: Operands) -> Operands:
        """In the order in which pairs are used, two to a word. A word's pairs are its bytes 0, 2 and 1, 3."""
        channels, (rows, columns) = len(operands.weights), self.kernel.taps
        pairs = operands.weights.reshape(channels, rows, columns, -1, 2, 2).transpose(0, 1, 3, 5, 2, 4)
        return replace(operands, weights=pairs.reshape(channels, -1, 2, 2).swapaxes(2, 3).reshape(channels, -1))

    def _columns(self, pixels: int) -> int:
        return (pixels - 1) * self.kernel.window.stride[1] + self.kernel.taps[1]

    def generate(self) -> KernelCode:
        kernel, width = self.kernel, self.kernel.output.shape[2]
        self._steps = kernel.taps[0] * kernel.depth // _STEP
        self.pack([self._steps * _STEP * kernel.taps[1]], 1)
        pixels = next((count for count in (4, 5, 3) if width % count == 0), 4)
        self._patch = self.scratch(self._steps * 8 * self._columns(pixels))

        def emit_row(scope: Evaluator, row: Expr) -> None:
            batch, y, _ = self.pixel(row * width)
            whole, rest = divmod(width, pixels)
            self.each(scope, whole, lambda inner, tile: self._emit_tile(inner, (batch, y, tile * pixels), pixels))
            if rest:
                self._emit_tile(scope.scope(), (batch, y, const(whole * pixels)), rest)

        self.each(self.scope, self.pixels // width, emit_row)
        return self.finish()

    def _fill(self, scope: Evaluator, first: Sequence[Expr], columns: int) -> None:
        b, kernel, words = self.b, self.kernel, self.kernel.depth // _STEP
        padding = constant("i32", (kernel.input_zero_point & 0xFFFF) * 0x10001)

        def fill_column(inner: Evaluator, taps: Sequence[Expr]) -> None:
            target = b.advance(self._patch, inner.index(taps[0] * (2 * words * columns) + taps[1]), "i32")

            def put(at: list[Value]) -> list[Value]:
                word = load_aligned(b, at[1], self.windows.alignment, "i32") if at[1:] else None
                for half, pair in enumerate(_widened(b, word, kernel.input.dtype) if word else [padding] * 2):
                    b.store(b.advance(at[0], half * columns, "i32"), pair)
                return [b.advance(at[0], 2 * columns, "i32"), *(b.advance(source, _STEP) for source in at[1:])]

            b.expect(self.windows.inner_taps)
            b.when(
                inner.value(self.windows.meets_image(first, taps)),
                lambda: repeat(b, words, 4, put, [target, self.windows.address(inner.scope(), first, taps)]),
                lambda: repeat(b, words, 1, put, [target]),
            )

        self.each(scope, kernel.taps[0], lambda s, y: self.each(s, columns, lambda t, x: fill_column(t, (y, x))))

    def _emit_tile(self, scope: Evaluator, first: Sequence[Expr], pixels: int) -> None:
        b, columns, taps, stride = self.b, self._columns(pixels), self.kernel.taps[1], self.kernel.window.stride[1]
        self._fill(scope, first, columns)

        def add_step(state: list[Value]) -> list[Value]:
            source, weights, *sums = state
            factors: list[Value] = []
            for half in range(2):
                while len(factors) < (half + 1) * taps:
                    word = b.load(b.advance(weights, len(factors) // 2, "i32"), "i32", afresh=True)
                    factors += _widened(b, word, zero_point=self.operands.weight_zero_point)
                for start in range(0, columns, 2):
                    pairs = _words(b, b.advance(source, half * columns + start, "i32"), min(columns - start, 2))
                    for column, pair in enumerate(pairs, start):
                        for pixel in range(pixels):
                            if 0 <= (tap := column - pixel * stride) < taps:
                                sums[pixel] = b.call(
                                    "llvm.arm.smlad", "i32", 1, pair, factors[half * taps + tap], sums[pixel]
                                )
            return [b.advance(source, 2 * columns, "i32"), b.advance(weights, taps, "i32"), *sums]

        def emit_block(inner: Evaluator, channel: Expr, count: int, weights: Value) -> Value:
            start = [self._patch, b.advance(weights, 1, "i32"), *_words(b, weights, 1) * pixels]
            _, weights, *sums = repeat(b, self._steps, 3 if self._steps % 3 == 0 else 2, add_step, start)
            for at, total in enumerate(sums):
                self.epilogue.store(inner, (*first[:2], first[2] + at), channel, [total])
            return weights

        self.each_block(scope, emit_block)
