"""Functions of fixed-point numbers, bit for bit those of gemmlowp that LiteRT's quantised kernels use.

A number is an int32, and Qn means that n bits stand before the point. A product of Qa and Qb is Q(a + b).
"""

import math

from nnkiln.graph import DType
from nnkiln.graph.sizes import Size, is_symbolic, larger
from nnkiln.ops.algebra import Algebra, Number

_LEAST, _GREATEST = DType.INT32.limits


def _fixed(real: float, integer_bits: int = 0) -> int:
    return round(math.ldexp(real, 31 - integer_bits))


def multiply(m: Algebra, a: Number, b: Number) -> Number:
    """Rounded half up. Only `b` may be a plain number."""
    wide = b if isinstance(b, int | Size) else m.cast(b, DType.INT64)
    return m.cast(m.cast(a, DType.INT64) * wide + (1 << 30) >> 31, DType.INT32)


def shift_right(m: Algebra, x: Number, amount: Number) -> Number:
    """x / 2^amount, rounded half away from zero, for an amount from 0 to 31."""
    mask = _GREATEST >> 31 - amount if isinstance(amount, int | Size) else (1 << amount) - 1
    rounds_up = x & mask > (mask >> 1) + m.cast(x < 0, DType.INT32)
    return (x >> amount) + m.cast(rounds_up, DType.INT32)


def shift_right_far(m: Algebra, x: Number, amount: Number) -> Number:
    """`shift_right` by any amount that is not negative. Past 31 LiteRT aborts or gives garbage, and this zero."""
    return m.select(amount > 31, 0, shift_right(m, x, m.clamp(amount, 0, 31)))


def shift_left(m: Algebra, x: Number, amount: Number) -> Number:
    """x × 2^amount, saturating."""
    wide = amount if isinstance(amount, int) else m.cast(amount, DType.INT64)
    return m.cast(m.clamp(m.cast(x, DType.INT64) << wide, _LEAST, _GREATEST), DType.INT32)


def rescale(m: Algebra, x: Number, multiplier: Number, shift: Number) -> Number:
    """x × multiplier × 2^(shift − 31), rounded twice, where the multiplier and the shift may be data."""
    if isinstance(shift, int) or is_symbolic(shift):
        return shift_right(m, multiply(m, x << larger(shift, 0), multiplier), larger(-shift, 0))
    return shift_right_far(m, multiply(m, x << m.clamp(shift, 0, 31), multiplier), m.maximum(-shift, 0))


def exp_of_negative(m: Algebra, x: Number) -> Number:
    """From Q5 to Q0: a series about −1/8 for the fraction of a quarter, and a factor for each higher bit."""
    quarter = _fixed(0.25, 5)
    fraction = (x & quarter - 1) - quarter
    t = (fraction << 5) + _fixed(0.125)
    square = multiply(m, t, t)
    cube, fourth = multiply(m, square, t), multiply(m, square, square)
    higher_terms = shift_right(m, multiply(m, shift_right(m, fourth, 2) + cube, _fixed(1 / 3)) + square, 1)
    centre = _fixed(math.exp(-0.125))
    result = centre + multiply(m, t + higher_terms, centre)
    for bit in range(7):
        factor = _fixed(math.exp(-(2.0**bit) / 4))
        result = m.select((fraction - x) & quarter << bit > 0, multiply(m, result, factor), result)
    return m.select(m.equal(x, 0), _GREATEST, result)


def _half_sum(m: Algebra, a: Number, b: int) -> Number:
    """Of numbers whose sum is not negative."""
    return m.cast(m.cast(a, DType.INT64) + (b + 1) >> 1, DType.INT32)


def _one_over_one_plus(m: Algebra, x: Number) -> Number:
    """From Q0 in [0, 1) to Q0, by three steps of Newton's method in Q2."""
    half_divisor = _half_sum(m, x, _GREATEST)
    estimate = _fixed(48 / 17, 2) + multiply(m, half_divisor, _fixed(-32 / 17, 2))
    for _ in range(3):
        error = _fixed(1, 2) - multiply(m, half_divisor, estimate)
        estimate = estimate + shift_left(m, multiply(m, estimate, error), 2)
    return shift_left(m, estimate, 1)


def reciprocal(m: Algebra, x: Number, integer_bits: int) -> tuple[Number, Number]:
    """A Q0 fraction and an exponent such that 1 / x = fraction / 2^exponent, for a positive x."""
    zeros = m.leading_zeros(x)
    return _one_over_one_plus(m, (x << zeros) ^ _LEAST), integer_bits - zeros


def inverse_sqrt(m: Algebra, x: Number) -> tuple[Number, Number]:
    """The multiplier and the shift, never positive, that `rescale` takes for 1 / √x of a plain integer.

    Zero counts as one. This is LiteRT's GetInvSqrtQuantizedMultiplierExp.
    """
    pairs = (m.leading_zeros(m.maximum(x, 2)) - 1 >> 1) - 1  # of bits, that bring x into [2^27, 2^29)
    normal = m.select(pairs < 0, x >> 2, x << 2 * m.maximum(pairs, 0))
    half = shift_right(m, normal >> 1, 1)
    root = (x & 0) + _fixed(1, 3)
    for _ in range(5):  # Newton's method in Q3
        cube = shift_left(m, multiply(m, multiply(m, root, root), root), 6)
        root = shift_left(m, multiply(m, root, _fixed(1.5, 3)) - multiply(m, half, cube), 3)
    shift = pairs - 11
    multiplier = multiply(m, root, _fixed(math.sqrt(0.5))) << m.maximum(shift, 0)
    return m.select(x <= 1, _GREATEST, multiplier), m.select(x <= 1, 0, m.minimum(shift, 0))


def log(m: Algebra, x: Number, integer_bits: int) -> Number:
    """The Q5 logarithm of x ≥ 1: a multiple of ln 2, and a rational function of the rest, summed in Q6."""
    root_half, root2 = _fixed(math.sqrt(0.5)), 2**0.25
    quarter = _fixed(0.25, 6)
    zeros = m.leading_zeros(x)
    other_zeros = m.leading_zeros(multiply(m, x, root_half)) - 1
    rest = m.minimum(shift_left(m, multiply(m, x << zeros - 1, root_half), 1), shift_left(m, x, other_zeros))
    octaves = m.maximum((integer_bits - zeros << 25) + quarter, (integer_bits - other_zeros << 25) - quarter)
    mean, gap = _half_sum(m, rest, _fixed(1 / root2)), 2 * (rest - _fixed(1 / root2))
    square = multiply(m, gap, gap)
    numerator = multiply(m, gap, rest) + multiply(m, multiply(m, gap, square), _fixed(11 / 240 * root2))
    slope = _fixed(2 / root2 - root2) + gap + multiply(m, square, _fixed(root2 / 20))
    inverse = _one_over_one_plus(m, multiply(m, mean, slope) + multiply(m, gap, _fixed(root2 / 4)))
    total = multiply(m, octaves, _fixed(math.log(2))) + multiply(m, shift_right(m, numerator, 6), inverse)
    return shift_left(m, total, 1)
