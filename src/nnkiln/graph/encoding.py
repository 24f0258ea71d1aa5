"""Between a constant's stored bytes and a NumPy array of its elements."""

import numpy as np

from nnkiln.graph.dtypes import Array, DType, Shape


def decode(data: Array, dtype: DType, shape: Shape) -> Array:
    """The elements that the bytes `data` hold: a view of them wherever the type allows."""
    return data.view(dtype.numpy).reshape(shape)


def encode(value: Array, dtype: DType) -> Array:
    """The bytes that store `value`."""
    return np.ascontiguousarray(value, dtype.numpy).reshape(-1).view(np.uint8)
