"""The logistic function and tanh in 16-bit fixed point, rounded at each step as gemmlowp rounds them.

Qm is a 16-bit number with m integer bits, so Q0 holds [-1, 1) in steps of 2^-15. Both functions come from
exp(-|x|) and a division by Newton's method. They take some hundred cheap operations, where tables would take
128 KiB each, more than a microcontroller has to spare.
"""

import math

from nnkiln.graph import DType
from nnkiln.ops.recurrent.algebra import CellAlgebra, Rows

ONE = 32767  # as near as Q0 gets


def multiply(x: Rows, y: Rows) -> Rows:
    """Qm × Qn as Q(m + n), rounded half up. They must not both be -32768."""
    return x * y + (1 << 14) >> 15


def shift_right(x: Rows, amount: int) -> Rows:
    """Rounded half away from zero."""
    return x + (1 << amount - 1) + (x >> 31) >> amount


def logistic(m: CellAlgebra, x: Rows) -> Rows:
    """Q3 to Q0."""
    positive = m.saturate(2 * _reciprocal(_exp(m, -abs(x), 3)), DType.INT16)
    return m.select(x > 0, positive, m.select(x < 0, ONE - positive, 1 << 14))


def tanh(m: CellAlgebra, x: Rows, integer_bits: int) -> Rows:
    """To Q0: tanh |x| = 2 / (1 + exp(-2|x|)) − 1, where one more integer bit doubles x."""
    reciprocal = _reciprocal(_exp(m, -abs(x), integer_bits + 1))
    positive = m.saturate(4 * (reciprocal - _fixed(1, 2)), DType.INT16)
    return m.select(x > 0, positive, m.select(x < 0, -positive, 0))


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * (1 << 15 - integer_bits))


def _exp(m: CellAlgebra, x: Rows, integer_bits: int) -> Rows:
    """exp(x) as Q0, for x < 0: a series for the last quarter, times exp(-2^k) for each bit k of the rest."""
    quarter = _fixed(1 / 4, integer_bits)
    last_quarter = (x & quarter - 1) - quarter
    rest = last_quarter - x
    t = last_quarter * (1 << integer_bits) + _fixed(1 / 8)  # the series is about -1/8
    t2 = multiply(t, t)
    higher_terms = multiply(shift_right(multiply(t2, t2), 2) + multiply(t2, t), _fixed(1 / 3)) + t2
    centre = _fixed(math.exp(-1 / 8))
    result = m.clamp(centre + multiply(centre, t + shift_right(higher_terms, 1)), 0, ONE)
    for k in range(-2, min(integer_bits, 5)):
        is_set = rest & _fixed(2.0**k, integer_bits) > 0
        result = m.select(is_set, multiply(result, _fixed(math.exp(-(2.0**k)))), result)
    return m.select(x < _fixed(-32, integer_bits), 0, result) if integer_bits > 5 else result


def _reciprocal(x: Rows) -> Rows:
    """2 / (1 + x) as Q2, for a Q0 in [0, 1]."""
    half_sum = x + ONE + 1 >> 1
    estimate = _fixed(48 / 17, 2) + multiply(half_sum, _fixed(-32 / 17, 2))
    for _ in range(3):
        estimate = estimate + 4 * multiply(estimate, _fixed(1, 2) - multiply(half_sum, estimate))
    return estimate
