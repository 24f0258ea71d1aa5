"""StableHLO's gather and scatter, which move a window of the operand for each vector in a tensor of indices.

Gather pulls a window back inside the operand, and scatter drops the elements that fall outside. Neither can fail.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nnkiln.graph import Array, DType, Shape
from nnkiln.graph.frozen import frozen
from nnkiln.ops.algebra import Algebra
from nnkiln.ops.families.stablehlo_arithmetic import ARITHMETIC_TYPES, COMBINERS, combine, combining_body
from nnkiln.ops.movement import NUMBERS, moved, with_size
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define

_GATHER_OPTIONS = ("offset_dims", "collapsed_slice_dims", "start_index_map")
_SCATTER_OPTIONS = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")


@frozen
class Windows:
    """How the tensor of all windows, which is gather's output and scatter's updates, maps to the operand."""

    window_axes: Shape  # of that tensor, that run within one window; the others pick a vector of indices
    dropped_axes: Shape  # of the operand, along which a window has one element and so no axis
    indexed_axes: Shape  # of the operand, for each index in a vector
    vector_axis: int  # of the indices; if they lack it, each is a vector of one
    indices_shape: Shape

    @staticmethod
    def of(node: Node) -> "Windows":
        operand, indices = moved(node), node.input(1)
        node.require_type(indices, DType.INT32, DType.INT64)
        names = _GATHER_OPTIONS if node.name == "STABLEHLO_GATHER" else _SCATTER_OPTIONS
        within, dropped, indexed = (tuple(node.options[name]) for name in names)
        windows = Windows(within, dropped, indexed, node.options["index_vector_dim"], indices.shape)
        node.require(0 <= windows.vector_axis <= indices.rank, f"{indices} has no axis {windows.vector_axis}")
        length = (*indices.shape, 1)[windows.vector_axis]
        node.require(len(indexed) == length, f"{names[2]} must name an axis for each of a vector's {length} indices")
        for name, rank in zip(names, (windows.rank, operand.rank, operand.rank), strict=True):
            axes = list(node.options[name])
            node.require(len(set(axes) & set(range(rank))) == len(axes), f"{name} {axes} is no choice of {rank} axes")
        node.require(list(within) == sorted(within), f"{names[0]} must be in order")
        node.require(len(within) + len(dropped) == operand.rank, f"{names[0]} and {names[1]} do not cover {operand}")
        return windows

    @property
    def batch_shape(self) -> Shape:
        return with_size(self.indices_shape, self.vector_axis)

    @property
    def rank(self) -> int:
        return len(self.batch_shape) + len(self.window_axes)

    def shape(self, window_shape: Sequence[int]) -> Shape:
        batch, window = iter(self.batch_shape), iter(window_shape)
        return tuple(next(window if axis in self.window_axes else batch) for axis in range(self.rank))

    def locate(self, indices: Any, at: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
        """For each axis of the operand, where the window of the element `at` starts, or None, and its offset in it.

        The arguments are NumPy's or the compiler's.
        """
        batch = [index for axis, index in enumerate(at) if axis not in self.window_axes]
        offsets = (at[axis] for axis in self.window_axes)
        for axis in range(len(self.window_axes) + len(self.dropped_axes)):
            start = None
            if axis in self.indexed_axes:
                component = [self.indexed_axes.index(axis)] * (self.vector_axis < len(self.indices_shape))
                start = indices[(*batch[: self.vector_axis], *component, *batch[self.vector_axis :])]
            yield start, 0 if axis in self.dropped_axes else next(offsets)


def _gather_shapes(node: Node) -> Shapes:
    windows, operand, sizes = Windows.of(node), node.input(0), list(node.options["slice_sizes"])
    fits = len(sizes) == operand.rank and all(0 <= a <= b for a, b in zip(sizes, operand.shape, strict=True))
    node.require(fits, f"slices of {sizes} do not fit in {operand}")
    node.require(all(sizes[axis] == 1 for axis in windows.dropped_axes), "a collapsed axis must have slices of 1")
    return [windows.shape([size for axis, size in enumerate(sizes) if axis not in windows.dropped_axes])]


def last_starts(node: Node) -> list[int]:
    """The furthest that a gathered window can start along each axis."""
    return [extent - size for extent, size in zip(node.input(0).shape, node.options["slice_sizes"], strict=True)]


@define(
    "STABLEHLO_GATHER",
    _gather_shapes,
    types=NUMBERS,
    inputs=2,
    defaults={**dict.fromkeys((*_GATHER_OPTIONS, "slice_sizes"), ()), "index_vector_dim": 0},
)
def _gather(node: Node, operand: Array, indices: Array) -> Array:
    shape = node.output.shape
    if not node.output.size:
        return np.empty(shape, operand.dtype)
    places = Windows.of(node).locate(indices.astype(np.int64), np.indices(shape, sparse=True))
    point = (
        offset if start is None else np.clip(start, 0, last) + offset
        for (start, offset), last in zip(places, last_starts(node), strict=True)
    )
    return np.broadcast_to(operand[tuple(point)], shape)


def scatter_function(node: Node) -> str | None:
    """The operator that combines an element with its update; None if the update replaces it."""
    body = combining_body(node, "update_computation_subgraph_index")
    if not body.operators and body.outputs[0] == body.inputs[1]:
        return None
    if not body.operators or body.operators[0].name not in COMBINERS:
        node.refuse(f"its body must return the update, or be one of {', '.join(COMBINERS)}")
    return body.operators[0].name


def _scatter_shapes(node: Node) -> Shapes:
    windows, operand, updates = Windows.of(node), node.input(0), node.input(2)
    scatter_function(node)
    node.require_type(updates, operand.dtype)
    node.require_rank(updates, windows.rank)
    expected = windows.shape([updates.shape[axis] for axis in windows.window_axes])
    node.require(updates.shape == expected, f"{updates} must have the shape {list(expected)} to match the indices")
    return [operand.shape]


@define(
    "STABLEHLO_SCATTER",
    _scatter_shapes,
    types=ARITHMETIC_TYPES,
    inputs=3,
    defaults={**dict.fromkeys(_SCATTER_OPTIONS, ()), "index_vector_dim": 0, "update_computation_subgraph_index": 0},
    note="the body replaces, adds, multiplies, or takes the maximum or the minimum",
)
def _scatter(node: Node, operand: Array, indices: Array, updates: Array) -> Array:
    result, name, m = operand.flatten(), scatter_function(node), Algebra(node)
    if not updates.size:
        return operand
    targets, inside = np.zeros(updates.shape, np.int64), np.ones(updates.shape, bool)
    places = Windows.of(node).locate(indices.astype(np.int64), np.indices(updates.shape, sparse=True))
    for (start, offset), extent in zip(places, operand.shape, strict=True):
        index = offset if start is None else start + offset
        targets, inside = targets * extent + index, inside & (index >= 0) & (index < extent)
    targets, values = np.asarray(targets)[inside], updates[inside]
    # Updates of one element apply in order: first each element's first, then each one's second, and so on.
    order = np.argsort(targets, kind="stable")
    turns = np.arange(order.size) - np.searchsorted(targets[order], targets[order])
    for chosen in np.split(order[np.argsort(turns)], np.cumsum(np.bincount(turns))[:-1]):
        old, new = (m.cast(x, node.output.dtype) for x in (result[targets[chosen]], values[chosen]))
        result[targets[chosen]] = combine(m, name, old, new) if name else new
    return result.reshape(operand.shape)
