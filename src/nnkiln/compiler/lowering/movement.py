"""What the rules for operators that only move elements share."""

from collections.abc import Callable, Sequence

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, View
from nnkiln.compiler.lowering.context import Lowering
from nnkiln.ops import Node


def known_or_input(node: Node, lowering: Lowering, position: int) -> View:
    """An input as a constant where its elements are known, so that expressions over them fold."""
    value = node.constant(position)
    return lowering.input(position) if value is None else View.constant(value)


def only_element(node: Node, lowering: Lowering, position: int) -> Expr:
    return first_element(known_or_input(node, lowering, position))


def first_element(view: View) -> Expr:
    return view[(0,) * len(view.shape)]


def checked_point(indices: View, at: Sequence[Expr], extents: Sequence[int]) -> list[Expr]:
    """The coordinates that lie along the last axis of `indices`, each safe to use."""
    return [ir.checked_index(indices[(*at, axis)], extent) for axis, extent in enumerate(extents)]


def count_up_to(x: Expr, element: Callable[[Expr], Expr], count: int) -> Expr:
    """How many of `count` sorted elements are not above `x`, found by halving. NaN is above them all."""
    passed = ir.const(0)
    for bit in reversed(range(count.bit_length())):
        probe = ir.minimum(passed + (1 << bit), count)
        passed = ir.select(x < element(probe - 1), passed, probe)
    return passed
