"""Patterns. One that repeats a single element is a view with no strides."""

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Type, View
from nnkiln.compiler.lowering import Lowering, lowers
from nnkiln.compiler.lowering.movement import known_or_input, only_element
from nnkiln.graph.sizes import is_symbolic
from nnkiln.ops import Node
from nnkiln.ops.families.filling import one_hot_axis, range_elements
from nnkiln.ops.movement import stored_zero


@lowers("FILL")
def _fill(node: Node, lowering: Lowering) -> None:
    lowering.bind(lowering.reshape(known_or_input(node, lowering, 1), ()).broadcast_to(node.output.shape))


@lowers("ZEROS_LIKE")
def _zeros_like(node: Node, lowering: Lowering) -> None:
    zero = np.array(stored_zero(node.output), node.output.dtype.numpy)
    lowering.bind(View.constant(zero).broadcast_to(node.output.shape))


@lowers("RANGE")
def _range(node: Node, lowering: Lowering) -> None:
    start, step = node.value(0).item(), node.value(2).item()
    if is_symbolic(start, step, node.output.size):  # and so they are integers
        lowering.map(lowering.output(), lambda at: at.cast(Type.of(node.output.dtype)) * step + start)
    else:
        lowering.bind(View.constant(range_elements(node)))


@lowers("ONE_HOT")
def _one_hot(node: Node, lowering: Lowering) -> None:
    indices, axis = lowering.input(0), one_hot_axis(node)
    on, off = only_element(node, lowering, 2), only_element(node, lowering, 3)

    def element(*at: Expr) -> Expr:
        return ir.select(indices[at[:axis] + at[axis + 1 :]].cast(Type.I32).equals(at[axis]), on, off)

    lowering.map(lowering.output(), element)


@lowers("MATRIX_DIAG")
def _matrix_diag(node: Node, lowering: Lowering) -> None:
    diagonal = lowering.input(0)
    lowering.map(lowering.output(), lambda *at: ir.select(at[-2].equals(at[-1]), diagonal[at[:-1]], 0))


@lowers("MATRIX_SET_DIAG")
def _matrix_set_diag(node: Node, lowering: Lowering) -> None:
    matrices, diagonal = lowering.input(0), lowering.input(1)
    lowering.map(lowering.output(), lambda *at: ir.select(at[-2].equals(at[-1]), diagonal.get(at[:-1]), matrices[at]))
