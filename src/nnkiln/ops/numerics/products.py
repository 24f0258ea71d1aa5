"""Matrix products in slices. Nothing can interrupt one call of NumPy, and a product of large matrices takes hours."""

import numpy as np

from nnkiln.graph import Array

_MOST_AT_ONCE = 1 << 32  # multiply-adds
_WITHOUT_BLAS = 32  # times slower


def matmul(a: Array, b: Array) -> Array:
    """`a @ b`, where both have at least two axes."""
    most = _MOST_AT_ONCE // (1 if a.dtype.char in "fd" else _WITHOUT_BLAS)
    if a.size * b.size <= most * max(a.shape[-1], 1):
        return np.asarray(a @ b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = np.empty((*batch, a.shape[-2], b.shape[-1]), np.result_type(a, b))
    _fill(result, np.broadcast_to(a, batch + a.shape[-2:]), np.broadcast_to(b, batch + b.shape[-2:]), most)
    return result


def _fill(result: Array, a: Array, b: Array, most: int) -> None:
    if result.size * a.shape[-1] <= most or result.size == 1:
        np.matmul(a, b, out=result)
        return
    axis, rows = int(np.argmax(result.shape)), result.ndim - 2
    lefts = (a, a) if axis == rows + 1 else np.array_split(a, 2, axis)
    rights = (b, b) if axis == rows else np.array_split(b, 2, axis)
    for part, left, right in zip(np.array_split(result, 2, axis), lefts, rights, strict=True):
        _fill(part, left, right, most)
