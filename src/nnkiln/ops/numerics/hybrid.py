"""Hybrid arithmetic: float activations are quantised to 8 bits as they arrive, row by row, to meet integer weights."""

import numpy as np

from nnkiln.graph import Array
from nnkiln.ops.numerics.rescale import round_half_away

SYMMETRIC_LIMITS = (-127, 127)
ASYMMETRIC_LIMITS = (-128, 127)


def quantize_rows(x: Array, asymmetric: bool, row_rank: int = 1) -> tuple[Array, Array]:
    """Whole numbers, less their row's zero point, and each row's scale: both float32, with a product close to `x`.

    A row is the last `row_rank` axes, which the scales keep with size 1.
    """
    axes = tuple(range(x.ndim - row_rank, x.ndim))
    least = np.fmin.reduce(x, axes, keepdims=True, initial=0)
    greatest = np.fmax.reduce(x, axes, keepdims=True, initial=0)
    if not asymmetric:
        reach = np.where(least == greatest, np.float32(127), np.maximum(-least, greatest))
        return _rounded(x * (127 / reach), SYMMETRIC_LIMITS), reach / 127
    low, high = least.astype(np.float64), greatest.astype(np.float64)
    step = np.where(low == high, 1, (high - low) / 255)
    # The zero point is worked out from whichever end of the range loses less to rounding.
    from_low = 128 - low / step < 127 + high / step
    zero_point = _rounded(np.where(from_low, -128 - low / step, 127 - high / step), ASYMMETRIC_LIMITS)
    scales = step.astype(np.float32)
    return _rounded(zero_point + round_half_away(x * (1 / scales)), ASYMMETRIC_LIMITS) - zero_point, scales


def _rounded(x: Array, limits: tuple[int, int]) -> Array:
    return np.asarray(np.fmin(np.fmax(round_half_away(x), limits[0]), limits[1]), np.float32)
