"""Integer filters for the Cortex-M4, M7 and M33. SMLAD adds two 16-bit products, and SXTB16 widens two bytes.

A convolution widens the windows of a few pixels into scratch, once for all channels. Each word of weights is then
widened once for those pixels: with four, 16 products take 15 instructions and 11 registers.
"""

from collections.abc import Sequence
from dataclasses import replace

from nnkiln.backends.firmware.kernels.frame import DepthwiseFrame, Frame
from nnkiln.backends.firmware.kernels.operands import DEPTHWISE_CHANNELS, Operands
from nnkiln.backends.firmware.kernels.windows import load_aligned, repeat
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.compiler.ir import Expr, const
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
        self._steps = -(-windows.nbytes // size // _STEP)
        self._reads_input = windows.lie_whole and windows.nbytes == self._steps * _STEP * size
        most = min(windows.pixels, max(_MOST_SCRATCH_BYTES // (2 * _STEP * self._steps), 1))
        fitting = [count for count in (4, 5, 3) if count <= most and windows.pixels % count == 0]
        self._pixels = fitting[0] if fitting else min(most, 4)
        self.pack([_STEP] * self._steps, _CHANNELS_FOR_PIXELS.get(self._pixels, 1))
        self._staging = None if self._reads_input else self.scratch(self._steps * _STEP * size)
        self._columns = self.scratch(self._pixels * self._steps * 2 * _STEP) if self._pixels > 1 else None
        scope, (groups, rest) = Evaluator(self.function), divmod(windows.pixels, self._pixels)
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

        def add_step(state: list[Value]) -> list[Value]:
            source, weights, *sums = state
            channels = len(sums) // pixels
            # LLVM keeps this order, so each operand is loaded as late as it can be, to spare registers.
            factors: dict[int, list[Value]] = {}
            for pixel in range(pixels):
                pairs, source = (
                    (_words(b, source, 2), b.advance(source, 2, "i32")) if columns else self._read_window(source)
                )
                for channel in range(channels):
                    if channel not in factors:
                        words = _words(b, b.advance(weights, channel, "i32"), min(channels - channel, 2))
                        for at, word in enumerate(words, channel):
                            factors[at] = _widened(b, word, zero_point=self.operands.weight_zero_point)
                    at = pixel * channels + channel
                    for pair, factor in zip(pairs, factors[channel], strict=True):
                        sums[at] = b.call("llvm.arm.smlad", "i32", 1, pair, factor, sums[at])
            return [source, b.advance(weights, channels, "i32"), *sums]

        def emit_block(inner: Evaluator, channel: Expr, count: int, weights: Value) -> Value:
            start = [inputs, b.advance(weights, count, "i32"), *_words(b, weights, count) * pixels]
            _, weights, *sums = repeat(b, self._steps, 4, add_step, start)
            for at in range(pixels):
                self.epilogue.store(inner, self.pixel(first + at), channel, sums[at * count : (at + 1) * count])
            return weights

        self.each_block(scope, emit_block)


class Depthwise(DepthwiseFrame):
    register_bytes = 4

    def start_sums(self, starts: Value) -> list[Value]:
        return _words(self.b, starts, DEPTHWISE_CHANNELS)

    def add_tap(self, sums: list[Value], inputs: Value, weights: Value) -> list[Value]:
        b, dtype, alignment = self.b, self.kernel.input.dtype, self.windows.alignment
        factors = _widened(b, b.load(weights, "i32"), zero_point=self.operands.weight_zero_point)
        if dtype is DType.INT16:
            pairs = [load_aligned(b, b.advance(inputs, at, "i32"), alignment, "i32") for at in range(2)]
            places = [(0, "b"), (0, "t"), (1, "b"), (1, "t")]
        else:
            pairs = _widened(b, load_aligned(b, inputs, alignment, "i32"), dtype)
            places = [(0, "b"), (1, "b"), (0, "t"), (1, "t")]
        return [
            b.call(f"llvm.arm.smla{half}{'bt'[channel // 2]}", "i32", 1, pairs[pair], factors[channel % 2], total)
            for channel, (total, (pair, half)) in enumerate(zip(sums, places, strict=True))
        ]

    def store_sums(self, scope: Evaluator, pixel: Sequence[Expr], channel: Expr, sums: list[Value]) -> None:
        self.epilogue.store(scope, pixel, channel, sums)
