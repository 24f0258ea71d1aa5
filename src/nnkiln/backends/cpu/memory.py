"""Arrays that start on a cache line, so that no vector load straddles two."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from nnkiln.graph import Array

ALIGNMENT = 64


def aligned_zeros(shape: Sequence[int], dtype: DTypeLike = np.uint8) -> Array:
    nbytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes].view(dtype).reshape(shape)


def aligned(array: Array) -> Array:
    """`array` itself if it is aligned and contiguous, and else a copy that is."""
    if array.flags.c_contiguous and array.ctypes.data % ALIGNMENT == 0:
        return array
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
