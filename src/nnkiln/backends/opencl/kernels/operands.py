"""A contraction seen as matrix products: what its elements are, where they lie, and how two are multiplied.

A layer is one product: a group of a grouped convolution, or an image that has weights of its own. Its rows are pixels
and its columns output channels. The depth is taken in steps of up to four elements, which is one vector load.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnkiln.backends.opencl.writer import KernelWriter
from nnkiln.compiler.ir import Contraction, Expr, Op, Type, View, const, per_channel, select, unravel
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.zero_points import centred_weights, input_share, sum_type
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import at_most, common_factor, is_one

_EACH_BYTE = 0x01010101
_MOST_BYTE_PRODUCTS = 1 << 16  # whose sum cannot leave 32 bits


@frozen
class Problem:
    layers: int
    rows: int
    columns: int
    taps: int
    steps: int  # for each tap
    step: int  # elements
    width: int  # columns that one load or store may take
    sum_bytes: int


@frozen
class Depth:
    """A step of the sum, which may lie past the last."""

    tap_y: Expr
    tap_x: Expr
    step: Expr


def suits(kernel: Contraction) -> bool:
    return kernel.input.type.bits == kernel.weights.type.bits == 32 and kernel.accumulator.type is not Type.F64


def operands_of(kernel: Contraction, writer: KernelWriter, half: bool) -> "Operands":
    x, weights = kernel.input, kernel.weights.value
    is_aligned = is_one(x.strides[3]) and all(
        common_factor(4, n) == 4 for n in (*x.strides[:3], x.offset, kernel.depth)
    )
    is_bytes = x.dtype.numpy.kind in "iu" and x.buffer.element_bytes == kernel.weights.buffer.element_bytes == 1
    is_short = (
        at_most(math.prod(kernel.taps) * kernel.depth, _MOST_BYTE_PRODUCTS) and kernel.accumulator.type.is_integer
    )
    is_shared = is_one(kernel.weights.shape[0])
    if weights is not None and is_shared and is_aligned and is_bytes and is_short and sum_type(kernel) is Type.I32:
        return ByteOperands(kernel, writer, weights)
    if weights is not None:
        kernel = replace(kernel, weights=_by_column(weights))
    return (HalfOperands if half and kernel.weights.dtype is DType.FLOAT16 else Operands)(kernel, writer)


def _by_column(weights: Array) -> View:
    """Stored with the output channels side by side."""
    return View.constant(weights.transpose(0, 2, 3, 4, 1)).transposed((0, 4, 1, 2, 3))


class Operands:
    """Elements are single numbers, less their zero points."""

    def __init__(self, kernel: Contraction, writer: KernelWriter) -> None:
        self.kernel, self.writer = kernel, writer
        self.sum_type = sum_type(kernel)
        self.type = Type.F32 if self.sum_type.is_float else Type.I32  # of an element
        batch, height, width, channels = kernel.output.shape
        own, groups, step = kernel.weights.shape[0], kernel.groups, common_factor(4, kernel.depth)
        self._pixels, steps, columns = (batch // own, height, width), kernel.depth // step, channels // groups
        self.problem = Problem(
            own * groups, math.prod(self._pixels), columns, math.prod(kernel.taps), steps, step,
            common_factor(4, columns), self.sum_type.bits // 8,
        )  # fmt: skip
        self._weight_zero_point = per_channel(kernel.weight_zero_points, kernel.indices[3], Type.I32)
        x, weights = kernel.input, kernel.weights
        self._input = View(
            x.buffer, (*x.shape[:3], groups, steps, step),
            (*x.strides[:3], *(x.strides[3] * n for n in (kernel.depth, step, 1))), x.offset,
        )  # fmt: skip
        self._weights = replace(
            weights, shape=(*weights.shape[:4], steps, step),
            strides=(*weights.strides[:4], weights.strides[4] * step, weights.strides[4]),
        )  # fmt: skip

    def position(self, layer: Expr, row: Expr, column: Expr) -> tuple[Expr, ...]:
        """The indices of an output element."""
        image, y, x = unravel(row, self._pixels)
        groups = self.kernel.groups
        return image + layer // groups, y, x, layer % groups * self.problem.columns + column

    def pixel(self, layer: Expr, row: Expr, depth: Depth, lane: int) -> Expr:
        zero_point, element = self.kernel.input_zero_point, self._stored_pixel(layer, row, depth, lane)
        return (element if element.type.is_float else element - zero_point).cast(self.type)

    def weight(self, layer: Expr, column: Expr, depth: Depth, lane: Expr) -> Expr:
        channel = self.position(layer, const(0), column)[3]
        weight = self._weights.get((layer // self.kernel.groups, channel, depth.tap_y, depth.tap_x, depth.step, lane))
        if weight.type.is_integer:
            weight -= substitute(self._weight_zero_point, {self.kernel.indices[3]: channel})
        return weight.cast(self.type)

    def added(self, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        """The C for `total` plus the products of one step."""
        dialect = self.writer.dialect
        if self.sum_type.is_integer:
            signed, unsigned = dialect.type_name(self.sum_type), dialect.unsigned_name(self.sum_type)
            products = "".join(f" + ({unsigned}){a} * {b}" for a, b in zip(pixels, weights, strict=True))
            return f"({signed})({total}{products})"
        for a, b in zip(pixels, weights, strict=True):
            total = dialect.function(Op.MUL_ADD, Type.F32, a, b, total)
        return total

    def row_sum_added(self, total: str, pixels: Sequence[str]) -> str | None:
        """The C for `total` plus the pixels of one step, if `with_row_sum` needs their sum."""
        return None

    def with_row_sum(self, total: Expr, row_sum: Expr, channel: Expr) -> Expr:
        return total

    def finished(self, total: Expr, channel: Expr) -> Expr:
        """The kernel's accumulator, from the sum over the whole depth."""
        return total

    def _stored_pixel(self, layer: Expr, row: Expr, depth: Depth, lane: int) -> Expr:
        window, (image, y, x, _) = self.kernel.window, self.position(layer, row, const(0))
        y = y * window.stride[0] + depth.tap_y * window.dilation[0] - window.padding[0]
        x = x * window.stride[1] + depth.tap_x * window.dilation[1] - window.padding[1]
        return self._input.get(
            (image, y, x, layer % self.kernel.groups, depth.step, lane), self.kernel.input_zero_point
        )


class HalfOperands(Operands):
    """Each step is multiplied and summed in half precision. The steps add up in float32, so errors do not grow."""

    def added(self, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        part = f"(half){pixels[0]} * (half){weights[0]}"
        for a, b in zip(pixels[1:], weights[1:], strict=True):
            part = f"fma((half){a}, (half){b}, {part})"
        return f"{total} + (float)({part})"


class ByteOperands(Operands):
    """Elements are words of four signed bytes, for a dot-product instruction. See `zero_points`."""

    def __init__(self, kernel: Contraction, writer: KernelWriter, weights: Array) -> None:
        x = kernel.input
        self._flip = 0x80 * _EACH_BYTE if x.dtype is DType.UINT8 else 0
        points = np.broadcast_to(kernel.weight_zero_points, weights.shape[1])
        centred = centred_weights(kernel)
        fits = centred.min() >= -128 and centred.max() <= 127
        self._points = points * 0 if fits else points - (weights.dtype.kind == "u") * 128
        signed = (centred + self._points.astype(np.int16).reshape(-1, 1, 1, 1)).astype(np.int8, order="C")
        self._offsets = input_share(kernel, centred, kernel.input_zero_point - (128 if self._flip else 0))
        words = View(
            writer.as_words(x.buffer),
            (*x.shape[:3], x.shape[3] // 4),
            (*(n // 4 for n in x.strides[:3]), 1),
            x.offset // 4,
        )
        in_words = replace(
            kernel, input=words, weights=_by_column(signed.view(np.int32)), weight_zero_points=np.zeros(1, np.int64),
            input_zero_point=Type.I32.wrap((kernel.input_zero_point & 0xFF) * _EACH_BYTE),
        )  # fmt: skip
        super().__init__(in_words, writer)
        self._offset_table, self._point_table = (
            View.constant(t.astype(np.int32)) for t in (self._offsets[0], self._points)
        )

    def pixel(self, layer: Expr, row: Expr, depth: Depth, lane: int) -> Expr:
        return select(depth.step < self.problem.steps, self._stored_pixel(layer, row, depth, lane) ^ self._flip, 0)

    def added(self, total: str, pixels: Sequence[str], weights: Sequence[str]) -> str:
        for a, b in zip(pixels, weights, strict=True):
            total = self.writer.dialect.dot(a, b, total)
        return total

    def row_sum_added(self, total: str, pixels: Sequence[str]) -> str | None:
        return self.added(total, pixels, [str(_EACH_BYTE)] * len(pixels)) if self._points.any() else None

    def with_row_sum(self, total: Expr, row_sum: Expr, channel: Expr) -> Expr:
        return total - self._point_table[channel] * row_sum if self._points.any() else total

    def finished(self, total: Expr, channel: Expr) -> Expr:
        return total + self._offset_table[channel] if self._offsets.any() else total
