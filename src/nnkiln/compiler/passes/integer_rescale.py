"""FLOAT64 rescales for targets without doubles: the same result, in integers, for every input and factor.

Both operands are taken as 53-bit significands. Float64 rounds their product to 53 bits, and that can change the integer
that it rounds to only by a carry through a run of ones. So the product's top 57 bits are enough, and a tie in that
first rounding always goes up.
"""

from collections.abc import Iterator

import numpy as np

from nnkiln.compiler.ir import Expr, Kernel, Op, Program, Type, clamp, leading_zeros, maximum, per_channel, select
from nnkiln.compiler.ir.kernels import transform_kernels
from nnkiln.compiler.ir.rewrite import rewrite
from nnkiln.ops.numerics.rescale import Rounding

_SIGNIFICAND = 53
_LOW = 26  # bits in the low half of a significand
_DROPPED = 48  # bits of the product


def without_double_rescales(program: Program) -> Program:
    def emulated(node: Expr) -> Expr | None:
        return integer_rescale(node) if node.op is Op.RESCALE and node.attr.rounding is Rounding.FLOAT64 else None

    def change(kernel: Kernel) -> Iterator[Kernel]:
        yield kernel.rewritten(lambda value: rewrite(value, emulated))

    return transform_kernels(program, change)


def integer_rescale(node: Expr) -> Expr:
    """A RESCALE node with FLOAT64 rounding, in integer arithmetic."""
    x, channel = node.args
    factors = node.attr.factors
    fractions, exponents = np.frexp(np.abs(factors))
    multiplier = per_channel(np.ldexp(fractions, _SIGNIFICAND).astype(np.int64), channel, Type.I64)
    significand, length = _as_double(abs(maximum(x.cast(Type.I64), -Type.I64.limits[1])))
    a_high, a_low = significand >> _LOW, significand & (1 << _LOW) - 1
    b_high, b_low = multiplier >> _LOW, multiplier & (1 << _LOW) - 1
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> _LOW)
    product = (a_high * b_high << 2 * _LOW - _DROPPED) + (middle >> _DROPPED - _LOW)  # of 57 or 58 bits
    rounded = product + select(product < 1 << 57, 8, 16).cast(Type.I64)
    point = per_channel(2 * _SIGNIFICAND - _DROPPED - exponents, channel, Type.I64) - length
    magnitude = select(product.equals(0), 0, (rounded >> clamp(point - 1, 0, 63)) + 1 >> 1)
    is_negative = (x < 0) ^ per_channel(factors < 0, channel, Type.BOOL)
    return clamp(select(is_negative, -magnitude, magnitude), *node.bounds).cast(Type.I32)


def _as_double(size: Expr) -> tuple[Expr, Expr]:
    """The significand of `size` as a float64, and the length of `size` in bits."""
    length = 64 - leading_zeros(size)
    shifted_up = size << maximum(_SIGNIFICAND - length, 0)
    if size.within(0, (1 << _SIGNIFICAND) - 1):
        return shifted_up, length
    excess = maximum(length - _SIGNIFICAND, 0)
    kept = shifted_up >> excess
    twice_the_rest = (shifted_up - (kept << excess)) * 2
    return kept + (twice_the_rest + (kept & 1) > 1 << excess).cast(Type.I64), length
