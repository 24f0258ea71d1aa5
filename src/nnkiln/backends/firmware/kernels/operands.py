"""What the DSP and Helium kernels share: which filters they take, and their weights and biases as bytes in flash."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnkiln.backends.firmware.constants import Narrower
from nnkiln.compiler.ir import Contraction, Depthwise, Filter, Type, variable
from nnkiln.compiler.ir.rewrite import substitute
from nnkiln.compiler.zero_points import centred_weights, initial_sums, sum_type
from nnkiln.graph import Array, DType
from nnkiln.graph.frozen import frozen

DEPTHWISE_CHANNELS = 4  # in one step


def has_fast_kernel(kernel: Filter, narrow: Narrower) -> bool:
    source, weights = kernel.input, kernel.weights
    if sum_type(kernel) is not Type.I32 or weights.value is None or weights.dtype not in (DType.INT8, DType.UINT8):
        return False
    if source.dtype not in (DType.INT8, DType.UINT8, DType.INT16) or (source.shape[3] > 1 and source.strides[3] != 1):
        return False
    if not source.dtype.limits[0] <= kernel.input_zero_point <= source.dtype.limits[1]:
        return False
    if np.ptp(channel_rows(kernel)) > 255:
        return False
    if bits := narrow.packed_bits(weights.buffer):
        scaled = channel_rows(kernel) << 8 - bits
        is_safe = int(np.abs(scaled).sum(axis=1).max()) << source.dtype.bits - 1 < 1 << 31
        is_signed = source.dtype is not DType.UINT8 and scaled.min() >= -128 and scaled.max() <= 127
        if isinstance(kernel, Depthwise) or not (is_safe and is_signed):
            return False
    if isinstance(kernel, Depthwise):
        return kernel.multiplier == 1 and source.shape[3] % DEPTHWISE_CHANNELS == 0
    return isinstance(kernel, Contraction) and kernel.groups == 1 and weights.shape[0] == 1


def channel_rows(kernel: Filter) -> Array:
    """Each output channel's weights, less their zero point."""
    axis = 2 if isinstance(kernel, Depthwise) else 1
    rows = np.moveaxis(centred_weights(kernel), axis, 0).reshape(kernel.output.shape[3], -1)
    return rows if rows.dtype.kind == "f" else rows.astype(np.int64)


def with_narrow_sums(kernel: Filter) -> Filter:
    total = variable(sum_type(kernel), kernel.accumulator.bounds)
    value = substitute(kernel.value, {kernel.accumulator: total.cast(kernel.accumulator.type)})
    return replace(kernel, accumulator=total, value=value)


@frozen
class Operands:
    kernel: Filter  # whose accumulator is an I32 that includes the bias, if that could be taken out of its value
    starts: Array  # int32, of each channel's sum
    weights: Array  # [channel, depth], as bytes
    weight_zero_point: int

    @staticmethod
    def of(kernel: Filter, depth: int, dtype: DType = DType.INT8) -> "Operands":
        """With weights of `dtype`, filled up to `depth` with ones that add nothing."""
        rows = channel_rows(kernel)
        rows = np.pad(rows, ((0, 0), (0, depth - rows.shape[1])))
        least, greatest = dtype.limits
        zero_point = 0 if least <= rows.min() and rows.max() <= greatest else least - int(rows.min())
        kernel, starts = initial_sums(kernel, centred_weights(kernel))
        kernel = with_narrow_sums(kernel)
        return Operands(kernel, starts.astype("<i4").reshape(-1), (rows + zero_point).astype(np.uint8), zero_point)

    def in_blocks(self, size: int, steps: list[int], fields: int) -> Array:
        """For each `size` channels: their starts, and then for each step that many weights of each channel in turn.

        Narrow weights of `fields` steps in a row share their bytes, the first in the highest bits.
        """
        numbers, bits = np.repeat(np.arange(len(steps)), steps), 8 // fields
        parts = (self.weights[:, numbers % fields == at] & (1 << bits) - 1 for at in range(fields))
        packed: Any = np.sum([part << 8 - bits * (1 + at) for at, part in enumerate(parts)], axis=0, dtype=np.uint8)
        orders, blocks = dict[int, Array](), []
        for first in range(0, len(packed), size):
            block = packed[first : first + size]
            if len(block) not in orders:
                orders[len(block)] = np.argsort(np.tile(numbers[numbers % fields == 0], len(block)), kind="stable")
            blocks += [self.starts[first : first + size].view(np.uint8), block.reshape(-1)[orders[len(block)]]]
        return np.concatenate(blocks)
