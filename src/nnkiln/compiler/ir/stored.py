"""A matrix of small integers with their scales, for kernels that read a large layer's weights as the model has them."""

from collections.abc import Callable

import numpy as np

from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen

GRAIN = 32  # that the depth and the blocks are multiples of


@frozen(eq=False)
class StoredMatrix:
    """weight[channel, k] = (field − 2^(bits − 1)) × scale + shift, with a scale and a shift for each block of a row."""

    channels: int
    depth: int
    kind: DType  # in the model
    bits: int  # 2, 4 or 8
    block: int
    has_shifts: bool
    has_half_factors: bool  # float16 holds them all
    # For some channels: their unsigned fields as bytes, the first in the lowest bits; and [channel, 1 or 2, block].
    fields: Callable[[slice], Array]
    factors: Callable[[slice], Array]
    source: Array  # the model's bytes of the fields
    factor_source: object  # plain data that says as much as the factors do

    @property
    def form(self) -> tuple[int, ...]:
        """All that a kernel's code depends on."""
        return self.channels, self.depth, self.bits, self.block, self.has_shifts, self.has_half_factors

    def dense(self) -> Array:
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)
        fields = self.fields(slice(None))[..., None] >> shifts & (1 << self.bits) - 1
        whole = fields.reshape(self.channels, -1, self.block) - np.float32(1 << self.bits - 1)
        factors = self.factors(slice(None))[..., None]
        weights: Array = whole * factors[:, 0] + (factors[:, 1] if self.has_shifts else 0)
        return weights.reshape(self.channels, self.depth)
