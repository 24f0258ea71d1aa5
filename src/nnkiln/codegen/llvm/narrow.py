"""Finds the expressions that need no 32 bits, so that a register holds more of them.

Some only pick among narrow integers, as they are stored. Others are 16-bit arithmetic around a product's upper half.
"""

import math

from nnkiln.compiler.ir import Expr, Op, Type, const
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.graph import DType
from nnkiln.graph.sizes import is_symbolic

_NARROW = (DType.INT8, DType.UINT8, DType.INT16)
_MOST_DEPTH = 6


def picked_type(node: Expr) -> DType | None:
    """The type of all the loads that `node` takes extremes of, or selects from, if every value fits that."""
    leaves = _leaves(node, _MOST_DEPTH) if node.type is Type.I32 else []
    types = {leaf.attr.dtype for leaf in leaves if leaf.op is Op.LOAD}
    if len(types) != 1 or (dtype := types.pop()) not in _NARROW:
        return None
    return dtype if all(leaf.op in (Op.LOAD, Op.CONST) and leaf.within(*dtype.limits) for leaf in leaves) else None


def upper_half(node: Expr) -> tuple[Expr, Expr] | None:
    """The two factors, if `node` is the upper half of a product of int16."""
    if node.op is not Op.SHR or node.args[1] is not const(16):
        return None
    product = node.args[0]
    if product.op is Op.MUL:
        first, second = product.args
    elif product.op is Op.LINEAR and not is_symbolic(*product.attr[0], product.attr[1]):
        (terms, offset), factor = product.linear(), math.gcd(*product.attr[0], product.attr[1])
        while factor > DType.INT16.limits[1] and factor % 2 == 0:
            factor //= 2
        first, second = sum((term * (c // factor) for term, c in terms.items()), const(offset // factor)), const(factor)
    else:
        return None
    return (first, second) if all(each.within(*DType.INT16.limits) for each in (first, second)) else None


def is_short_arithmetic(value: Expr) -> bool:
    def is_short(node: Expr, depth: int) -> bool:
        if node.type is not Type.I32 or not depth or not node.within(*DType.INT16.limits):
            return False
        if node.op in (Op.LOAD, Op.CONST):
            return node.op is Op.CONST or node.attr.element_bytes == 1
        return computes_short(node) and all(is_short(arg, depth - 1) for arg in upper_half(node) or node.args)

    return is_short(value, 2 * _MOST_DEPTH) and any(upper_half(node) for node in walk(value))


def computes_short(node: Expr) -> bool:
    """Whether its low 16 bits follow from those of its arguments, or of its `upper_half`."""
    if node.op is Op.LINEAR:
        return not is_symbolic(*node.attr[0], node.attr[1])
    is_plain_shift = node.op is Op.SHR and node.args[1].within(0, 15)
    if is_plain_shift or node.op in (Op.MIN, Op.MAX):
        return all(arg.within(*DType.INT16.limits) for arg in node.args)
    return node.op is Op.AND or upper_half(node) is not None


def picks(node: Expr) -> bool:
    return node.op in (Op.MIN, Op.MAX, Op.SELECT) or (node.op is Op.REDUCE and node.attr[0] in (Op.MIN, Op.MAX))


def _leaves(node: Expr, depth: int) -> list[Expr]:
    if not (depth and picks(node)):
        return [node]
    return [leaf for arg in node.args[node.op is Op.SELECT :] for leaf in _leaves(arg, depth - 1)]
