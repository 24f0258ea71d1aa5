"""Activation functions as operators of their own."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.algebra import Algebra, Number
from nnkiln.ops.formula import BYTES, FLOATS, NARROW, formula
from nnkiln.ops.fused_activation import activation_range
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.logistic16 import logistic16, tanh16
from nnkiln.ops.numerics.quantized import (
    applied,
    centred,
    centred_product,
    factor_of,
    scale_of,
    scale_ratio,
    scaled,
    stored,
    tabulated,
)
from nnkiln.ops.numerics.rescale import Rescale, Rounding, rounding_right_shift

_TYPES = (*FLOATS, *NARROW)


@formula("RELU", types=_TYPES)
@formula("RELU6", types=_TYPES)
@formula("RELU_N1_TO_1", types=_TYPES)
@formula("RELU_0_TO_1", types=_TYPES)
def _relu(node: Node, m: Algebra, x: Number) -> Number:
    def limits(name: str) -> tuple[float, float]:
        return activation_range(replace(node, options={"fused_activation_function": name}))

    steps = x if node.output.dtype.is_float else scaled(m, centred(m, x), scale_ratio(node))
    low, high = (limits("RELU")[0], limits("RELU_N1_TO_1")[1]) if node.name == "RELU_0_TO_1" else limits(node.name)
    return m.clamp(x, low, high) if node.output.dtype.is_float else stored(m, steps, (low, high))


@formula("LEAKY_RELU", types=_TYPES, defaults={"alpha": 0.0})
def _leaky_relu(node: Node, m: Algebra, x: Number) -> Number:
    alpha = float(np.float32(node.options["alpha"]))
    if node.output.dtype.is_float:
        return m.select(x > 0, x, x * alpha)

    def code(m: Algebra, x: Number) -> Number:
        x, slope = centred(m, x), scale_of(node, node.input(0)) * alpha / scale_of(node, node.output)
        return stored(m, m.select(x >= 0, scaled(m, x, scale_ratio(node)), scaled(m, x, slope)))

    return tabulated(m, x, code) if node.output.dtype in BYTES else code(m, x)


def _prelu_types(node: Node) -> None:
    """Slopes are weights, so with int16 activations they may be int8."""
    dtype = node.input(0).dtype
    node.require_type(node.input(1), dtype, *([DType.INT8] if dtype is DType.INT16 else []))
    node.require_type(node.output, dtype)


@formula("PRELU", types=_TYPES, operands=2, check_types=_prelu_types)
def _prelu(node: Node, m: Algebra, x: Number, alpha: Number) -> Number:
    if node.output.dtype.is_float:
        return m.select(x >= 0, x, x * alpha)
    steps = centred(m, x)
    return stored(m, m.select(steps >= 0, scaled(m, steps, scale_ratio(node)), _sloped(m, x, alpha)))


def _sloped(m: Algebra, x: Number, alpha: Number) -> Number:
    """x × alpha in the output's steps. Circle's quantiser gives each channel's slope a scale of its own."""
    node, slopes = m.node, m.node.input(1)
    source, output, quantization = scale_of(node, node.input(0)), scale_of(node, node.output), slopes.quantization
    if quantization is None or not quantization.per_channel:
        return scaled(m, centred_product(m, x, alpha), source * scale_of(node, slopes) / output)
    node.require(quantization.axis == slopes.rank - 1, f"the scales of {slopes} must lie along its last axis")
    node.require((abs(quantization.zero_points) <= 255).all(), f"a zero point of {slopes} is too large")
    factors = [factor_of(node, source * float(scale) / output).factors for scale in quantization.scales]
    return m.rescale(
        centred(m, x) * (alpha - m.constant(quantization.zero_points.astype(np.int32))), Rescale.of(factors)
    )


@formula("LOGISTIC", types=_TYPES)
def _logistic(node: Node, m: Algebra, x: Number) -> Number:
    return logistic16(m, x) if node.output.dtype is DType.INT16 else applied(m, x, lambda m, x: m.logistic(x))


@formula("TANH", types=_TYPES)
def _tanh(node: Node, m: Algebra, x: Number) -> Number:
    return tanh16(m, x) if node.output.dtype is DType.INT16 else applied(m, x, lambda m, x: m.tanh(x))


@formula("ELU", types=_TYPES)
def _elu(node: Node, m: Algebra, x: Number) -> Number:
    return applied(m, x, lambda m, x: m.select(x < 0, m.expm1(x), x))


@formula("GELU", types=_TYPES, defaults={"approximate": False})
def _gelu(node: Node, m: Algebra, x: Number) -> Number:
    return applied(m, x, lambda m, x: m.gelu(x, bool(node.options["approximate"])))


@formula("HARD_SWISH", types=_TYPES)
def _hard_swish(node: Node, m: Algebra, x: Number) -> Number:
    # Past these scales, LiteRT's 16 bits do not hold the multipliers.
    if node.output.dtype in BYTES and scale_ratio(node) < 128 and node.input(0).scale < 128:
        return tabulated(m, x, _hard_swish_in_16_bits)
    return applied(m, x, lambda m, x: x * m.clamp(m.mul_add(x, 1 / 6, 0.5), 0, 1))


def _hard_swish_in_16_bits(m: Algebra, codes: Array) -> Number:
    """x times a gate in [0, 1], each a 16-bit product of x × 128 and a Q15 multiplier."""
    node = m.node
    fine_scale, output_scale = np.float32(scale_of(node, node.input(0)) / 128), np.float32(scale_of(node, node.output))
    multiplier, shift = factor_of(node, float(fine_scale / output_scale), Rounding.Q15).fixed_point
    gate_multiplier, gate_shift = factor_of(node, float(fine_scale / np.float32(3 / 32768)), Rounding.Q15).fixed_point

    def times(x: Array, q15: Array) -> Array:
        return np.asarray(x * q15 + (1 << 14) >> 15)

    fine = centred(m, codes).astype(np.int64) << 7
    if gate_shift > 0:
        gate = times(np.clip(fine << gate_shift - 1, *DType.INT16.limits), gate_multiplier)
        gate = np.clip(gate * 2, *DType.INT16.limits)
    else:
        gate = rounding_right_shift(times(fine, gate_multiplier), -gate_shift)
    product = m.divide_toward_zero((gate + (1 << 15) >> 1) * times(fine, multiplier), 1 << 15)
    return stored(m, rounding_right_shift(product, -shift))
