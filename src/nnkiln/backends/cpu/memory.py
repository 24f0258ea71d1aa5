"""Arrays that start on a cache line, so that no vector load straddles two."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from nnkiln.cache import weights
from nnkiln.graph import Array

ALIGNMENT = 64


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def as_constant(array: Array) -> Array:
    """What an image holds of it: the weight store's, which may lie in the model as it is; or else an aligned one."""
    if (stored := weights.shared(array)) is not None:
        return stored
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
