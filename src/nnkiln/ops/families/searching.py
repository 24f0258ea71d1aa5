"""Operators that rank or find elements."""

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.ops.movement import INDICES, integer
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_ORDERED = (DType.FLOAT32, DType.FLOAT16, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64)
_COUNTED = "The data decides the output's length."


def _require_values_and_indices(node: Node, extent: int) -> None:
    node.require(len(node.outputs) == 2, "it must have two outputs")
    values, indices = node.outputs
    node.require_type(values, node.input(0).dtype)
    node.require_type(indices, *INDICES)
    node.require(extent - 1 <= indices.dtype.limits[1], f"{indices} cannot index an axis of {extent}")


def _top_k_shapes(node: Node) -> Shapes:
    source = node.input(0)
    node.require(source.rank, f"{source} must have at least one axis")
    _require_values_and_indices(node, source.shape[-1])
    count = integer(node, 1)
    node.require(0 <= count <= source.shape[-1], f"the rows of {source} have no top {count}")
    return [(*source.shape[:-1], count)] * 2


@define("TOPK_V2", _top_k_shapes, types=_ORDERED, inputs=2)
def _top_k(node: Node, x: Array, _: Array) -> list[Array]:
    """Of equal elements the earlier comes first. NaN, which LiteRT leaves open, ranks as minus infinity."""
    descending = -np.fmax(x, -np.inf) if x.dtype.kind == "f" else ~x
    indices = np.argsort(descending, kind="stable")[..., : node.output.shape[-1]]
    return [np.take_along_axis(x, indices, -1), indices]


def _unique_shapes(node: Node) -> Shapes:
    source = node.input(0)
    node.require_rank(source, 1)
    _require_values_and_indices(node, source.size)
    return [None, source.shape]


@define("UNIQUE", _unique_shapes, types=_ORDERED, note=_COUNTED, bounds=lambda node: [node.input(0).shape] * 2)
def _unique(node: Node, x: Array) -> list[Array]:
    """The distinct elements in the order of their first appearance, and where each element is among them."""
    _, firsts, ranks = np.unique(x, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return [x[firsts[order]], np.argsort(order)[ranks]]


def _where_shapes(node: Node) -> Shapes:
    node.require_type(node.output, DType.INT64)
    return [None]


@define(
    "WHERE",
    _where_shapes,
    types=(DType.BOOL, *_ORDERED, DType.UINT32),
    note=_COUNTED,
    bounds=lambda node: [(node.input(0).size, node.input(0).rank)],
    workspace=lambda node: 16 * node.input(0).rank * node.input(0).size,
)
def _where(node: Node, condition: Array) -> Array:
    return np.argwhere(condition)


def boundaries(node: Node) -> Array:
    """In the type that they are compared in: C converts an integer to float32 for that."""
    stated = np.array(node.options["boundaries"] or (), np.float32)
    node.require((stated[:-1] <= stated[1:]).all() and not np.isnan(stated).any(), "the boundaries are not in order")
    return stated.astype(np.float64) if node.input(0).dtype is DType.FLOAT64 else stated


def _bucketize_shapes(node: Node) -> Shapes:
    node.require_type(node.output, DType.INT32)
    boundaries(node)
    return [node.input(0).shape]


@define(
    "BUCKETIZE",
    _bucketize_shapes,
    types=[DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64],
    defaults={"boundaries": ()},
)
def _bucketize(node: Node, x: Array) -> Array:
    limits = boundaries(node)
    return np.asarray(np.searchsorted(limits, x.astype(limits.dtype), side="right"))
