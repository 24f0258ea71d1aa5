"""Finds the expressions that only pick among narrow integers. They need no widening, so a register holds more."""

from nnkiln.compiler.ir import Expr, Op, Type
from nnkiln.graph import DType

_NARROW = (DType.INT8, DType.UINT8, DType.INT16)
_MOST_DEPTH = 6


def picked_type(node: Expr) -> DType | None:
    """The type of all the loads that `node` takes extremes of, or selects from, if every value fits that."""
    leaves = _leaves(node, _MOST_DEPTH) if node.type is Type.I32 else []
    types = {leaf.attr.dtype for leaf in leaves if leaf.op is Op.LOAD}
    if len(types) != 1 or (dtype := types.pop()) not in _NARROW:
        return None
    return dtype if all(leaf.op in (Op.LOAD, Op.CONST) and leaf.within(*dtype.limits) for leaf in leaves) else None


def picks(node: Expr) -> bool:
    return node.op in (Op.MIN, Op.MAX, Op.SELECT) or (node.op is Op.REDUCE and node.attr[0] in (Op.MIN, Op.MAX))


def _leaves(node: Expr, depth: int) -> list[Expr]:
    if not (depth and picks(node)):
        return [node]
    return [leaf for arg in node.args[node.op is Op.SELECT :] for leaf in _leaves(arg, depth - 1)]
