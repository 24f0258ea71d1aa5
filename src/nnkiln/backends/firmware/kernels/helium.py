"""Integer filters for the Cortex-M55 and M85. VMLADAV adds 16 products of bytes to a scalar register.

A convolution takes one pixel and four channels at a time, so that their sums fill a vector for the rescale. Both
operands of a product have one signedness, and what that leaves of the weights' zero point z is taken off as z × Σ x.
"""

from collections.abc import Sequence
from itertools import groupby

from nnkiln.backends.firmware.kernels.frame import DepthwiseFrame, Frame
from nnkiln.backends.firmware.kernels.windows import load_aligned, repeat
from nnkiln.codegen.llvm.builder import Builder, Value, constant
from nnkiln.codegen.llvm.evaluator import Evaluator
from nnkiln.codegen.llvm.function import KernelCode
from nnkiln.compiler.ir import Expr
from nnkiln.graph import DType

_LANES = 4  # of 32 bits
_VECTOR_BITS = 128


def _widened(b: Builder, stored: Value, dtype: DType) -> Value:
    """To fill a vector."""
    return b.convert("zext" if dtype is DType.UINT8 else "sext", stored, f"i{_VECTOR_BITS // stored.lanes}")


def _load(b: Builder, pointer: Value, alignment: int, dtype: DType, count: int) -> Value:
    return _widened(b, load_aligned(b, pointer, alignment, f"i{dtype.bits}", count), dtype)


def _steps(depth: int, widest: int, fields: int) -> list[int]:
    """Whole vectors, then half or a quarter of one, `fields` of each. They may add up to a little more than `depth`."""
    whole, rest = divmod(-(-depth // fields), widest)
    return [widest] * whole * fields + [width for width in (4, 8, 16) if width >= rest > 0][:1] * fields


class Convolution(Frame):
    register_bytes = 16

    def generate(self) -> KernelCode:
        windows, dtype = self.windows, self.kernel.input.dtype
        size = dtype.bits // 8
        self._steps = _steps(windows.nbytes // size, _VECTOR_BITS // dtype.bits, self.fields)
        self._weight_type = DType.UINT8 if dtype is DType.UINT8 else DType.INT8
        self.pack(self._steps, _LANES, self._weight_type)
        nbytes = sum(self._steps) * size
        self._gathered = None if windows.lie_whole and windows.nbytes == nbytes else self.scratch(nbytes)
        self.each(self.scope, self.pixels, lambda scope, at: self._emit_pixel(scope, self.pixel(at)))
        return self.finish()

    def _inputs(self, pointer: Value, width: int) -> tuple[Value, Value]:
        b, dtype = self.b, self.kernel.input.dtype
        inputs = _load(b, pointer, 4 if self._gathered else self.windows.alignment, dtype, width)
        return inputs, b.advance(pointer, width, f"i{dtype.bits}")

    def _dot(self, total: Value, inputs: Value, weights: Value) -> Value:
        flags = (constant("i32", flag) for flag in (self._weight_type is DType.UINT8, 0, 0))  # no subtraction or swap
        return self.b.call(f"llvm.arm.mve.vmldava.{inputs.suffix}", "i32", 1, *flags, total, inputs, weights)

    def _sums(self, window: Value, weights: Value | None, count: int) -> tuple[list[Value], Value]:
        """Of `count` channels, and where their weights end. Without weights, the sum of the window itself."""
        b, state = self.b, [window, weights or window, *[constant("i32", 0)] * count]
        for width, run in groupby(self._steps):

            def add_step(state: list[Value], width: int = width) -> list[Value]:
                source, pointer, *sums = state
                inputs = []
                for _ in range(self.fields):
                    vector, source = self._inputs(source, width)
                    inputs.append(vector)
                for channel in range(count):
                    packed = load_aligned(b, pointer, 4, "i8", width) if weights else constant("i8", 1, width)
                    for field, vector in enumerate(inputs):
                        factors = _widened(b, self.field(packed, field), self._weight_type)
                        sums[channel] = self._dot(sums[channel], vector, factors)
                    pointer = b.advance(pointer, width)
                return [source, pointer, *sums]

            steps = len(list(run)) // self.fields
            state = repeat(b, steps, max((3 if steps % 3 == 0 else 4) // self.fields, 1), add_step, state)
        return state[2:], state[1]

    def _emit_pixel(self, scope: Evaluator, pixel: Sequence[Expr]) -> None:
        b, zero_point = self.b, self.operands.weight_zero_point
        if self._gathered:
            self.windows.gather(scope, pixel, self._gathered)
        window = self._gathered or self.windows.address(scope, pixel)
        surplus = b.binary("mul", self._sums(window, None, 1)[0][0], zero_point) if zero_point else constant("i32", 0)

        def emit_block(inner: Evaluator, channel: Expr, count: int, starts: Value) -> Value:
            sums, following = self._sums(window, b.advance(starts, count, "i32"), count)

            def completed(total: Value, start: Value) -> Value:
                started = b.binary("add", self.unscaled(total), b.load(start, "i32", total.lanes))
                return b.binary("sub", started, b.splat(surplus, total.lanes))

            if count == _LANES and self.epilogue.suits_vectors:
                self.epilogue.store_vector(inner, pixel, channel, completed(b.gather_scalars(sums, _LANES), starts))
            else:
                totals = [completed(total, b.advance(starts, at, "i32")) for at, total in enumerate(sums)]
                self.epilogue.store(inner, pixel, channel, totals)
            return following

        self.each_block(scope, emit_block)


class Depthwise(DepthwiseFrame):
    register_bytes = 16

    def start_sums(self, starts: Value) -> list[Value]:
        return [self.b.load(starts, "i32", _LANES)]

    def add_tap(self, sums: list[Value], inputs: Value, weights: Value) -> list[Value]:
        b, dtype = self.b, self.kernel.input.dtype
        factors = b.binary("sub", _load(b, weights, 1, DType.INT8, _LANES), self.operands.weight_zero_point)
        return [b.binary("add", sums[0], b.binary("mul", _load(b, inputs, dtype.bits // 8, dtype, _LANES), factors))]

    def store_sums(self, scope: Evaluator, pixel: Sequence[Expr], channel: Expr, sums: list[Value]) -> None:
        if self.epilogue.suits_vectors:
            self.epilogue.store_vector(scope, pixel, channel, sums[0])
        else:
            self.epilogue.store(scope, pixel, channel, [self.b.extract(sums[0], lane) for lane in range(_LANES)])
