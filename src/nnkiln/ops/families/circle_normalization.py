"""Circle's INSTANCE_NORM and RMS_NORM: y = gamma × (x − mean) / √(variance + epsilon) + beta.

RMS_NORM takes the mean for zero, and only older files give it a beta. No Circle runtime computes either on quantised
data, so that is ours to define: exact integer sums, then the formula in float64, which every target rounds alike.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnkiln.graph import DType, Shape
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import NARROW, formula, operands_of
from nnkiln.ops.fused_activation import NO_ACTIVATION, activation_range
from nnkiln.ops.node import Node
from nnkiln.ops.registry import MANY


def _axes(node: Node) -> tuple[Shape, int]:
    """The axes that the statistics are taken over, and the one that gamma and beta run along."""
    x = node.input(0)
    if node.name == "RMS_NORM":
        node.axis(-1, x.rank)
        return (-1,), -1
    node.require_rank(x, 3, 4)
    return ((-2, -3), -1) if x.rank == 4 else ((-1,), -2)  # NHWC, but NCL


def _check(node: Node) -> None:
    x, *parameters = operands_of(node)
    channels, epsilon = x.shape[_axes(node)[1]], node.options["epsilon"]
    counts = (1, 2) if node.name == "RMS_NORM" else (2,)
    node.require(len(parameters) in counts, "its inputs must be the data, gamma and beta")
    node.require_type(node.output, x.dtype)
    node.require(0 <= epsilon < math.inf, f"epsilon is {epsilon}")
    if x.dtype.is_integer:
        node.require_quantized(x, node.output)
        node.require(epsilon > 0, "epsilon must be positive for quantised data")
    for parameter in parameters:
        is_vector = parameter.size in (1, channels) and parameter.size == max(parameter.shape, default=1)
        node.require(is_vector, f"{parameter} must have one element, or one for each of {channels} channel(s)")
        node.require_type(parameter, *([DType.FLOAT32] if x.dtype.is_float else [*NARROW, DType.INT32, DType.INT64]))
        if x.dtype.is_integer:
            quantization = parameter.quantization
            is_usable = quantization and not quantization.block_size and np.isfinite(quantization.scales).all()
            node.require(is_usable, f"{parameter} needs a finite scale, or one for each channel")


def _along_channels(node: Node, size: int) -> Shape:
    return (size, *[1] * (-1 - _axes(node)[1]))


def _operand_shapes(node: Node) -> Sequence[Shape]:
    x, *parameters = operands_of(node)
    return [x.shape, *(_along_channels(node, parameter.size) for parameter in parameters)]


def _mean(m: Algebra, x: Number, dtype: DType) -> Number:
    """One axis at a time, so that the rows of an image are shared among threads."""
    axes = _axes(m.node)[0]
    for axis in axes:
        x = m.keep(m.reduce("sum", x, [axis]))
    return m.cast(x, dtype) / max(math.prod(m.node.input(0).shape[axis] for axis in axes), 1)


def _real(m: Algebra, position: int, stored: Number) -> Number:
    quantization = m.node.input(position).quantization
    assert quantization is not None
    shape = _along_channels(m.node, quantization.scales.size)
    scales, zero_points = (v.astype(np.float64).reshape(shape) for v in (quantization.scales, quantization.zero_points))
    return (m.cast(stored, DType.FLOAT64) - m.constant(zero_points)) * m.constant(scales)


def _normalize(node: Node, m: Algebra, x: Number, *parameters: Number) -> Number:
    output, epsilon, is_centred = node.output, node.options["epsilon"], node.name == "INSTANCE_NORM"
    if output.dtype.is_float:
        # The variance is taken about the mean: a difference of squares would cancel in float32.
        x = x - m.keep(_mean(m, x, DType.FLOAT32)) if is_centred else x
        normal = x * m.keep(1 / m.sqrt(_mean(m, x * x, DType.FLOAT32) + epsilon))
    else:
        steps, scale = x - node.input(0).zero_point, node.input(0).scale
        wide = m.cast(steps, DType.INT64)
        mean = m.keep(_mean(m, wide, DType.FLOAT64)) if is_centred else 0.0
        variance = m.maximum(_mean(m, wide * wide, DType.FLOAT64) - mean * mean, 0.0) * (scale * scale)
        normal = (m.cast(steps, DType.FLOAT64) - mean) * m.keep(scale / m.sqrt(variance + epsilon))
        parameters = tuple(_real(m, position, stored) for position, stored in enumerate(parameters, 1))
    y = sum(parameters[1:], normal * parameters[0])
    if output.dtype.is_integer:
        y = m.round_half_away(y / output.scale) + output.zero_point
    return m.cast(m.clamp(y, *activation_range(node)), output.dtype)


for _name in ("INSTANCE_NORM", "RMS_NORM"):
    formula(
        _name,
        types=[DType.FLOAT32, *NARROW],
        operands=MANY,
        check_types=_check,
        operand_shapes=_operand_shapes,
        defaults={"epsilon": 0.0, **NO_ACTIVATION},
    )(_normalize)
