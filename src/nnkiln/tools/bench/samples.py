"""Seeded inputs, for when a user has none to give."""

from collections.abc import Iterable

import numpy as np

from nnkiln.graph import Array, DType, Tensor, memory


def sample_inputs(tensors: Iterable[Tensor], seed: int = 0) -> list[Array]:
    """Floats from −1 to 1, and narrow integers over their whole range.

    Wider integers tend to be indices, and booleans masks, so they are zero.
    """
    random = np.random.default_rng(seed)

    def sample(tensor: Tensor) -> Array:
        dtype = tensor.dtype
        memory.require(tensor.nbytes + 8 * tensor.size * dtype.is_float, f"a sample of {tensor}")
        if dtype.is_float:
            return random.uniform(-1, 1, tensor.shape).astype(dtype.numpy)
        if dtype.is_integer and dtype.bits <= 16:
            return random.integers(*dtype.limits, tensor.shape, dtype.numpy, endpoint=True)
        return np.full(tensor.shape, b"" if dtype is DType.STRING else 0, dtype.numpy)

    return [sample(tensor) for tensor in tensors]
