"""Convolutions. Each reference is a sum over the filter's taps of one matrix product."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from nnkiln.graph import Array, DType, Tensor
from nnkiln.ops.formula import FLOATS
from nnkiln.ops.fused_activation import NO_ACTIVATION
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.products import matmul
from nnkiln.ops.numerics.rescale import Rounding
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.weighted import (
    ACTIVATION_TYPES,
    Arithmetic,
    Weights,
    check_bias_scale,
    fixed_arithmetic,
    float_arithmetic,
    sums_are_wide,
)
from nnkiln.ops.windows import Slide, contacts, slides, stepped_shape

OPTIONS_2D = {
    **NO_ACTIVATION,
    "padding": "SAME",
    "stride_h": 1,
    "stride_w": 1,
    "dilation_h_factor": 1,
    "dilation_w_factor": 1,
}
OPTIONS_3D = {**OPTIONS_2D, "stride_d": 1, "dilation_d_factor": 1}
_NOTE = "weights also in int4, or quantised under float input"


def quantized_convolution(node: Node, x: Tensor, weights: Weights, bias: Tensor | None) -> Arithmetic:
    node.require_type(node.output, x.dtype)
    wide = sums_are_wide(node, x, bias) or weights.tensor.dtype is DType.INT16
    arithmetic = fixed_arithmetic(node, x, weights, bias, Rounding.Q15 if wide else Rounding.TWICE, wide)
    if x.dtype is DType.UINT8:
        check_bias_scale(node, x, weights.tensor, bias)
    return arithmetic


def convolution_arithmetic(node: Node) -> Arithmetic:
    """Of CONV_2D and DEPTHWISE_CONV_2D."""
    x, bias = node.input(0), node.optional(2)
    is_depthwise = node.name == "DEPTHWISE_CONV_2D"
    weights = Weights(node.input(1), 3 if is_depthwise else 0)
    if x.dtype.is_integer:
        return quantized_convolution(node, x, weights, bias)
    # LiteRT has a symmetric kernel only for the plainest case.
    scales = weights.quantization.scales
    is_plain = not is_depthwise and x.shape[3] == weights.tensor.shape[3] and bool((scales == scales[0]).all())
    return float_arithmetic(node, x, weights, bias, asymmetric=not is_plain, row_rank=3)


def convolution_window(node: Node) -> tuple[Slide, ...]:
    node.require_rank(node.input(0), 4)
    node.require_rank(node.input(1), 4)
    return slides(node, node.input(0).shape[1:3], node.input(1).shape[1:3])


def _convolve(window: Sequence[Slide], x: Array, weights: Array) -> Array:
    """`weights` is [output channels, *taps, input channels / groups]."""
    channels, depth = weights.shape[0], weights.shape[-1]
    groups = x.shape[-1] // depth
    sums = np.zeros(stepped_shape(x.shape[0], window, channels), x.dtype)
    for tap, steps, pixels in contacts(window) if sums.size else ():
        rows = x[pixels].reshape(-1, groups, depth).transpose(1, 0, 2)
        matrices = np.ascontiguousarray(np.moveaxis(weights, 0, -2)[tap]).reshape(groups, -1, depth).transpose(0, 2, 1)
        sums[steps] += matmul(rows, matrices).transpose(1, 0, 2).reshape(sums[steps].shape)
    return sums


def _conv_shape(node: Node) -> Shapes:
    window, x, weights = convolution_window(node), node.input(0), node.input(1)
    channels, depth, given = weights.shape[0], weights.shape[3], int(x.shape[3])
    fits = depth and given and given % depth == 0 and channels % (given // depth) == 0
    node.require(fits, f"the channels of {x} do not divide into groups for the filter {weights}")
    convolution_arithmetic(node)
    return [stepped_shape(x.shape[0], window, channels)]


@define(
    "CONV_2D", _conv_shape, types=ACTIVATION_TYPES, inputs=(2, 3), defaults=OPTIONS_2D, note=f"grouped too; {_NOTE}"
)
def _conv_2d(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    return convolution_arithmetic(node).apply(partial(_convolve, convolution_window(node)), x, weights, bias)


def _depthwise_shape(node: Node) -> Shapes:
    """The depth multiplier follows from the shapes. LiteRT ignores the option too, which old files get wrong."""
    window, x, weights = convolution_window(node), node.input(0), node.input(1)
    fits = weights.shape[0] == 1 and x.shape[3] and weights.shape[3] % int(x.shape[3]) == 0
    node.require(fits, f"the filter {weights} must be [1, height, width, a multiple of the channels of {x}]")
    convolution_arithmetic(node)
    return [stepped_shape(x.shape[0], window, weights.shape[3])]


@define("DEPTHWISE_CONV_2D", _depthwise_shape, types=ACTIVATION_TYPES, inputs=(2, 3), defaults=OPTIONS_2D, note=_NOTE)
def _depthwise_conv_2d(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    def product(x: Array, weights: Array) -> Array:
        sums = np.zeros(node.output.shape, x.dtype)
        for tap, steps, pixels in contacts(convolution_window(node)):
            sums[steps] += np.repeat(x[pixels], weights.shape[3] // x.shape[3], axis=3) * weights[(0, *tap)]
        return sums

    return convolution_arithmetic(node).apply(product, x, weights, bias)


def volume_arithmetic(node: Node) -> Arithmetic:
    return float_arithmetic(node, node.input(0), Weights(node.input(1), 4), node.optional(2))


def volume_window(node: Node) -> tuple[Slide, ...]:
    node.require_rank(node.input(0), 5)
    node.require_rank(node.input(1), 5)
    return slides(node, node.input(0).shape[1:4], node.input(1).shape[:3])


def _conv_3d_shape(node: Node) -> Shapes:
    window, x, weights = volume_window(node), node.input(0), node.input(1)
    node.require(0 < x.shape[4] == weights.shape[3], f"the filter {weights} does not take the channels of {x}")
    volume_arithmetic(node)
    return [stepped_shape(x.shape[0], window, weights.shape[4])]


@define("CONV_3D", _conv_3d_shape, types=FLOATS, inputs=(2, 3), defaults=OPTIONS_3D)
def _conv_3d(node: Node, x: Array, weights: Array, bias: Array | None = None) -> Array:
    window = volume_window(node)
    return volume_arithmetic(node).apply(lambda x, w: _convolve(window, x, np.moveaxis(w, 4, 0)), x, weights, bias)
