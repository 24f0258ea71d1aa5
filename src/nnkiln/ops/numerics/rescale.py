"""Multiplying an integer by a real factor, rounded in each of the ways that LiteRT's reference kernels round.

A factor is held as `multiplier` × 2^(`shift` − 31), the multiplier being a Q31 fraction in [0.5, 1).
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import Array


class Rounding(Enum):
    TWICE = auto()  # gemmlowp: round the Q31 product half up, then the right shift half away from zero
    ONCE = auto()  # round the whole 64-bit product half up
    Q15 = auto()  # for 64-bit sums: round the multiplier to Q15, then the product half up
    FLOAT64 = auto()  # multiply by the factor itself in float64, and round half away from zero


def round_half_away(x: Array) -> Array:
    """C's `round`. Adding 0.5 first would be wrong just below a tie."""
    whole = np.trunc(x)
    return np.asarray(whole + np.where(np.abs(x - whole) >= 0.5, np.sign(x), 0).astype(whole.dtype))


def quantize_multiplier(factor: ArrayLike) -> tuple[Array, Array]:
    """The Q31 multiplier and the shift of each factor. Factors below 2^-32 become zero."""
    fraction, exponent = np.frexp(np.asarray(factor, np.float64))
    multiplier = round_half_away(fraction * 2.0**31).astype(np.int64)
    carried = multiplier == 1 << 31
    multiplier, shift = np.where(carried, 1 << 30, multiplier), exponent.astype(np.int64) + carried
    return np.where(shift < -31, 0, multiplier), np.where(shift < -31, 0, shift)


def doubling_high_multiply(x: Array, multiplier: ArrayLike) -> Array:
    """The Q31 product, rounded half up, in int64."""
    return np.asarray((x.astype(np.int64) * np.asarray(multiplier, np.int64) + (1 << 30)) >> 31)


def rounding_right_shift(x: Array, shift: ArrayLike) -> Array:
    """x / 2^shift, rounded half away from zero, in int64."""
    amount = np.asarray(shift, np.int64)
    return np.asarray((x.astype(np.int64) + ((1 << amount) >> 1) - ((x < 0) & (amount > 0))) >> amount)


@dataclass(frozen=True, eq=False)
class Rescale:
    """One factor, or one for each index of the last axis, with its rounding. Results are int32."""

    factors: Array  # float64, one-dimensional
    rounding: Rounding

    @staticmethod
    def of(factors: ArrayLike, rounding: Rounding = Rounding.TWICE) -> "Rescale":
        return Rescale(np.array(factors, np.float64).reshape(-1), rounding)

    @cached_property
    def fixed_point(self) -> tuple[Array, Array]:
        """The multipliers and the shifts."""
        multiplier, shift = quantize_multiplier(self.factors)
        if self.rounding is Rounding.Q15:
            multiplier = np.minimum((multiplier + (1 << 15)) >> 16, 0x7FFF)
        return multiplier, shift

    def apply(self, x: Array) -> Array:
        multiplier, shift = self.fixed_point
        wide = np.asarray(x).astype(np.int64)
        match self.rounding:
            case Rounding.TWICE:
                scaled_up = (wide << np.maximum(shift, 0)).astype(np.int32)
                result = rounding_right_shift(doubling_high_multiply(scaled_up, multiplier), np.maximum(-shift, 0))
            case Rounding.ONCE | Rounding.Q15:
                total_shift = (31 if self.rounding is Rounding.ONCE else 15) - shift
                result = (wide * multiplier + ((1 << total_shift) >> 1)) >> total_shift
            case Rounding.FLOAT64:
                result = np.clip(round_half_away(wide * self.factors), -(2**31), 2**31 - 1)
        return np.asarray(result.astype(np.int32).reshape(wide.shape))
