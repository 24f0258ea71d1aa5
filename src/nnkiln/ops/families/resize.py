"""Resizing images. Where each output row and column comes from is a table, which compiled code shares."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen
from nnkiln.ops.node import Node
from nnkiln.ops.numerics.rescale import round_half_away, rounding_right_shift
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.weighted import ACTIVATION_TYPES

FRACTION_BITS = 10  # of positions, where bilinear resizing is in fixed point
_OPTIONS = {"align_corners": False, "half_pixel_centers": False}
_HALF = np.float32(0.5)


@frozen(eq=False)
class Blend:
    """Along one axis, each output is input[lower] × lower_share + input[upper] × upper_share."""

    lower: Array
    upper: Array
    lower_share: Array
    upper_share: Array


def is_fixed_point(dtype: DType) -> bool:
    """LiteRT blends uint8 in floats, and the other integers in fixed point."""
    return dtype.is_integer and dtype is not DType.UINT8


def ratio(node: Node, axis: int) -> tuple[int, int]:
    """So many input pixels span so many output pixels."""
    pixels, count = node.input(0).shape[axis], node.output.shape[axis]
    return (pixels - 1, count - 1) if node.options["align_corners"] and count > 1 else (pixels, count)


def _positions(node: Node, axis: int) -> Array:
    pixels, count = ratio(node, axis)
    outputs = np.arange(node.output.shape[axis], dtype=np.float32) + _HALF * node.options["half_pixel_centers"]
    return np.asarray(outputs * (np.float32(pixels) / np.float32(count)), np.float32)


def nearest(node: Node, axis: int) -> Array:
    positions = _positions(node, axis)
    rounded = round_half_away(positions) if node.options["align_corners"] else np.floor(positions)
    return np.minimum(rounded.astype(np.int32), node.input(0).shape[axis] - 1, dtype=np.int32)


def blend(node: Node, axis: int) -> Blend:
    last, centred = node.input(0).shape[axis] - 1, node.options["half_pixel_centers"]
    if is_fixed_point(node.output.dtype):
        one, (pixels, count) = 1 << FRACTION_BITS, ratio(node, axis)
        step = (one * pixels + count // 2) // count
        positions = np.arange(node.output.shape[axis]) * step + (step // 2 - one // 2 if centred else 0)
        whole, share = np.divmod(positions.clip(0, last * one), one)
        return Blend(*(table.astype(np.int32) for table in (whole, whole + (share > 0), one - share, share)))
    positions = _positions(node, axis) - _HALF * centred
    lower, upper = np.floor(positions).clip(0, last), np.ceil(positions).clip(0, last)
    share = np.asarray(positions - lower, np.float32)
    return Blend(lower.astype(np.int32), upper.astype(np.int32), 1 - share, share)


def _shape(node: Node) -> Shapes:
    x, size = node.input(0), node.input(1)
    node.require_rank(x, 4)
    node.require_type(node.output, x.dtype)
    node.require_type(size, DType.INT32)
    node.require(size.shape == (2,), f"the size {size} must be a height and a width")
    node.require(x.shape[1] and x.shape[2], f"{x} has no pixels to resize")
    height, width = node.value(1).tolist()
    node.require(height > 0 and width > 0, f"the size {height}×{width} in {size} must be positive")
    return [(x.shape[0], height, width, x.shape[3])]


def _bilinear_shape(node: Node) -> Shapes:
    node.require(not all(node.options[name] for name in _OPTIONS), "align_corners rules out half_pixel_centers")
    return _shape(node)


def _half_resized_bytes(node: Node) -> int:
    """One axis is resized before the other."""
    (batch, height, width, channels), (_, rows, columns, _) = node.input(0).shape, node.output.shape
    return batch * channels * (height * columns * 4 if "NEAREST" in node.name else rows * width * 24)


_TYPES = (*ACTIVATION_TYPES, DType.UINT16)


@define(
    "RESIZE_NEAREST_NEIGHBOR",
    _shape,
    types=(*_TYPES, DType.INT32),
    inputs=2,
    defaults=_OPTIONS,
    workspace=_half_resized_bytes,
)
def _resize_nearest_neighbor(node: Node, x: Array, size: Array) -> Array:
    return x.take(nearest(node, 2), 2).take(nearest(node, 1), 1)


@define("RESIZE_BILINEAR", _bilinear_shape, types=_TYPES, inputs=2, defaults=_OPTIONS, workspace=_half_resized_bytes)
def _resize_bilinear(node: Node, x: Array, size: Array) -> Array:
    rows, columns, dtype = blend(node, 1), blend(node, 2), node.output.dtype
    x = x.astype(np.int64 if is_fixed_point(dtype) else np.promote_types(x.dtype, np.float32))
    above = x[:, rows.lower] * rows.lower_share[:, None, None]
    below = x[:, rows.upper] * rows.upper_share[:, None, None]
    total: Array = (  # for uint8, this order decides the last bit
        above[:, :, columns.lower] * columns.lower_share[:, None]
        + below[:, :, columns.lower] * columns.lower_share[:, None]
        + above[:, :, columns.upper] * columns.upper_share[:, None]
        + below[:, :, columns.upper] * columns.upper_share[:, None]
    )
    if is_fixed_point(dtype):
        return rounding_right_shift(total, 2 * FRACTION_BITS)
    return total + _HALF if dtype is DType.UINT8 else total
