"""Operators that make a tensor by a simple pattern."""

import math

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.graph.sizes import whole
from nnkiln.ops.movement import (
    INDICES,
    MOVABLE,
    NUMBERS,
    integer,
    moved,
    moved_unscaled,
    require_zero,
    shape_from,
    single,
    stored_zero,
)
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def _fill_shapes(node: Node) -> Shapes:
    single(node, 1, moved_unscaled(node, 1).dtype)
    return [shape_from(node, 0)]


@define("FILL", _fill_shapes, types=MOVABLE, inputs=2, typed_input=1)
def _fill(node: Node, _: Array, value: Array) -> Array:
    return np.broadcast_to(value.reshape(()), node.output.shape)


def _zeros_like_shapes(node: Node) -> Shapes:
    require_zero(node)
    return [moved(node).shape]


@define("ZEROS_LIKE", _zeros_like_shapes, types=NUMBERS)
def _zeros_like(node: Node, x: Array) -> Array:
    return np.full(x.shape, stored_zero(node.output)).astype(x.dtype)


def _range_shapes(node: Node) -> Shapes:
    dtype = moved(node).dtype
    for position in range(3):
        single(node, position, dtype)
    start, limit, delta = (node.value(position).reshape(())[()] for position in range(3))
    leads_there = start <= limit if delta > 0 else delta < 0 and start >= limit
    node.require(leads_there, f"steps of {delta} do not lead from {start} to {limit}")
    if dtype.is_integer:
        return [(-((whole(start) - whole(limit)) // int(delta)),)]
    with np.errstate(all="ignore"):
        steps = abs((limit - start) / delta)
    node.require(np.isfinite(steps), f"steps of {delta} from {start} to {limit} never end")
    return [(math.ceil(steps),)]


@define("RANGE", _range_shapes, types=[DType.INT32, DType.INT64, DType.FLOAT32], inputs=3)
def _range(node: Node, *_: Array) -> Array:
    return range_elements(node)


def range_elements(node: Node) -> Array:
    """Each element is the one before plus the step, so a float range gathers rounding errors as LiteRT's does."""
    terms = np.full(node.output.shape, node.value(2).item(), node.output.dtype.numpy)
    terms[:1] = node.value(0).item()
    return np.cumsum(terms, dtype=terms.dtype)


def one_hot_axis(node: Node) -> int:
    return node.axis(node.options["axis"], node.input(0).rank + 1)


def _one_hot_shapes(node: Node) -> Shapes:
    indices, axis = node.input(0), one_hot_axis(node)
    node.require_type(indices, *INDICES)
    for position in (2, 3):
        single(node, position, moved(node, position).dtype)
    depth = integer(node, 1)
    node.require(depth >= 0, f"the depth {depth} is negative")
    return [(*indices.shape[:axis], depth, *indices.shape[axis:])]


@define("ONE_HOT", _one_hot_shapes, types=NUMBERS, inputs=4, typed_input=2, defaults={"axis": 0})
def _one_hot(node: Node, indices: Array, depth: Array, on: Array, off: Array) -> Array:
    """An index out of range switches nothing on. LiteRT looks at the low 32 bits alone."""
    if not node.output.size:
        return np.empty(node.output.shape, on.dtype)
    hot = indices.astype(np.int32)[..., None] == np.arange(depth.item())
    return np.moveaxis(np.where(hot, on.reshape(()), off.reshape(())), -1, one_hot_axis(node))


def _matrix_diag_shapes(node: Node) -> Shapes:
    diagonal = moved(node)
    node.require(diagonal.rank, f"{diagonal} must have at least one axis")
    return [(*diagonal.shape, diagonal.shape[-1])]


@define("MATRIX_DIAG", _matrix_diag_shapes, types=NUMBERS)
def _matrix_diag(node: Node, diagonal: Array) -> Array:
    """The rest is a stored zero, whatever the zero point."""
    return _matrix_set_diag(node, np.zeros(node.output.shape, diagonal.dtype), diagonal)


def _matrix_set_diag_shapes(node: Node) -> Shapes:
    matrices, diagonal = moved(node), moved(node, 1)
    node.require(matrices.rank >= 2, f"{matrices} must have at least two axes")
    fitting = [*matrices.shape[:-2], min(matrices.shape[-2:])]
    node.require(list(diagonal.shape) == fitting, f"{diagonal} must have the shape {fitting}")
    return [matrices.shape]


@define("MATRIX_SET_DIAG", _matrix_set_diag_shapes, types=NUMBERS, inputs=2)
def _matrix_set_diag(node: Node, matrices: Array, diagonal: Array) -> Array:
    result, at = matrices.copy(), np.arange(diagonal.shape[-1])
    result[..., at, at] = diagonal
    return result
