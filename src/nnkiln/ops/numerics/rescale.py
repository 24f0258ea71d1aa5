"""Multiplying an integer by a real factor, rounded in each of the ways that LiteRT's reference kernels round.

A factor is held as `multiplier` × 2^(`shift` − 31), the multiplier being a Q31 fraction in [0.5, 1). Where LiteRT's
fixed point would overflow, the product is rounded as FLOAT64 instead. So every result is right, or saturates at int32.
"""

from enum import Enum, auto
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from nnkiln.graph import Array
from nnkiln.graph.frozen import frozen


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


@frozen(eq=False)
class Rescale:
    """One factor, or one for each index of the last axis, with its rounding. Results are int32."""

    factors: Array  # float64, one-dimensional
    rounding: Rounding

    @staticmethod
    def of(factors: ArrayLike, rounding: Rounding = Rounding.TWICE) -> "Rescale":
        return Rescale(np.array(factors, np.float64).reshape(-1), rounding)

    @cached_property
    def fixed_point(self) -> tuple[Array, Array]:
        """The multipliers and the shifts. Both are zero for a factor that is too large for this rounding."""
        multiplier, shift = (np.where(self._is_too_large, 0, part) for part in self._quantized)
        if self.rounding is Rounding.Q15:
            multiplier = np.minimum((multiplier + (1 << 15)) >> 16, 0x7FFF)
        return multiplier, shift

    @cached_property
    def _quantized(self) -> tuple[Array, Array]:
        return quantize_multiplier(self.factors)

    @cached_property
    def _is_too_large(self) -> Array:
        return self._quantized[1] > (14 if self.rounding is Rounding.Q15 else 30)

    @cached_property
    def safe_inputs(self) -> tuple[Array, Array]:
        """For each factor, the least and the greatest input at which its fixed point does not overflow."""
        multiplier, shift = self.fixed_point
        if self.rounding is Rounding.TWICE:
            reach = 1 << 31 - np.maximum(shift, 0)
        else:  # the product has 64 bits, and the result 32
            product_bits = np.minimum(31 + self._point - shift, 62)
            reach = ((1 << product_bits) - (1 << product_bits - 31)) // np.maximum(np.abs(multiplier), 1)
        return np.where(self._is_too_large, 0, -reach), np.where(self._is_too_large, 0, reach - 1)

    @property
    def in_float64(self) -> "Rescale":
        return Rescale(self.factors, Rounding.FLOAT64)

    @property
    def _point(self) -> int:
        """The multiplier's bits after the point."""
        return 15 if self.rounding is Rounding.Q15 else 31

    def apply(self, x: Array) -> Array:
        wide = np.asarray(x).astype(np.int64)
        if not wide.size:  # as when a shape rule tries a formula out
            return wide.astype(np.int32)
        if self.rounding is Rounding.FLOAT64:
            result = np.clip(round_half_away(wide * self.factors), -(2**31), 2**31 - 1)
        else:
            result, (least, greatest) = self._in_fixed_point(wide), self.safe_inputs
            if wide.min() < least.max() or wide.max() > greatest.min():
                result = np.where((least <= wide) & (wide <= greatest), result, self.in_float64.apply(wide))
        return np.asarray(result.astype(np.int32).reshape(wide.shape))

    def _in_fixed_point(self, x: Array) -> Array:
        multiplier, shift = self.fixed_point
        if self.rounding is Rounding.TWICE:
            high = doubling_high_multiply(x << np.maximum(shift, 0), multiplier)
            return rounding_right_shift(high, np.maximum(-shift, 0))
        total_shift = self._point - shift
        return np.asarray((x * multiplier + ((1 << total_shift) >> 1)) >> total_shift)
