"""MediaPipe's max pooling that says where each maximum was, and the unpooling that puts values back there.

A position counts the filter's taps row by row. It is stored as a float, a little above the whole number.
"""

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType
from nnkiln.ops.custom_options import with_struct_options
from nnkiln.ops.families.pooling import lowest, pooled_shape, pooling_window
from nnkiln.ops.fused_activation import activation_range, clamp
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.windows import contacts

POOL = f"{CUSTOM_PREFIX}MaxPoolingWithArgmax2D"
UNPOOL = f"{CUSTOM_PREFIX}MaxUnpooling2D"
POSITION_MARGIN = np.float32(0.1)
_MOST_TAPS = 1 << 20  # float32 must hold each position


def with_pool_options(node: Node) -> Node:
    fields = "padding", "stride_w", "stride_h", "filter_width", "filter_height", "fused_activation_function"
    return with_struct_options(node, *fields)


def filter_size(node: Node) -> tuple[int, int]:
    options = with_pool_options(node).options
    height, width = options["filter_height"], options["filter_width"]
    node.require(min(height, width) > 0 and height * width <= _MOST_TAPS, f"a filter cannot be {height}×{width}")
    return height, width


def _pool_shapes(node: Node) -> Shapes:
    filter_size(node)
    for output in node.outputs:
        node.require_type(output, DType.FLOAT32)
    return [*pooled_shape(with_pool_options(node))] * 2


@define(POOL, _pool_shapes, types=[DType.FLOAT32], note="MediaPipe's")
def _max_pooling_with_argmax(node: Node, x: Array) -> list[Array]:
    node = with_pool_options(node)
    window = pooling_window(node)
    greatest = np.full(node.output.shape, lowest(DType.FLOAT32), np.float32)
    positions = np.zeros_like(greatest)
    for (row, column), steps, pixels in contacts(window):
        wins = x[pixels] > greatest[steps]
        np.copyto(greatest[steps], x[pixels], where=wins)
        np.copyto(positions[steps], row * window[1].taps + column, where=wins)
    return [clamp(greatest, activation_range(node)), positions + POSITION_MARGIN]


def _unpool_shape(node: Node) -> Shapes:
    x, positions, options = node.input(0), node.input(1), with_pool_options(node).options
    node.require_rank(x, 4)
    node.require_type(positions, DType.FLOAT32)
    node.require_type(node.output, DType.FLOAT32)
    node.require(positions.shape == x.shape, f"{positions} must have the shape of {x}")
    height, width = filter_size(node)
    if (options["stride_h"], options["stride_w"]) != (height, width):
        node.refuse(f"the stride must be the filter's size, {height}×{width}")
    return [(x.shape[0], x.shape[1] * height, x.shape[2] * width, x.shape[3])]


@define(UNPOOL, _unpool_shape, types=[DType.FLOAT32], inputs=2, note="MediaPipe's; the stride is the filter's size")
def _max_unpooling(node: Node, x: Array, positions: Array) -> Array:
    """A value whose position is outside the filter is dropped."""
    height, width = filter_size(node)
    taps = np.arange(height * width).reshape(height, 1, width, 1)
    spread = np.s_[:, :, None, :, None]
    return np.where(np.trunc(positions)[spread] == taps, x[spread], 0).reshape(node.output.shape)
