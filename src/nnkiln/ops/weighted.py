"""The arithmetic of operators that sum input × weight, add a bias and clamp, apart from their geometry.

An operator's types select one of three kinds. `Real` computes in floats, `Hybrid` quantises float input on the fly,
and `Fixed` stays in integers. The operator supplies the sum itself, as a function that is linear in both arrays and
puts the output channel last.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Quantization, Tensor
from nnkiln.graph.frozen import frozen
from nnkiln.ops.formula import FLOATS, NARROW
from nnkiln.ops.fused_activation import activation_range, clamp
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.hybrid import quantize_rows
from nnkiln.ops.numerics.rescale import Rescale, Rounding

Product: TypeAlias = Callable[[Array, Array], Array]

ACTIVATION_TYPES = (*FLOATS, *NARROW)
_SIGNED_WEIGHTS = (DType.INT8, DType.INT4, DType.INT2)
_INTEGER_WEIGHTS = (*_SIGNED_WEIGHTS, DType.UINT8, DType.UINT4, DType.INT16)
_DEEPEST_IN_FLOAT32 = 2048  # BLAS may keep one running total, which drifts
_UNSCALED = Quantization.of(1)


@frozen(eq=False)
class Weights:
    """A tensor of weights, and which of its axes is the output channel."""

    tensor: Tensor
    axis: int = 0

    @property
    def channels(self) -> int:
        return self.tensor.shape[self.axis]

    @property
    def depth(self) -> int:
        """No output sums more products than this."""
        return self.tensor.size // max(self.channels, 1)

    @property
    def quantization(self) -> Quantization:
        return (self.tensor.dtype.is_integer and self.tensor.quantization) or _UNSCALED

    def spread(self, values: Array) -> Array:
        """Scales or zero points in a shape that broadcasts to the tensor's."""
        if block_size := self.quantization.block_size:
            return np.repeat(values, block_size).reshape(self.tensor.shape)
        return values.reshape([-1 if axis == self.axis else 1 for axis in range(self.tensor.rank)])

    def centred(self, w: Array, dtype: type[np.number]) -> Array:
        zero_points = self.quantization.zero_points
        return w.astype(dtype) - self.spread(zero_points.astype(dtype)) if zero_points.any() else np.asarray(w, dtype)

    def dequantized(self, w: Array) -> Array:
        centred = self.centred(w, np.float32)
        return centred if self.quantization is _UNSCALED else centred * self.spread(self.quantization.scales)


@frozen(eq=False)
class Real:
    weights: Weights
    limits: tuple[float, float]

    def apply(self, product: Product, x: Array, w: Array, bias: Array | None) -> Array:
        summed_in = np.promote_types(x.dtype, np.float64 if self.weights.depth > _DEEPEST_IN_FLOAT32 else np.float32)
        w = np.asarray(self.weights.dequantized(w), summed_in)
        return clamp(_biased(product(np.asarray(x, summed_in), w), bias), self.limits)


@frozen(eq=False)
class Hybrid:
    weights: Weights  # symmetric; old converters marked them uint8, yet stored int8
    limits: tuple[float, float]
    asymmetric: bool
    row_rank: int = 1  # how many of the input's last axes share a scale

    def apply(self, product: Product, x: Array, w: Array, bias: Array | None) -> Array:
        rows, scales = quantize_rows(x, self.asymmetric, self.row_rank)
        w = w.view(np.int8)
        if self.weights.quantization.block_size:
            return clamp(_biased(product(rows, self.weights.dequantized(w)) * scales, bias), self.limits)
        exact = _exact_type(255 * 128 * self.weights.depth)
        sums = product(np.asarray(rows, exact), w.astype(exact)).astype(np.float32)
        return clamp(_biased(sums * (scales * self.weights.quantization.scales), bias), self.limits)


@frozen(eq=False)
class Fixed:
    weights: Weights
    limits: tuple[float, float]
    input_zero_point: int
    output_zero_point: int
    rescale: Rescale | None
    wide: bool  # the model asks for sums of 64 bits. Others get them too wherever 32 could overflow.

    @staticmethod
    def raw(weights: Weights) -> "Fixed":
        """The int32 sums of the stored values, whatever their scales and zero points."""
        unscaled = Weights(replace(weights.tensor, quantization=None), weights.axis)
        return Fixed(unscaled, DType.INT32.limits, 0, 0, None, wide=False)

    def apply(self, product: Product, x: Array, w: Array, bias: Array | None) -> Array:
        largest = _reach(x, np.array(self.input_zero_point)) * _reach(w, self.weights.quantization.zero_points)
        exact = _exact_type(largest * self.weights.depth)
        sums = product(x.astype(exact) - self.input_zero_point, self.weights.centred(w, exact)).astype(np.int64)
        return self.finish(_biased(sums, bias))

    def finish(self, total: Array) -> Array:
        """From biased sums, with the channel last, to the output's codes."""
        scaled = self.rescale.apply(total) if self.rescale else total
        return clamp(scaled.astype(np.int64) + self.output_zero_point, self.limits)


Arithmetic: TypeAlias = Real | Hybrid | Fixed


def float_arithmetic(
    node: Node, x: Tensor, weights: Weights, bias: Tensor | None, asymmetric: bool | None = None, row_rank: int = 1
) -> Real | Hybrid:
    """Check an operator with float input. With `asymmetric` None, it has no hybrid form: weights are dequantised."""
    node.require_type(node.output, x.dtype)
    _check_bias(node, bias, weights, *FLOATS)
    limits, dtype = activation_range(node), weights.tensor.dtype
    if dtype.numpy in (np.float32, np.float16):
        return Real(weights, limits)
    _check_integer_weights(node, weights)
    is_symmetric = dtype in (*_SIGNED_WEIGHTS, DType.UINT8) and not weights.quantization.zero_points.any()
    if asymmetric is None or x.dtype is not DType.FLOAT32 or not is_symmetric:
        return Real(weights, limits)
    return Hybrid(weights, limits, asymmetric, row_rank)


def fixed_arithmetic(
    node: Node, x: Tensor, weights: Weights, bias: Tensor | None, rounding: Rounding, wide: bool
) -> Fixed:
    """Check an operator with quantised input, whose output's type the caller has checked."""
    output = node.output
    node.require_quantized(x, output)
    _check_integer_weights(node, weights)
    _check_bias(node, bias, weights, *((DType.INT32, DType.INT64) if wide else (DType.INT32,)))
    quantization = weights.quantization
    if quantization.block_size:
        node.refuse(f"{weights.tensor} is quantised in blocks, which needs float input")
    if weights.tensor.dtype is DType.INT16 and x.dtype is not DType.INT16:
        node.refuse(f"{weights.tensor} needs int16 input, not {x}")
    node.require((quantization.scales >= 0).all(), f"{weights.tensor} has a negative scale")
    factors = x.scale * quantization.scales.astype(np.float64) / output.scale
    return Fixed(weights, activation_range(node), x.zero_point, output.zero_point, Rescale(factors, rounding), wide)


def sums_are_wide(node: Node, x: Tensor, bias: Tensor | None) -> bool:
    """Sums over int16 input have 64 bits, unless the bias or, without one, the options say 32."""
    bias_type = bias.dtype if bias else node.options.get("quantized_bias_type")
    return x.dtype is DType.INT16 and bias_type is not DType.INT32


def check_bias_scale(node: Node, x: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    """A bias is added to the sums as it is stored, so it must have their scale, to within LiteRT's margin."""
    if bias and bias.scale and weights.quantization and not weights.quantization.per_channel:
        expected = x.scale * weights.scale
        close = abs(bias.scale - expected) <= 0.02 * node.output.scale or math.isclose(
            bias.scale, expected, rel_tol=1e-6
        )
        node.require(close, f"{bias} has the scale {bias.scale:g}, but input times weights have {expected:g}")


def _check_integer_weights(node: Node, weights: Weights) -> None:
    tensor, quantization = weights.tensor, weights.tensor.quantization
    node.require_type(tensor, *_INTEGER_WEIGHTS)
    if quantization is None or not np.isfinite(quantization.scales).all():
        node.reject(f"{tensor} needs finite scales")
    if quantization.block_size:
        fits = quantization.scales.size * quantization.block_size == tensor.size
        node.require(fits, f"the quantisation blocks of {tensor} do not fit its shape")
    elif quantization.per_channel and (quantization.axis, quantization.scales.size) != (weights.axis, weights.channels):
        node.refuse(f"{tensor} must have one scale, or one for each output channel along axis {weights.axis}")
    least, greatest = tensor.dtype.limits
    zero_points = quantization.zero_points
    node.require(((least <= zero_points) & (zero_points <= greatest)).all(), f"{tensor} has a zero point out of range")


def _check_bias(node: Node, bias: Tensor | None, weights: Weights, *dtypes: DType) -> None:
    if bias is not None:
        node.require_type(bias, *dtypes)
        node.require(bias.size == weights.channels, f"{bias} must have {weights.channels} element(s), one per channel")
        has_offset = bias.dtype.is_integer and bias.quantization and bias.quantization.zero_points.any()
        node.require(not has_offset, f"{bias} must have the zero point 0")


def _biased(sums: Array, bias: Array | None) -> Array:
    return sums if bias is None else sums + bias.reshape(-1)


def _reach(values: Array, zero_points: Array) -> int:
    """No value is farther than this from a zero point."""
    if not values.size:
        return 0
    return max(int(values.max()) - int(zero_points.min()), int(zero_points.max()) - int(values.min()))


def _exact_type(largest_sum: int) -> type[np.number]:
    """The quickest type in which whole numbers up to this size add exactly, in any order. BLAS has only floats."""
    return np.float32 if largest_sum <= 1 << 24 else np.float64 if largest_sum <= 1 << 53 else np.int64
