"""Transcendental functions of float32, as expressions without library calls.

Each is within five units in the last place, except that `sin` and `cos` near their zeros and `gelu` in its tail have
only a small absolute error. NaN and infinities are treated as in C. Only `power` and `fmod` use float64.
Coefficients are minimax fits of the relative error, lowest degree first.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from nnkiln.compiler import ir
from nnkiln.compiler.ir import Expr, Op, Type
from nnkiln.ops.algebra import GELU_CUBIC, GELU_TANH_SCALE

_LN2_HIGH = 0.693359375  # short enough that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_WHOLE = 1.5 * 2**23  # adding this rounds to an integer, and leaves it in the lowest bits
_SQRT_HALF_BITS = 0x3F3504F3
# The first two parts are short enough that their products with the quarter turns in a near angle are exact.
_QUARTER_TURN = (201 / 2**7, 2029 / 2**22, math.pi / 2 - 201 / 2**7 - 2029 / 2**22)
_LARGEST_NEAR_ANGLE = 12_000.0

_EXP = (1.0, 1.0, 0.499992307, 0.166671151, 0.0418902747, 0.00831250918)  # within ±ln 2 / 2
_LOG1P = (-0.499999916, 0.333339502, -0.250017552, 0.199620721, -0.165705083, 0.14917974, -0.143075209, 0.0873484095)
_SIN = (-0.166666546, 0.00833216076, -0.000195152832)  # (sin x − x) / x³ in x², within ±π/4
_COS = (1.0, -0.5, 0.0416666204, -0.00138866817, 2.43835675e-05)
_ATAN = (-0.333331527, 0.199937728, -0.142110553, 0.106660047, -0.0755221438, 0.043211862, -0.0163679287, 0.00292069242)
# f(x) / x as a quotient of polynomials in x². Both functions have passed 1 by their limit, so a clamp makes them exact.
_TANH = (
    (1.0, 0.134444976, 0.00357159752, 2.18946534e-05, 1.52304056e-08),
    (1.0, 0.467778249, 0.026164441, 0.000341129118, 8.52244168e-07),
)
_TANH_LIMIT = 10.0
_ERF = (
    (1.12837915, 0.189667458, 0.0526681705, 0.0037383743, 0.000285063013, 2.0664708e-06),
    (1.0, 0.50142119, 0.113819224, 0.0149143335, 0.00115738335, 3.82700378e-05),
)
_ERF_LIMIT = 4.3


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = ir.mul_add(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = ir.mul_add(total, x, coefficient)
    return total


def _split_exp(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """t, and an integer whose lowest nine bits are n + bias, such that x = n ln 2 + t."""
    biased = ir.mul_add(x, 1 / math.log(2), _WHOLE + bias)
    n = biased - (_WHOLE + bias)
    return ir.mul_add(n, -_LN2_LOW, ir.mul_add(n, -_LN2_HIGH, x)), biased.bitcast(Type.I32)


def _with_exponent(biased: Expr) -> Expr:
    return (biased << 23).bitcast(Type.F32)


def _exp_factors(x: Expr) -> tuple[Expr, Expr]:
    """e^t and 2^n. At the ends of the clamp the power's bits are those of zero and of infinity."""
    t, exponent = _split_exp(ir.clamp(x, -88.0, 88.7), 127)
    return _polynomial(t, _EXP), _with_exponent(exponent)


def fast_exp(x: Expr) -> Expr:
    """`exp`, but zero below 1e-38 and infinite above 2e38."""
    fraction, power_of_two = _exp_factors(x)
    return fraction * power_of_two


def exp(x: Expr) -> Expr:
    """The power of two comes in two halves, each of which is a normal number."""
    t, exponent = _split_exp(ir.clamp(x, -104.0, 89.0), 254)
    half = exponent >> 1
    return _polynomial(t, _EXP) * _with_exponent(half) * _with_exponent(exponent - half)


def expm1(x: Expr) -> Expr:
    """For x up to 88."""
    t, exponent = _split_exp(ir.clamp(x, -88.0, 88.0), 127)
    power_of_two = _with_exponent(exponent)
    series = _polynomial(t, [1 / math.factorial(k) for k in range(1, 8)])  # the fit's error is relative to e^t
    return ir.mul_add(series * t, power_of_two, power_of_two - 1)


def logistic(x: Expr) -> Expr:
    return 1 / ir.mul_add(*_exp_factors(-x), 1)


def _saturating(
    x: Expr, fit: tuple[Sequence[float], Sequence[float]], limit: float, slope: float = 1, height: float = 1
) -> Expr:
    """height × f(slope × x), for an odd function that tends to 1. Both factors go into the coefficients."""
    x = ir.clamp(x, -limit / slope, limit / slope)
    numerator = [height * slope * c * slope ** (2 * k) for k, c in enumerate(fit[0])]
    denominator = [c * slope ** (2 * k) for k, c in enumerate(fit[1])]
    return ir.clamp(x * _polynomial(x * x, numerator) / _polynomial(x * x, denominator), -height, height)


def tanh(x: Expr) -> Expr:
    return _saturating(x, _TANH, _TANH_LIMIT)


def gelu(x: Expr, approximate: bool = False) -> Expr:
    if approximate:
        return x * (_saturating(x * ir.mul_add(x * x, GELU_CUBIC, 1), _TANH, _TANH_LIMIT, GELU_TANH_SCALE, 0.5) + 0.5)
    return x * (_saturating(x, _ERF, _ERF_LIMIT, math.sqrt(0.5), 0.5) + 0.5)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """m in [√½, √2) and n such that a positive, finite x is m × 2^n."""
    subnormal = x < 2.0**-126
    fraction, n = _split_normal(ir.select(subnormal, x * 2.0**23, x))
    return fraction, n - ir.select(subnormal, 23.0, 0.0)


def _split_normal(x: Expr) -> tuple[Expr, Expr]:
    bits = x.bitcast(Type.I32) - _SQRT_HALF_BITS
    return ((bits & 0x7FFFFF) + _SQRT_HALF_BITS).bitcast(Type.F32), (bits >> 23).cast(Type.F32)


def log(x: Expr) -> Expr:
    def of_parts(fraction: Expr, n: Expr) -> Expr:
        t = fraction - 1
        return ir.mul_add(n, _LN2_HIGH, ir.mul_add(n, _LN2_LOW, ir.mul_add(_polynomial(t, _LOG1P), t * t, t)))

    finite = of_parts(*_split_log(x))
    anywhere = ir.select(x > 0, ir.select(x < math.inf, finite, x), ir.select(x.equals(0), -math.inf, math.nan))
    return ir.select(~((x >= 2.0**-126) & (x < math.inf)), anywhere, of_parts(*_split_normal(x)), is_rare=True)


def rsqrt(x: Expr) -> Expr:
    """Halving the exponent gives four bits, and each of Newton's steps twice as many."""
    y, half = (0x5F375A86 - (x.bitcast(Type.I32) >> 1)).bitcast(Type.F32), x * -0.5
    for _ in range(3):
        y = ir.mul_add(y, ir.mul_add(half * y, y, 0.5), y)
    return ir.select(~((x >= 2.0**-125) & (x < math.inf)), 1 / ir.sqrt(x), y, is_rare=True)


def power(base: Expr, exponent: Expr) -> Expr:
    """The logarithm needs eight more bits than float32 has, and with float64's the exact powers come out exact."""
    if exponent.op is Op.CONST and (shortcut := _constant_power(base, exponent.attr)) is not None:
        return shortcut
    size = abs(base)
    fraction, n = (part.cast(Type.F64) for part in _split_log(size))
    s = (fraction - 1) / (fraction + 1)
    log2 = ir.mul_add(s, _polynomial(s * s, [2 / math.log(2) / k for k in range(1, 16, 2)]), n)
    at_the_ends = ir.select(size.equals(0), -math.inf, size).cast(Type.F64)
    log2 = ir.select((size > 0) & (size < math.inf), log2, at_the_ends)
    t = ir.clamp(log2 * exponent.cast(Type.F64), -160, 160)
    whole = ir.round_even(t)
    power_of_two = ((whole + (1.5 * 2**52 + 1023)).bitcast(Type.I64) << 52).bitcast(Type.F64)
    series = _polynomial(t - whole, [math.log(2) ** k / math.factorial(k) for k in range(11)])
    value = ir.select(size.equals(1) & exponent.equals(exponent), 1, (series * power_of_two).cast(Type.F32))
    is_whole = ir.floor(exponent).equals(exponent)
    is_odd = is_whole & ~ir.floor(exponent * 0.5).equals(exponent * 0.5)
    value = ir.select(is_odd, ir.copy_sign(value, base), value)
    value = ir.select((base < 0) & (size < math.inf) & ~is_whole, math.nan, value)
    return ir.select(base.equals(1) | exponent.equals(0), 1, value)


def _constant_power(base: Expr, exponent: float) -> Expr | None:
    """The exponents that models use, by multiplication and square roots."""
    if exponent in (1, 2, 3, 4):
        return math.prod([base] * (int(exponent) - 1), start=base)
    if exponent == -1:
        return 1 / base
    if abs(exponent) in (0.5, 0.75):
        root = ir.sqrt(ir.select(base.equals(-math.inf) | base.equals(0), abs(base), base))
        root = root if abs(exponent) == 0.5 else root * ir.sqrt(root)
        return root if exponent > 0 else 1 / root
    return None


def fmod(a: Expr, b: Expr) -> Expr:
    """Exact, by long division in float64: 26 bits of the quotient at a time leave room for the divisor's 24."""
    rest, divisor = abs(a).cast(Type.F64), abs(b).cast(Type.F64)
    for position in range(260, -1, -26):
        part = divisor * 2.0**position
        rest = rest - ir.trunc(rest / part) * part
    return ir.select(abs(a) < abs(b), a, ir.copy_sign(rest.cast(Type.F32), a))


@cache
def _turns_per_unit() -> ir.View:
    """For each float32 exponent, the fraction of a turn that one unit of the significand is, in 64 bits."""
    precision = 256

    def arccot(n: int) -> int:
        return sum((-1) ** k * ((1 << precision) // (2 * k + 1) // n ** (2 * k + 1)) for k in range(precision // 4))

    turn = 8 * (4 * arccot(5) - arccot(239))  # Machin's formula
    fractions = [(1 << precision + 64 + exponent - 150) // turn % 2**64 for exponent in range(256)]
    return ir.View.constant(np.array(fractions, np.uint64).view(np.int64), "turns")


def _sine(size: Expr, quarter_turns: int) -> Expr:
    """sin(size + quarter_turns × π/2)."""
    biased = ir.mul_add(size, 2 / math.pi, _WHOLE)
    x = size
    for part in _QUARTER_TURN:
        x = ir.mul_add(biased - _WHOLE, -part, x)
    near = _in_quadrant(x, biased.bitcast(Type.I32) + quarter_turns)
    # Whole turns drop out of an integer product by wrapping, at any magnitude.
    bits = size.bitcast(Type.I32)
    turns = (bits & 0x7FFFFF | 0x800000).cast(Type.I64) * _turns_per_unit()[bits >> 23 & 255]
    x = (turns >> 30).cast(Type.I32).cast(Type.F32) * (math.pi / 2**33)
    far = _in_quadrant(x, (turns + (1 << 61) >> 62).cast(Type.I32) + quarter_turns)
    return ir.select(size > _LARGEST_NEAR_ANGLE, ir.select(size < math.inf, far, math.nan), near, is_rare=True)


def _in_quadrant(x: Expr, quadrant: Expr) -> Expr:
    sine = ir.mul_add(_polynomial(x * x, _SIN) * (x * x), x, x)
    value = ir.select(quadrant << 31 < 0, _polynomial(x * x, _COS), sine)
    return (value.bitcast(Type.I32) ^ quadrant << 30 & Type.I32.limits[0]).bitcast(Type.F32)


def sin(x: Expr) -> Expr:
    return (_sine(abs(x), 0).bitcast(Type.I32) ^ x.bitcast(Type.I32) & Type.I32.limits[0]).bitcast(Type.F32)


def cos(x: Expr) -> Expr:
    return _sine(abs(x), 1)


def atan2(y: Expr, x: Expr) -> Expr:
    rise, run = abs(y), abs(x)
    is_steep = run < rise
    slope = ir.select(is_steep, run, rise) / ir.select(is_steep, rise, run)
    slope = ir.select(rise.equals(run), ir.select(run.equals(0), 0.0, 1.0), slope)
    angle = ir.mul_add(_polynomial(slope * slope, _ATAN) * (slope * slope), slope, slope)
    angle = ir.select(is_steep, math.pi / 2 - angle, angle)
    return ir.copy_sign(ir.select(x.bitcast(Type.I32) < 0, math.pi - angle, angle), y)
