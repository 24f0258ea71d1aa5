"""Gemmlowp's rescale in few 32-bit instructions.

With a Q31 multiplier M ≥ 2^30, the number 2M − 2^32 fits an int32, and the first rounding is one upper-half multiply:

    t = (x·M + 2^30) >> 31 = ((x·(2M − 2^32) + 2^31) >> 32) + x

The second, by a shift s ≥ 1, is (((t − [t < 0]) >> (s − 1)) + 1) >> 1. Nothing in either can overflow.

A core whose multiply cannot round does both at once, where |x| < 2^28. With u = x·M >> 30, the upper half of 4x·M:

    (((u + 1 − 2[x < 0]) >> s) + 1) >> 1
"""

from collections.abc import Iterable

import numpy as np

from nnkiln.backends.firmware.targets import Multiply
from nnkiln.compiler.ir import Expr, Op, Type, const, per_channel
from nnkiln.compiler.ir.rewrite import rewrite, walk
from nnkiln.graph import Array
from nnkiln.ops.numerics.rescale import Rescale, Rounding


def rounds_twice(node: Expr) -> bool:
    return node.op is Op.RESCALE and node.attr.rounding is Rounding.TWICE and node.args[0].type is Type.I32


def signed_rescales(value: Expr) -> set[Rescale]:
    """Those whose results below zero count. After a ReLU they do not, and need no correction."""

    def uses(node: Expr) -> Iterable[Expr]:
        return () if node.op is Op.MAX and node.args[1].bounds[0] >= 0 else node.args

    used = [value, *(arg for node in walk(value) for arg in uses(node))]
    return {node.attr for node in used if node.op is Op.RESCALE and node.args[0].bounds[0] < 0}


def with_scalar_rescales(value: Expr, multiply: Multiply = Multiply.ROUNDED) -> Expr:
    signed = signed_rescales(value)

    def expand(node: Expr) -> Expr | None:
        if not rounds_twice(node):
            return _with_carry(node) if multiply is Multiply.UPPER else None
        (x, channel), (multiplier, shift) = node.args, node.attr.fixed_point
        right = np.where(multiplier == 0, 32, -shift)
        if multiplier.min() < 0 or right.min() < 1:
            return None
        if multiply is not Multiply.ROUNDED and x.within(1 - (1 << 28), (1 << 28) - 1):
            right = np.minimum(right, 29)  # from there on the result is zero
            upper = (_by_halves if multiply is Multiply.HALVES else _upper)(x, np.maximum(multiplier, 1 << 30), channel)
            upper += (x >> 31) * 2 if node.attr in signed else 0
            return (upper + 1 >> per_channel(right, channel, Type.I32)) + 1 >> 1
        doubled = per_channel(2 * np.maximum(multiplier, 1 << 30) - (1 << 32), channel, Type.I32)
        high = (x.cast(Type.I64) * doubled.cast(Type.I64) + (1 << 31) >> 32).cast(Type.I32) + x
        corrected = high + (high >> 31) if node.attr in signed else high
        return (corrected >> per_channel(right - 1, channel, Type.I32)) + 1 >> 1

    return rewrite(value, expand)


def _upper(x: Expr, multiplier: Array, channel: Expr) -> Expr:
    return ((x * 4).cast(Type.I64) * per_channel(multiplier, channel, Type.I32).cast(Type.I64) >> 32).cast(Type.I32)


def _by_halves(x: Expr, multiplier: Array, channel: Expr) -> Expr:
    """In digits of 15 bits, and with M less 2^31, no sum of products overflows."""
    high, low = (per_channel(digits, channel, Type.I32) for digits in np.divmod(multiplier - (1 << 31), 1 << 15))
    x_high, x_low = x >> 15, x & 0x7FFF
    return x * 2 + x_high * high + (x_high * low + x_low * high + (x_low * low >> 15) >> 15)


def _with_carry(node: Expr) -> Expr | None:
    """The upper half of x·M + A for constants, with no 64-bit sum, which a vector of 32-bit lanes could not hold."""
    if node.op is not Op.CAST or node.type is not Type.I32 or (shifted := node.args[0]).op is not Op.SHR:
        return None
    terms, addend = shifted.args[0].linear()
    if shifted.args[1] is not const(32, Type.I64) or len(terms) != 1:
        return None
    ((wide, multiplier),) = terms.items()
    if wide.op is not Op.CAST or (x := wide.args[0]).type is not Type.I32 or not 0 < multiplier < 1 << 31:
        return None
    if not (low := addend & 0xFFFFFFFF):
        return None
    carries = (x * multiplier ^ Type.I32.limits[0]) > (1 << 31) - 1 - low  # an unsigned comparison
    return (wide * multiplier >> 32).cast(Type.I32) + carries.cast(Type.I32) + (addend >> 32)
