"""FULLY_CONNECTED: each row of the input, flattened to the weights' width, times each row of the weights."""

import math
from dataclasses import replace

import numpy as np

from nnkiln.graph import Array, DType, Quantization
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

_OPTIONS = {**NO_ACTIVATION, "weights_format": "DEFAULT", "keep_num_dims": False, "asymmetric_quantize_inputs": False}

# Shuffled weights are int8 values, in tiles of this shape, under the name of uint8 with the zero point 128.
SHUFFLED_TILE = (4, 16)


def is_shuffled(node: Node) -> bool:
    return bool(node.options["weights_format"] != "DEFAULT")


def row_count(node: Node) -> int:
    x, depth = node.input(0), node.input(1).shape[1]
    return x.size // depth if depth else math.prod(x.shape[:-1])


def fully_connected_arithmetic(node: Node) -> Arithmetic:
    x, weights, bias = node.input(0), node.input(1), node.optional(2)
    if not x.dtype.is_integer:
        in_blocks = bool(weights.quantization and weights.quantization.block_size)
        asymmetric = in_blocks or node.options["asymmetric_quantize_inputs"]
        return float_arithmetic(
            node, x, Weights(weights), bias, None if "is_weight_only" in node.options else asymmetric
        )
    node.require_type(node.output, *dict.fromkeys([x.dtype, DType.INT16]))
    rounding, wide = Rounding.FLOAT64, sums_are_wide(node, x, bias)
    if weights.dtype is DType.INT16:
        rounding, wide = Rounding.Q15, True
    elif is_shuffled(node):
        rounding, weights = (
            Rounding.TWICE,
            replace(weights, dtype=DType.INT8, quantization=Quantization.of(weights.scale)),
        )
    elif weights.sparsity and x.dtype is DType.INT8:
        rounding = Rounding.TWICE
    arithmetic = fixed_arithmetic(node, x, Weights(weights), bias, rounding, wide)
    check_bias_scale(node, x, weights, bias)
    return arithmetic


def _shapes(node: Node) -> Shapes:
    x, weights = node.input(0), node.input(1)
    node.require_rank(weights, 2)
    channels, depth = weights.shape
    keeps_axes = node.options["keep_num_dims"]
    fits = x.shape[-1:] == (depth,) or (depth and not keeps_axes and x.size % depth == 0)
    node.require(fits, f"{x} does not divide into rows of {depth} for the weights {weights}")
    if is_shuffled(node):
        _check_shuffled(node)
    fully_connected_arithmetic(node)
    shape = (*x.shape[:-1], channels) if keeps_axes else (row_count(node), channels)
    return [shape, (row_count(node), depth)] if is_shuffled(node) else [shape]


def _check_shuffled(node: Node) -> None:
    x, weights = node.input(0), node.input(1)
    if node.options["weights_format"] != "SHUFFLED4x16INT8":
        node.refuse(f"the weights format {node.options['weights_format']} is unknown")
    node.require_type(node.output, DType.INT16)
    for tensor in (x, weights, *node.outputs[1:]):
        node.require_type(tensor, DType.UINT8)
    node.require_quantized(x, weights)
    node.require(x.zero_point == weights.zero_point == 128, "shuffled weights and their input need the zero point 128")
    node.require(not np.remainder(weights.shape, SHUFFLED_TILE).any(), f"{weights} does not divide into 4×16 tiles")


@define(
    "FULLY_CONNECTED",
    _shapes,
    types=ACTIVATION_TYPES,
    inputs=(2, 3),
    defaults=_OPTIONS,
    note="weights also in int2, int4, uint4, int16, blockwise, sparse, shuffled or GGML form",
)
def _fully_connected(node: Node, x: Array, weights: Array, bias: Array | None = None) -> list[Array]:
    rows, (channels, depth) = row_count(node), weights.shape
    workspace = []
    if is_shuffled(node):
        height, width = SHUFFLED_TILE
        tiles = weights.view(np.int8).reshape(channels // height, depth // width, height, width)
        weights = tiles.transpose(0, 2, 1, 3).reshape(channels, depth)
        workspace = [(x ^ 0x80).reshape(rows, depth // width, width).transpose(1, 0, 2).reshape(rows, depth)]
    result = fully_connected_arithmetic(node).apply(lambda x, w: matmul(x, w.T), x.reshape(rows, depth), weights, bias)
    return [result.reshape(node.output.shape), *workspace]
