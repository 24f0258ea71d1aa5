"""The NumPy rescale and its expansion for back ends, against the definitions in exact fractions."""

import math
from fractions import Fraction

import numpy as np
import pytest

from nnkiln.compiler import ir
from nnkiln.compiler.ir.rescaling import expand_rescale, unguarded_rescale
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.ops.numerics.rescale import Rescale, Rounding, quantize_multiplier, round_half_away

FACTORS = [0, 2**-33, 2**-31, 3e-7, 2**-10, 0.099, 0.25, 1 / 3, 0.5, 1 - 2**-40, 1, 1.5, 7.3]
VALUES = [0, *(sign * x for x in (1, 2, 3, 5, 6, 511, 512, 1536, 1_666_667, 2**27, 2**28 - 1) for sign in (1, -1))]


def half_up(x):
    return math.floor(x + Fraction(1, 2))


def half_away(x):
    return half_up(x) if x >= 0 else -half_up(-x)


def defined(x, factor, rounding):
    multiplier, shift = map(int, quantize_multiplier(factor))
    match rounding:
        case Rounding.TWICE:
            return half_away(Fraction(half_up(Fraction(x * multiplier << max(shift, 0), 2**31)), 2 ** max(-shift, 0)))
        case Rounding.ONCE:
            return half_up(Fraction(x * multiplier, 2 ** (31 - shift)))
        case Rounding.Q15:
            return half_up(Fraction(x * min(half_up(Fraction(multiplier, 2**16)), 0x7FFF), 2 ** (15 - shift)))
        case Rounding.FLOAT64:
            return half_away(Fraction(x * float(factor)))


def test_multipliers():
    multipliers, shifts = quantize_multiplier([0, 2**-33, 0.75, 1 - 2**-40, 6])
    assert multipliers.tolist() == [0, 0, 3 << 29, 1 << 30, 3 << 29]
    assert shifts.tolist() == [0, 0, 0, 1, 3]


def test_the_float_just_below_a_tie_rounds_down():
    below = np.nextafter(np.float32(0.5), np.float32(0))
    assert round_half_away(np.array([below, -below, 0.5, -0.5, 2.5], np.float32)).tolist() == [0, 0, 1, -1, 3]


@pytest.mark.parametrize("rounding", Rounding)
def test_apply(rounding):
    actual = Rescale.of(FACTORS, rounding).apply(np.tile(np.array(VALUES)[:, None], len(FACTORS)))
    assert actual.tolist() == [[defined(x, factor, rounding) for factor in FACTORS] for x in VALUES]


@pytest.mark.parametrize("rounding", [Rounding.TWICE, Rounding.ONCE, Rounding.Q15])  # floats do not fold
def test_expansion(rounding):
    x, channel = ir.variable(ir.Type.I32), ir.loop_index(len(FACTORS))
    expanded = expand_rescale(unguarded_rescale(x, Rescale.of(FACTORS, rounding), channel))
    for number, factor in enumerate(FACTORS):
        folded = [substitute(expanded, {x: ir.const(value), channel: ir.const(number)}).attr for value in VALUES]
        assert folded == [defined(value, factor, rounding) for value in VALUES]
