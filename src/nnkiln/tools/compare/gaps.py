"""How far two arrays of one shape lie apart. Every comparison of outputs rests on these."""

import math

import numpy as np

from nnkiln.graph import Array

FLOAT_TOLERANCE = 1e-4  # the numeric contract's, as a share of an output's magnitude


def unequal(first: Array, second: Array) -> Array:
    """NaN is as good as NaN."""
    return np.asarray((first != second) & ((first == first) | (second == second)))


def gaps(first: Array, second: Array) -> Array:
    """For each unequal pair a positive distance, which is infinite unless both are finite numbers."""
    differs = unequal(first, second)
    if not {first.dtype.kind, second.dtype.kind} <= set("biufc"):
        return np.full(np.count_nonzero(differs), math.inf)
    with np.errstate(all="ignore"):
        distances = np.abs(_widened(first[differs]) - _widened(second[differs]))
    distances[distances == 0] = 1  # float64 cannot tell all 64-bit integers apart
    return np.where(np.isnan(distances), math.inf, distances)


def largest_gap(first: Array, second: Array) -> float:
    return float(gaps(first, second).max(initial=0)) if first.shape == second.shape else math.inf


def finite_magnitudes(array: Array) -> Array:
    magnitudes: Array = np.abs(_widened(array[np.isfinite(array)]))
    return magnitudes


def magnitude(array: Array) -> float:
    return float(finite_magnitudes(array).max(initial=0))


def _widened(array: Array) -> Array:
    return array.astype(np.promote_types(array.dtype, np.float64))
