"""Transposed convolutions: each input pixel adds a copy of the filter to the output.

That is a convolution run backwards, so a `Slide` describes it with the output as its pixels and the input as its steps.
"""

from dataclasses import replace

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.graph.sizes import larger
from nnkiln.ops.custom_options import with_struct_options
from nnkiln.ops.families.convolution import OPTIONS_3D, quantized_convolution
from nnkiln.ops.formula import FLOATS
from nnkiln.ops.fused_activation import NO_ACTIVATION
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.products import matmul
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.weighted import ACTIVATION_TYPES, Arithmetic, Weights, float_arithmetic
from nnkiln.ops.windows import Slide, contacts, slides, stepped_shape

WITH_BIAS = f"{CUSTOM_PREFIX}Convolution2DTransposeBias"


@frozen
class Transposed:
    """A checked operator of this family."""

    positions: tuple[int, int, int]  # of the input, the weights and the bias
    weight_axes: Shape  # that put the weights in the order [output channels, *taps, input channels]
    window: tuple[Slide, ...]
    arithmetic: Arithmetic


def transposed(node: Node) -> Transposed:
    positions = (0, 1, 2) if node.name == WITH_BIAS else (2, 1, 3)
    axes = (3, 0, 1, 2, 4) if node.name == "CONV_3D_TRANSPOSE" else (0, 1, 2, 3)
    x, weights, bias = node.input(positions[0]), Weights(node.input(1), axes[0]), node.optional(positions[2])
    node.require_rank(x, len(axes))
    node.require_rank(weights.tensor, len(axes))
    *taps, depth = (weights.tensor.shape[axis] for axis in axes[1:])
    node.require(x.shape[-1] == depth, f"the filter {weights.tensor} does not take the channels of {x}")
    if x.dtype.is_integer:
        arithmetic = quantized_convolution(node, x, weights, bias)
    else:
        arithmetic = float_arithmetic(node, x, weights, bias, asymmetric=True, row_rank=x.rank - 1)
    if node.name == WITH_BIAS:
        window = _implied_window(with_struct_options(node, "padding", "stride_w", "stride_h"), taps)
    else:
        window = _given_window(node, taps, weights.channels)
    return Transposed(positions, axes, window, arithmetic)


def _given_window(node: Node, taps: list[int], channels: int) -> tuple[Slide, ...]:
    source, x = node.input(0), node.input(2)
    node.require_type(source, DType.INT32)
    node.require(source.shape == (x.rank,), f"the output shape {source} must have {x.rank} elements")
    shape = node.value(0).tolist()
    problem = f"the output shape {shape} in {source} does not suit {x} and the filter {node.input(1)}"
    node.require(all(size >= 0 for size in shape) and shape[-1] == channels, problem)
    window = slides(node, shape[1:-1], taps)
    # As on LiteRT's default path the batch is the input's, so a model saved for one image takes several.
    node.require(stepped_shape(x.shape[0], window, x.shape[-1]) == x.shape, problem)
    return window


def _implied_window(node: Node, taps: list[int]) -> tuple[Slide, ...]:
    """MediaPipe trims as many pixels from the full output as SAME padding would add to the input."""
    window = []
    for forward in slides(replace(node, options={**node.options, "padding": "SAME"}), node.input(0).shape[1:3], taps):
        steps, stride, padding = forward.pixels, forward.stride, node.options["padding"]
        node.require(padding in ("SAME", "VALID"), f"the padding {padding} is neither SAME nor VALID")
        trimmed = larger(forward.taps - (steps - 1) % stride - 1, 0) if padding == "SAME" else 0
        pixels = max(stride * (steps - 1) + forward.taps - trimmed, 0)
        window.append(Slide(pixels, steps, forward.taps, stride, padding=trimmed // 2))
    return tuple(window)


def _shape(node: Node) -> Shapes:
    layer = transposed(node)
    batch = node.input(layer.positions[0]).shape[0]
    return [(batch, *(axis.pixels for axis in layer.window), layer.arithmetic.weights.channels)]


_OPTIONS_2D = {**NO_ACTIVATION, "padding": "SAME", "stride_h": 1, "stride_w": 1}


@define("TRANSPOSE_CONV", _shape, types=ACTIVATION_TYPES, inputs=(3, 4), typed_input=2, defaults=_OPTIONS_2D)
@define("CONV_3D_TRANSPOSE", _shape, types=FLOATS, inputs=(3, 4), typed_input=2, defaults=OPTIONS_3D)
@define(WITH_BIAS, _shape, types=[DType.FLOAT32], inputs=3, note="MediaPipe's")
def _transposed_convolution(node: Node, *arrays: Array) -> Array:
    layer = transposed(node)

    def product(x: Array, weights: Array) -> Array:
        by_tap = np.moveaxis(weights.transpose(layer.weight_axes), 0, -1)
        sums = np.zeros(node.output.shape, x.dtype)
        for tap, steps, pixels in contacts(layer.window):
            sums[pixels] += matmul(x[steps], by_tap[tap])
        return sums

    x, weights, *bias = (arrays[position] for position in layer.positions if position < len(arrays))
    return layer.arithmetic.apply(product, x, weights, bias[0] if bias else None)
