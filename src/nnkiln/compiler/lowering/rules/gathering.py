"""A gather is a copy whose reads go through checked indices."""

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import checked_point, known_or_input
from nnkiln.ops import Node
from nnkiln.ops.families.gathering import gather_axes


def _evenly_spaced(table: View, axis: int, indices: View) -> View | None:
    """The gather as a slice, if its indices are constants that step evenly."""
    if indices.value is None or not indices.buffer.bounds[0] >= 0 or indices.buffer.bounds[1] >= table.shape[axis]:
        return None
    flat = indices.value.reshape(-1).astype(np.int64)
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    return table.sliced(axis, int(flat[0]), flat.size, step) if (np.diff(flat) == step).all() else None


@lowers("GATHER")
def _gather(node: Node, lowering: Lowering) -> None:
    table, indices = lowering.input(0), known_or_input(node, lowering, 1)
    axis, shared = gather_axes(node)
    if not shared and (view := _evenly_spaced(table, axis, indices)):
        lowering.bind(view)
        return
    after = axis + len(indices.shape) - shared

    def element(*at: Expr) -> Expr:
        index = ir.checked_index(indices[(*at[:shared], *at[axis:after])], table.shape[axis])
        return table[(*at[:axis], index, *at[after:])]

    lowering.map(lowering.output(), element)


@lowers("GATHER_ND")
def _gather_nd(node: Node, lowering: Lowering) -> None:
    table, indices = lowering.input(0), lowering.input(1)
    leading, extents = len(indices.shape) - 1, table.shape[: indices.shape[-1]]
    lowering.map(lowering.output(), lambda *at: table[(*checked_point(indices, at[:leading], extents), *at[leading:])])
