"""What formulas over quantised tensors share: zero points, checked factors, and functions held as tables."""

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import NARROW
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.rescale import Rescale, Rounding, round_half_away

RealFunction: TypeAlias = Callable[[Algebra, Number], Number]

_SEGMENTS = 512  # of a 16-bit table, each of 128 codes


def is_quantized(*tensors: Tensor) -> bool:
    return any(tensor.dtype in NARROW and tensor.quantization is not None for tensor in tensors)


def scale_of(node: Node, tensor: Tensor) -> float:
    node.require_quantized(tensor)
    return tensor.scale


def scale_ratio(node: Node) -> float:
    """How many of the output's steps one of the first input's is."""
    return scale_of(node, node.input(0)) / scale_of(node, node.output)


def factor_of(node: Node, factor: float, rounding: Rounding = Rounding.TWICE) -> Rescale:
    node.require(0 <= factor < math.inf, f"its scales ask for a factor of {factor:.3g}")
    return Rescale.of(factor, rounding)


def scaled(m: Algebra, x: Number, factor: float) -> Number:
    """x × factor, as LiteRT's MultiplyByQuantizedMultiplier rounds it."""
    if factor == 1 and m.is_narrow(x):
        return x
    return m.rescale(-x if factor < 0 else x, factor_of(m.node, abs(factor)))


def centred(m: Algebra, x: Number, position: int = 0) -> Number:
    """An input less its zero point."""
    tensor = m.node.input(position)
    m.node.require_quantized(tensor)
    if tensor.dtype is DType.INT32 and tensor.zero_point:
        x = m.cast(x, DType.INT64)
    return x - tensor.zero_point


def reach_of(tensor: Tensor) -> int:
    """No code is farther than this from the zero point."""
    return max(abs(end - tensor.zero_point) for end in tensor.dtype.limits)


def widened(m: Algebra, x: Number, reach: int) -> Number:
    """`x` in a type that holds magnitudes up to `reach`, which a sum or a product of it may come to."""
    return m.cast(x, DType.INT64) if reach > DType.INT32.limits[1] else x


def centred_product(m: Algebra, a: Number, b: Number) -> Number:
    """Of the first two inputs."""
    reach = reach_of(m.node.input(0)) * reach_of(m.node.input(1))
    return widened(m, centred(m, a), reach) * widened(m, centred(m, b, 1), reach)


def stored(m: Algebra, steps: Number, limits: tuple[float, float] | None = None) -> Number:
    """A count of the output's steps as its code, within `limits` or else within its type."""
    output = m.node.output
    m.node.require_quantized(output)
    low, high = (int(limit) - output.zero_point for limit in limits or output.dtype.limits)
    return m.clamp(steps, max(low, DType.INT32.limits[0]), min(high, DType.INT32.limits[1])) + output.zero_point


def rounded(m: Algebra, steps: Number, zero_point: Number, dtype: DType) -> Number:
    """A float count of steps as a code. It saturates, and NaN gives the least code."""
    least, greatest = dtype.limits
    low, high = (m.cast(limit - zero_point, DType.FLOAT32) for limit in (least, greatest))
    return m.cast(m.round_half_away(m.minimum(m.maximum(low, steps), high)), DType.INT32) + zero_point


def require_fixed_output(node: Node, scale: float, zero_point: int) -> None:
    """Converters write the fixed scale only nearly."""
    output = node.output
    node.require(
        abs(scale_of(node, output) / scale - 1) <= 1e-3 and output.zero_point == zero_point,
        f"{output} must have the scale 1/{1 / scale:g} and the zero point {zero_point}",
    )


def require_symmetric(node: Node, *tensors: Tensor) -> None:
    node.require_quantized(*tensors)
    for tensor in tensors:
        node.require(tensor.zero_point == 0, f"{tensor} must have the zero point 0")


def exact_log2(scale: float) -> int | None:
    """The exponent of a scale that is a power of two, to LiteRT's tolerance."""
    exponent = math.log2(scale)
    return round(exponent) if abs(exponent - round(exponent)) < 1e-3 else None


def tabulated(m: Algebra, x: Number, function: RealFunction) -> Number:
    """A function of an 8-bit input's code, which the reference works out beforehand for all 256."""
    least, greatest = m.node.input(0).dtype.limits
    with np.errstate(all="ignore"):
        table = function(Algebra(m.node), np.arange(least, greatest + 1, dtype=np.int32))
    return m.lookup(table.astype(m.node.output.dtype.numpy), x - least)


def applied(m: Algebra, x: Number, function: RealFunction) -> Number:
    """A real function of an input of any type: direct for floats, and by table for quantised data."""
    node = m.node
    source, output = node.input(0), node.output
    if source.dtype.is_float:
        return function(m, x)
    input_scale, output_scale = np.float32(scale_of(node, source)), np.float32(scale_of(node, output))
    if source.dtype is DType.INT16:
        require_symmetric(node, source, output)
        return interpolated(m, x, table16(lambda real: function(Algebra(node), real), input_scale, 0, output_scale))

    def entry(exact: Algebra, code: Array) -> Number:
        real = function(exact, input_scale * exact.cast(code - source.zero_point, DType.FLOAT32))
        return rounded(exact, real * np.reciprocal(output_scale), output.zero_point, output.dtype)

    return tabulated(m, x, entry)


def table16(
    function: Callable[[Array], Array], input_scale: np.floating, input_zero_point: int, output_scale: np.floating
) -> Array:
    """The 513 knots of a piecewise linear int16 function, in the precision of the scales.

    Each knot moves to take half of the error at its segment's middle.
    """
    real = input_scale.dtype.type
    least, greatest = map(real, DType.INT16.limits)
    with np.errstate(all="ignore"):
        first, last = (input_scale * (end - real(input_zero_point)) for end in (least, greatest))
        step = (last - first) / real(_SEGMENTS)
        per_unit = real(65536) / (output_scale * greatest - output_scale * least)
        knots = first + np.arange(_SEGMENTS + 1, dtype=input_scale.dtype) * step
        values = function(knots) * per_unit
        starts = round_half_away(values[:-1])
        middles = round_half_away(function(knots[:-1] + step / real(2)) * per_unit)
        bias = round_half_away((round_half_away((values[1:] + starts) / 2) - middles) / 2)
        end = round_half_away(function(np.array([last])) * per_unit)
        table = np.append(starts - np.where(np.isfinite(bias), bias, 0), end)
    return np.asarray(np.clip(np.nan_to_num(table), least, greatest).astype(np.int16))


def interpolated(m: Algebra, x: Number, knots: Array) -> Number:
    """The function that `table16` made, at an int16. A segment's start and slope share one word, so one read."""
    words = np.stack([knots[:-1], np.diff(knots)], -1).astype("<i2").view("<i4")[:, 0]
    word = m.lookup(words, (x >> 7) + _SEGMENTS // 2)
    return (word + ((word >> 16) * (x & 127) + 64 >> 7) + 32768 & 0xFFFF) - 32768
