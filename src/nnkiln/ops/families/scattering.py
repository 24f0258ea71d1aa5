"""Operators that write elements at indices that are data. An index out of range, or negative, fails the run."""

import math

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.ops.algebra import summed_in
from nnkiln.ops.families.gathering import flat_indices
from nnkiln.ops.movement import INDICES, NUMBERS, moved, shape_from, single
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_SUMMABLE = (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64, DType.BOOL)


def _scatter_nd_shapes(node: Node) -> Shapes:
    indices, updates, shape = node.input(0), moved(node, 1), shape_from(node, 2)
    node.require_type(indices, *INDICES)
    node.require(indices.rank and indices.shape[-1] <= len(shape), f"{indices} cannot index the shape {list(shape)}")
    fitting = [*indices.shape[:-1], *shape[indices.shape[-1] :]]
    node.require(list(updates.shape) == fitting, f"{updates} must have the shape {fitting}")
    node.require(math.prod(shape) or not updates.size, "the output is empty, so every index is out of range")
    return [shape]


@define("SCATTER_ND", _scatter_nd_shapes, types=_SUMMABLE, inputs=3, typed_input=1)
def _scatter_nd(node: Node, indices: Array, updates: Array, _: Array) -> Array:
    """Updates of the same element are added up."""
    result = np.zeros(node.output.shape, summed_in(updates))
    if updates.size:
        extents = result.shape[: indices.shape[-1]]
        rows = flat_indices(node, indices, extents)
        np.add.at(result.reshape(math.prod(extents), -1), rows, updates.reshape(rows.size, -1))
    return result


def point_list_shape(node: Node) -> Shape:
    """SPARSE_TO_DENSE's indices as [points, coordinates]. With fewer axes they are points on a line."""
    return (*node.input(0).shape, 1, 1)[:2]


def _sparse_to_dense_shapes(node: Node) -> Shapes:
    indices, values, shape = node.input(0), moved(node, 2), shape_from(node, 1)
    node.require_type(indices, *INDICES)
    node.require_rank(indices, 0, 1, 2)
    single(node, 3, values.dtype)
    points, coordinates = point_list_shape(node)
    node.require(coordinates == len(shape), f"{indices} cannot index the shape {list(shape)}")
    node.require(values.shape in ((), (points,)), f"{values} must be a scalar or have {points} element(s)")
    node.require(math.prod(shape) or not points, "the output is empty, so every index is out of range")
    return [shape]


@define("SPARSE_TO_DENSE", _sparse_to_dense_shapes, types=NUMBERS, inputs=4, typed_input=2)
def _sparse_to_dense(node: Node, indices: Array, _: Array, values: Array, default: Array) -> Array:
    """The last value for an element wins."""
    result = np.full(node.output.shape, default.reshape(()))
    result.put(flat_indices(node, indices.reshape(point_list_shape(node)), result.shape), values)
    return result
