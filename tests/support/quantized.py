"""Quantised tensors with random parameters, and inputs that hold every code."""

import numpy as np

from nnkiln.graph import DType
from support.models import given, tensor

BYTES = [DType.INT8, DType.UINT8]
NARROW = [*BYTES, DType.INT16]
SPECIAL_FLOATS = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-40, -1e-40, 1e30, -1e30]


def random_quantized(dtype, rng, *shape, reach=(0.5, 16)):
    """The width of its real range is within `reach`. A third of the 8-bit zero points are at an end of the type."""
    least, greatest = dtype.limits
    zero_point = rng.choice([least, greatest, *rng.integers(least, greatest, 4)]) if dtype.bits == 8 else 0
    return tensor(dtype, *shape, scale=np.exp(rng.uniform(*np.log(reach))) / (greatest - least), zero_point=zero_point)


def all_codes(like):
    least, greatest = like.dtype.limits
    return given(np.arange(least, greatest + 1), like)


def all_pairs(first, second):
    """Two inputs that broadcast to every pair of 8-bit codes, or to as many pairs spread over a wider type."""
    codes = np.linspace(*first.dtype.limits, 256).round()
    return [given(codes[:, None], first), given(codes, second)]
