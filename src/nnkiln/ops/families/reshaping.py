"""Operators that give the same elements another shape or order of axes, and those that tell a shape."""

import math

import numpy as np

from nnkiln.graph import CUSTOM_PREFIX, Array, DType, Shape
from nnkiln.graph.limits import MAX_RANK
from nnkiln.graph.sizes import is_one
from nnkiln.ops.movement import (
    INDICES,
    MOVABLE,
    NUMBERS,
    index_vector,
    integer,
    integers,
    moved,
    moved_unscaled,
    shape_from,
)
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

TENSORFLOW_BROADCAST = f"{CUSTOM_PREFIX}BroadcastTo"


def _requested_shape(node: Node) -> list[int]:
    """The second input wins if it is a list of integers. Old converters left other things there."""
    given = node.optional(1)
    if given is not None and given.rank == 1 and given.dtype in INDICES:
        node.require(given.size <= MAX_RANK, f"a tensor has at most {MAX_RANK} axes")
        return integers(node, 1)
    sizes = list(node.options["new_shape"] or ())
    if (not sizes or sizes == [0]) and node.input(0).size == 1:
        return [] if sizes == [0] else sizes  # old converters wrote a scalar's shape as [0]
    return sizes or list(node.output.shape)


def _reshape_shapes(node: Node) -> Shapes:
    source, requested = moved(node), _requested_shape(node)
    node.require(all(size >= -1 for size in requested), f"the shape {requested} has a negative size")
    node.require(requested.count(-1) <= 1, f"the shape {requested} leaves more than one size open")
    # An empty tensor fixes the open size only if the new shape has a zero too: then the other sizes must agree.
    held = math.prod(filter(None, source.shape)) if 0 in requested else source.size
    open_size = held // math.prod(size for size in requested if size > 0)
    shape = tuple(open_size if size == -1 else size for size in requested)
    node.require(math.prod(shape) == source.size, f"{source} does not fit the shape {requested}")
    return [shape]


def _squeeze_shapes(node: Node) -> Shapes:
    source = moved(node)
    axes = {node.axis(axis, source.rank) for axis in node.options["squeeze_dims"] or ()}
    node.require(all(source.shape[axis] == 1 for axis in axes), f"the axes {sorted(axes)} of {source} are not all 1")
    return [tuple(size for axis, size in enumerate(source.shape) if (axis not in axes if axes else size != 1))]


def _expand_dims_shapes(node: Node) -> Shapes:
    source = moved_unscaled(node)
    axis = node.axis(integer(node, 1), source.rank + 1)
    return [(*source.shape[:axis], 1, *source.shape[axis:])]


@define("RESHAPE", _reshape_shapes, types=MOVABLE, inputs=(1, 2), defaults={"new_shape": ()})
@define("SQUEEZE", _squeeze_shapes, types=MOVABLE, defaults={"squeeze_dims": ()})
@define("EXPAND_DIMS", _expand_dims_shapes, types=MOVABLE, inputs=2)
@define("DENSIFY", lambda node: [moved(node).shape], types=NUMBERS)  # a constant's value is dense already
def _reshape(node: Node, x: Array, *_: Array | None) -> Array:
    return x.reshape(node.output.shape)


def permutation(node: Node) -> list[int]:
    rank = node.input(0).rank
    axes = [node.axis(axis, rank) for axis in integers(node, 1, rank)]
    node.require(len(set(axes)) == rank, f"the permutation {axes} repeats an axis")
    return axes


def _transpose_shapes(node: Node) -> Shapes:
    source = moved(node)
    return [tuple(source.shape[axis] for axis in permutation(node))]


@define("TRANSPOSE", _transpose_shapes, types=MOVABLE, inputs=2)
def _transpose(node: Node, x: Array, _: Array) -> Array:
    return x.transpose(permutation(node))


def _broadcast_to_shapes(node: Node) -> Shapes:
    source, shape = moved(node), shape_from(node, 1)
    fits = all(is_one(old) or old in (new, 1) for old, new in zip(source.shape[::-1], shape[::-1], strict=False))
    node.require(fits and source.rank <= len(shape), f"{source} does not broadcast to {list(shape)}")
    return [shape]


@define("BROADCAST_TO", _broadcast_to_shapes, types=MOVABLE, inputs=2)
@define(TENSORFLOW_BROADCAST, _broadcast_to_shapes, types=MOVABLE, inputs=2, note="TensorFlow's")
def _broadcast_to(node: Node, x: Array, _: Array) -> Array:
    return np.broadcast_to(x, node.output.shape)


def _broadcast_args_shapes(node: Node) -> Shapes:
    node.require_type(node.input(1), moved(node).dtype)
    return [(max(index_vector(node, 0).size, index_vector(node, 1).size),)]


@define("BROADCAST_ARGS", _broadcast_args_shapes, types=[DType.INT32, DType.INT64], inputs=2)
def _broadcast_args(node: Node, first: Array, second: Array) -> Array:
    a, b = (np.pad(sizes, (node.output.size - sizes.size, 0), constant_values=1) for sizes in (first, second))
    if np.any((a != b) & (a != 1) & (b != 1)):
        node.fail(f"the shapes {first.tolist()} and {second.tolist()} do not broadcast")
    return np.where(a == 1, b, a)


def _shape_shapes(node: Node) -> Shapes:
    node.require_type(node.output, DType.INT32, DType.INT64)
    node.require_type(node.output, node.options["out_type"])
    fits = all(size <= node.output.dtype.limits[1] for size in node.input(0).shape)
    node.require(fits, f"{node.output.dtype} cannot hold the sizes of {node.input(0)}")
    return [(node.input(0).rank,)]


def _rank_shapes(node: Node) -> Shapes:
    node.input(0)
    node.require_type(node.output, DType.INT32)
    return [()]


def measurement(node: Node) -> Array:
    """What SHAPE or RANK gives, for which the input's elements are not needed."""
    shape: Shape = node.input(0).shape
    return np.array(shape if node.name == "SHAPE" else len(shape), node.output.dtype.numpy)


@define("SHAPE", _shape_shapes, types=(), defaults={"out_type": DType.INT32})
@define("RANK", _rank_shapes, types=())
def _measure(node: Node, _: Array | None) -> Array:
    return measurement(node)
