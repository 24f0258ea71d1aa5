"""Running sums, and reductions of the rows that share a segment number."""

from typing import Any

import numpy as np

from nnkiln.graph import Array
from nnkiln.ops.algebra import summed_in
from nnkiln.ops.formula import FLOATS, WIDE
from nnkiln.ops.movement import integer
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_TYPES = (*FLOATS, *WIDE)
SEGMENT_OUT_OF_RANGE = "a segment number is not below the count of segments"


def cumsum_axis(node: Node) -> int:
    return node.axis(integer(node, 1), node.input(0).rank)


def _cumsum_shape(node: Node) -> Shapes:
    node.require_type(node.output, node.input(0).dtype)
    cumsum_axis(node)
    return [node.input(0).shape]


@define("CUMSUM", _cumsum_shape, types=_TYPES, inputs=2, defaults={"exclusive": False, "reverse": False})
def _cumsum(node: Node, x: Array, _: Array) -> Array:
    axis, direction = cumsum_axis(node), -1 if node.options["reverse"] else 1
    sums = np.cumsum(np.moveaxis(x, axis, 0)[::direction], 0, summed_in(x))
    if node.options["exclusive"]:
        sums = np.concatenate([np.zeros_like(sums[:1]), sums[:-1]])
    return np.moveaxis(sums[::direction], 0, axis)


def _segments_shape(node: Node) -> Shapes:
    data, segments = node.input(0), node.input(1)
    node.require_type(node.output, data.dtype)
    node.require_type(segments, *WIDE)
    node.require(segments.shape == data.shape[: segments.rank], f"the shape of {data} must start with {segments}'s")
    if node.name == "SEGMENT_SUM":
        node.require_rank(segments, 1)
        numbers = node.value(1).astype(np.int64)
        node.require((np.diff(numbers, prepend=0) >= 0).all(), "segment numbers must be sorted and not negative")
        count = int(numbers.max(initial=-1)) + 1
    else:
        count = integer(node, 2)
        node.require(count >= 0, "the count of segments is negative")
    return [(count, *data.shape[segments.rank :])]


def empty_segment(node: Node) -> float:
    """The value of a segment that has no rows."""
    least, greatest = node.output.dtype.finite_limits
    return {"SUM": 0, "PROD": 1, "MAX": least, "MIN": greatest}[node.name.rpartition("_")[2]]


@define("SEGMENT_SUM", _segments_shape, types=_TYPES, inputs=2)
@define("UNSORTED_SEGMENT_SUM", _segments_shape, types=_TYPES, inputs=3)
@define("UNSORTED_SEGMENT_PROD", _segments_shape, types=_TYPES, inputs=3)
@define("UNSORTED_SEGMENT_MAX", _segments_shape, types=_TYPES, inputs=3)
@define("UNSORTED_SEGMENT_MIN", _segments_shape, types=_TYPES, inputs=3)
def _reduce_segments(node: Node, data: Array, segments: Array, _: Array | None = None) -> Array:
    """Rows with a negative number are dropped. The extremes ignore NaN."""
    result = np.full(
        node.output.shape, empty_segment(node), summed_in(data) if node.name.endswith("SUM") else data.dtype
    )
    if result.size and (segments >= len(result)).any():
        node.fail(SEGMENT_OUT_OF_RANGE)
    combine: Any = {"SUM": np.add, "PROD": np.multiply, "MAX": np.fmax, "MIN": np.fmin}[node.name.rpartition("_")[2]]
    if result.size:
        combine.at(result, segments[segments >= 0], data[segments >= 0])
    return result
