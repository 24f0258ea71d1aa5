"""Lowers the arithmetic of `nnkiln.ops.weighted`. An operator's rule adds the geometry."""

from collections.abc import Callable, Sequence
from dataclasses import field
from typing import Any, TypeAlias, TypedDict

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Buffer, Expr, Type, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.compiler.lowering.emitter import Element, Emitter
from nnkiln.compiler.lowering.numerics.hybrid import quantize_rows
from nnkiln.compiler.lowering.sum_widths import SumWidths
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import typical
from nnkiln.ops.weighted import Arithmetic, Fixed, Hybrid, Real, Weights

# From a sum, the indices of an input pixel or row that it is over, and its channel, to the output's element.
Finish: TypeAlias = Callable[[Expr, Sequence[Expr], Expr], Expr]
_LARGEST_UNSPLIT_WEIGHT = 1 << 12  # 32 bits hold the sum of sixteen of its products with int16
_FEWEST_ROWS_TO_SPLIT = 48  # that repay splitting and packing weights at run time


class SumOptions(TypedDict, total=False):
    input_zero_point: int
    weight_zero_points: Array
    accumulate: Type


@frozen(eq=False)
class Operands:
    """What to hand to `Emitter.contraction`, `matmul` or `depthwise`. The views keep the shapes that they came with."""

    input: View
    weights: View
    finish: Finish
    options: SumOptions = field(default_factory=SumOptions)


def prepare(emitter: Emitter, arithmetic: Arithmetic, x: View, weights: View, bias: View | None = None) -> Operands:
    bias = bias and emitter.reshape(bias, (bias.size,))
    match arithmetic:
        case Real():
            return _real(emitter, arithmetic, x, weights, bias)
        case Hybrid():
            return _hybrid(emitter, arithmetic, x, weights, bias)
        case Fixed():
            return _fixed(arithmetic, x, weights, bias)


def multiply_by_blocks(
    emitter: Emitter, arithmetic: Hybrid, output: View, x: View, weights: View, bias: View | None
) -> None:
    """A matrix product whose blockwise weights stay integers: a product for each block, then their sum."""
    quantization, (rows, channels) = arithmetic.weights.quantization, output.shape
    bias, blocks = bias and emitter.reshape(bias, (channels,)), x.shape[1] // quantization.block_size
    quantized, row_scales = quantize_rows(emitter, x, arithmetic.asymmetric)
    left, right = (
        emitter.reshape(view, (view.shape[0], blocks, quantization.block_size)).transposed((1, 0, 2))
        for view in (quantized, as_signed(emitter, weights))
    )
    block_scales = View.constant(quantization.scales.reshape(channels, blocks).T)
    parts = emitter.matmul(
        emitter.temporary(DType.FLOAT32, (blocks, rows, channels)),
        left,
        right,
        lambda total, block, _, channel: total.cast(Type.F32) * block_scales[block, channel],
    )

    def element(row: Expr, channel: Expr) -> Expr:
        total = ir.reduce(ir.Op.ADD, [blocks], lambda block: parts[block, row, channel])
        return _biased_and_clamped(arithmetic, total * row_scales[row], bias, channel)

    emitter.map(output, element)


def multiply(lowering: Lowering, output: View, left: View, right: View, finish: Element, options: SumOptions) -> None:
    """`Emitter.matmul`. Two 16-bit factors fill 32 bits at once, so such weights are taken a byte at a time."""
    is_wide = right.dtype is DType.INT16 and max(map(abs, right.buffer.bounds)) > _LARGEST_UNSPLIT_WEIGHT
    is_reused = right.is_constant or typical(left.shape[-2]) >= _FEWEST_ROWS_TO_SPLIT
    is_plain = left.type.is_integer and not np.any(options.get("weight_zero_points", 0))
    if not (is_wide and is_reused and is_plain) or lowering.spares_memory:
        lowering.matmul(output, left, right, finish, **options)
        return

    def byte(dtype: DType, part: Callable[[Any], Any]) -> View:
        if right.is_constant:
            return _derived(right, dtype, part)
        return lowering.compute(dtype, right.shape, lambda *at: part(right[at]))

    high, low = byte(DType.INT8, lambda w: w >> 8), byte(DType.UINT8, lambda w: w & 255)
    reach = left.shape[-1] << 31  # each product is at most 65,535 × 32,768
    upper = lowering.matmul(
        lowering.temporary(DType.INT64, output.shape, (-reach, reach)), left, high, lambda x, *_: x << 8, **options
    )
    lowering.matmul(output, left, low, lambda total, *at: finish(total + upper[at], *at), **options)


def as_signed(emitter: Emitter, weights: View) -> View:
    """The same bytes as int8."""
    if weights.dtype is DType.INT8:
        return weights
    if weights.value is not None:
        return View.constant(weights.value.view(np.int8), weights.buffer.name)
    return emitter.compute(DType.INT8, weights.shape, lambda *at: weights[at])


def reshape_weights(emitter: Emitter, weights: View, shape: Sequence[int]) -> View:
    """Like `Emitter.reshape`, but a constant stays one."""
    if weights.is_constant and weights.reshaped(shape) is None:
        weights = _derived(weights, weights.dtype, lambda w: w)
    return emitter.reshape(weights, shape)


def _real(emitter: Emitter, arithmetic: Real, x: View, weights: View, bias: View | None) -> Operands:
    x, quantization = _as_float32(emitter, x), arithmetic.weights.quantization
    if weights.type.is_float or quantization.block_size:
        weights = _dequantized(emitter, arithmetic.weights, weights)
        return Operands(x, weights, lambda total, _, channel: _biased_and_clamped(arithmetic, total, bias, channel))

    def finish(total: Expr, _: Sequence[Expr], channel: Expr) -> Expr:
        scaled = total * ir.per_channel(quantization.scales, channel, Type.F32)
        return _biased_and_clamped(arithmetic, scaled, bias, channel)

    return Operands(x, weights, finish, {"weight_zero_points": quantization.zero_points})


def _hybrid(emitter: Emitter, arithmetic: Hybrid, x: View, weights: View, bias: View | None) -> Operands:
    rows, scales = quantize_rows(emitter, x, arithmetic.asymmetric, arithmetic.row_rank)
    weights, weight_scales = as_signed(emitter, weights), arithmetic.weights.quantization.scales
    if arithmetic.weights.quantization.block_size:
        rows, weights = _as_float32(emitter, rows), _dequantized(emitter, arithmetic.weights, weights)
        weight_scales = np.ones(1)

    def finish(total: Expr, row: Sequence[Expr], channel: Expr) -> Expr:
        scale = scales[row[: len(scales.shape)]] * ir.per_channel(weight_scales, channel, Type.F32)
        return _biased_and_clamped(arithmetic, total.cast(Type.F32) * scale, bias, channel)

    may_overflow = rows.type.is_integer and 255 * 128 * arithmetic.weights.depth > Type.I32.limits[1]
    return Operands(rows, weights, finish, {"accumulate": Type.I64} if may_overflow else {})


def _fixed(arithmetic: Fixed, x: View, weights: View, bias: View | None) -> Operands:
    widths = SumWidths.of(arithmetic, x, weights, bias)
    zero_point, (low, high) = arithmetic.output_zero_point, map(int, arithmetic.limits)

    def finish(total: Expr, _: Sequence[Expr], channel: Expr) -> Expr:
        total = total.cast(widths.biased)
        total = total if widths.bias is None else total + widths.bias[channel].cast(total.type)
        scaled = ir.rescale(total, arithmetic.rescale, channel) if arithmetic.rescale else total
        return ir.clamp(scaled, low - zero_point, high - zero_point).cast(Type.I32) + zero_point

    options = SumOptions(
        input_zero_point=arithmetic.input_zero_point,
        weight_zero_points=arithmetic.weights.quantization.zero_points,
        accumulate=widths.products,
    )
    return Operands(x, weights, finish, options)


def _biased_and_clamped(arithmetic: Arithmetic, total: Expr, bias: View | None, channel: Expr) -> Expr:
    return ir.clamp(total if bias is None else total + bias[channel], *arithmetic.limits)


def _derived(weights: View, dtype: DType, change: Callable[[Any], Array]) -> View:
    """Other constants of the same shape, which exist only while they are looked at."""

    def unpack() -> Array:
        return change(weights.value).astype(dtype.numpy, copy=False)

    return View.dense(Buffer.unpacked(dtype.numpy, weights.size, unpack, weights.buffer.name), weights.shape)


def _as_float32(emitter: Emitter, x: View) -> View:
    return x if x.dtype is DType.FLOAT32 else emitter.compute(DType.FLOAT32, x.shape, lambda *at: x[at].cast(Type.F32))


def _dequantized(emitter: Emitter, description: Weights, weights: View) -> View:
    if weights.dtype is DType.FLOAT32:
        return weights
    if weights.is_constant:
        return _derived(weights, DType.FLOAT32, description.dequantized)
    if weights.type.is_float:
        return _as_float32(emitter, weights)
    quantization = description.quantization

    def element(*at: Expr) -> Expr:
        block = ir.ravel(at, weights.shape) // quantization.block_size
        centred = weights[at] - ir.per_channel(quantization.zero_points, block, Type.I32)
        return centred.cast(Type.F32) * ir.per_channel(quantization.scales, block, Type.F32)

    return emitter.compute(DType.FLOAT32, weights.shape, element)
