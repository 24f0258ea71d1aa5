"""Gemmlowp's rescale in few 32-bit instructions.

With a Q31 multiplier M ≥ 2^30, the number 2M − 2^32 fits an int32, and the first rounding is one upper-half multiply:

    t = (x·M + 2^30) >> 31 = ((x·(2M − 2^32) + 2^31) >> 32) + x

The second, by a shift s ≥ 1, is (((t − [t < 0]) >> (s − 1)) + 1) >> 1. Nothing in either can overflow.
"""

from collections.abc import Iterable

import numpy as np

from nnkiln.compiler.ir import Expr, Op, Type, per_channel
from nnkiln.compiler.ir.rewrite import rewrite, walk
from nnkiln.ops.numerics.rescale import Rescale, Rounding


def rounds_twice(node: Expr) -> bool:
    return node.op is Op.RESCALE and node.attr.rounding is Rounding.TWICE and node.args[0].type is Type.I32


def signed_rescales(value: Expr) -> set[Rescale]:
    """Those whose results below zero count. After a ReLU they do not, and need no correction."""

    def uses(node: Expr) -> Iterable[Expr]:
        return () if node.op is Op.MAX and node.args[1].bounds[0] >= 0 else node.args

    used = [value, *(arg for node in walk(value) for arg in uses(node))]
    return {node.attr for node in used if node.op is Op.RESCALE and node.args[0].bounds[0] < 0}


def with_scalar_rescales(value: Expr) -> Expr:
    signed = signed_rescales(value)

    def expand(node: Expr) -> Expr | None:
        if not rounds_twice(node):
            return None
        (x, channel), (multiplier, shift) = node.args, node.attr.fixed_point
        right = np.where(multiplier == 0, 32, -shift)
        if multiplier.min() < 0 or right.min() < 1:
            return None
        doubled = per_channel(2 * np.maximum(multiplier, 1 << 30) - (1 << 32), channel, Type.I32)
        high = (x.cast(Type.I64) * doubled.cast(Type.I64) + (1 << 31) >> 32).cast(Type.I32) + x
        corrected = high + (high >> 31) if node.attr in signed else high
        return (corrected >> per_channel(right - 1, channel, Type.I32)) + 1 >> 1

    return rewrite(value, expand)
