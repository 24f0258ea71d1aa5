"""The float types that NumPy lacks, bfloat16 and the two of eight bits, to and from float32."""

from functools import cache

import numpy as np

from nnkiln.graph.dtypes import Array, DType

TYPES = frozenset({DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2})
_SIGN_BIT = 0x80
_NAN = 0x7F  # in both types of eight bits


def decode(data: Array, dtype: DType) -> Array:
    if dtype is DType.BFLOAT16:
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    values: Array = _float8_values(dtype)[data]
    return values


def encode(values: Array, dtype: DType) -> Array:
    """Rounds to the nearest, ties to even. What is too large becomes infinity, or NaN in the type that has none."""
    if dtype is DType.BFLOAT16:
        bits = values.view(np.uint32)
        rounded = np.where(np.isnan(values), bits | 0x400000, bits + 0x7FFF + (bits >> 16 & 1))
        return (rounded >> 16).astype("<u2").view(np.uint8)
    positive = _float8_values(dtype)[:_SIGN_BIT]
    finite = positive[np.isfinite(positive)]
    steps = np.append(finite, 2 * finite[-1] - finite[-2])  # the code after the greatest is the one for overflow
    midpoints = (steps[:-1] + steps[1:]) / 2
    down, up = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))
    codes: Array = np.where(np.isnan(values), _NAN, np.where(down % 2, up, down)) + _SIGN_BIT * np.signbit(values)
    return codes.astype(np.uint8)


@cache
def _float8_values(dtype: DType) -> Array:
    codes = np.arange(256, dtype=np.uint16)
    if dtype is DType.FLOAT8_E5M2:
        return (codes << 8).view(np.float16).astype(np.float32)
    # Moved into a float16's fields, the exponent's bias is 15 where it should be 7.
    values = ((codes & _SIGN_BIT) << 8 | (codes & 0x7F) << 7).view(np.float16).astype(np.float32) * 256
    return np.where(codes & 0x7F == _NAN, np.float32("nan"), values)
