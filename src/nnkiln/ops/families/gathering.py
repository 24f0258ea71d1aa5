"""Operators that pick elements by indices that are data. An index out of range, or negative, fails the run."""

import math

import numpy as np

from nnkiln.graph import Array
from nnkiln.ops.movement import INDICES, MOVABLE, TABLES, check_indices, moved, row_types
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define


def gather_axes(node: Node) -> tuple[int, int]:
    """The axis that is indexed, and how many leading axes the table and the indices share."""
    table, indices = node.input(0), node.input(1)
    axis, shared = node.axis(node.options["axis"], table.rank), node.options["batch_dims"]
    shared += indices.rank if shared < 0 else 0
    node.require(0 <= shared <= min(axis, indices.rank), f"{indices} cannot have {shared} batch axes at axis {axis}")
    node.require(table.shape[:shared] == indices.shape[:shared], f"{table} and {indices} differ in their batch axes")
    return axis, shared


def _gather_shapes(node: Node) -> Shapes:
    table, indices = node.input(0), node.input(1)
    node.require_type(node.output, *row_types(table))
    node.require_type(indices, *INDICES)
    axis, shared = gather_axes(node)
    shape = (*table.shape[:axis], *indices.shape[shared:], *table.shape[axis + 1 :])
    node.require(table.size or not math.prod(shape), f"{table} is empty, so every index is out of range")
    return [shape]


@define("GATHER", _gather_shapes, types=TABLES, inputs=2, defaults={"axis": 0, "batch_dims": 0})
def _gather(node: Node, table: Array, indices: Array) -> Array:
    if not node.output.size:
        return np.empty(node.output.shape, table.dtype)
    axis, shared = gather_axes(node)
    check_indices(node, indices, table.shape[axis])
    batches = math.prod(table.shape[:shared])
    tables = table.reshape(batches, -1, table.shape[axis], math.prod(table.shape[axis + 1 :]))
    picked = [rows.take(at, axis=1) for rows, at in zip(tables, indices.reshape(batches, -1), strict=True)]
    return np.stack(picked).reshape(node.output.shape)


def _gather_nd_shapes(node: Node) -> Shapes:
    table, indices = moved(node), node.input(1)
    node.require_type(indices, *INDICES)
    node.require(indices.rank and indices.shape[-1] <= table.rank, f"{indices} cannot index {table}")
    shape = (*indices.shape[:-1], *table.shape[indices.shape[-1] :])
    node.require(table.size or not math.prod(shape), f"{table} is empty, so every index is out of range")
    return [shape]


def flat_indices(node: Node, indices: Array, extents: tuple[int, ...]) -> Array:
    """The row-major position of each point, whose coordinates lie along the last axis of `indices`."""
    flat = np.zeros(indices.shape[:-1], np.int64)
    for axis, extent in enumerate(extents):
        check_indices(node, indices[..., axis], extent)
        flat = flat * extent + indices[..., axis]
    return np.reshape(flat, -1)


@define("GATHER_ND", _gather_nd_shapes, types=MOVABLE, inputs=2)
def _gather_nd(node: Node, table: Array, indices: Array) -> Array:
    if not node.output.size:
        return np.empty(node.output.shape, table.dtype)
    extents = table.shape[: indices.shape[-1]]
    return table.reshape(math.prod(extents), -1)[flat_indices(node, indices, extents)].reshape(node.output.shape)
