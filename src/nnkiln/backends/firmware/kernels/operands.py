"""What the DSP and Helium kernels share: which filters they take, and their weights and biases as bytes in flash.

The kernels multiply inputs as they are stored, and a tap off the image reads the input's zero point z. So each sum
starts from its bias less z × Σ weights.
"""

from dataclasses import dataclass, replace

import numpy as np

from nnkiln.backends.cpu.kernels.operands import centred_weights
from nnkiln.backends.firmware.kernels.scalar import sum_type
from nnkiln.compiler.ir import Contraction, Depthwise, Filter, Op, Type, variable
from nnkiln.compiler.ir.rewrite import substitute, walk
from nnkiln.graph import Array, DType

DEPTHWISE_CHANNELS = 4  # in one step


def has_fast_kernel(kernel: Filter) -> bool:
    source, weights = kernel.input, kernel.weights
    if sum_type(kernel) is not Type.I32 or weights.value is None or weights.dtype not in (DType.INT8, DType.UINT8):
        return False
    if source.dtype not in (DType.INT8, DType.UINT8, DType.INT16) or (source.shape[3] > 1 and source.strides[3] != 1):
        return False
    if not source.dtype.limits[0] <= kernel.input_zero_point <= source.dtype.limits[1]:
        return False
    if np.ptp(_rows(kernel)) > 255:
        return False
    if isinstance(kernel, Depthwise):
        return kernel.multiplier == 1 and source.shape[3] % DEPTHWISE_CHANNELS == 0
    return isinstance(kernel, Contraction) and kernel.groups == 1 and weights.shape[0] == 1


def _rows(kernel: Filter) -> Array:
    """Each output channel's weights, less their zero point."""
    axis = 2 if isinstance(kernel, Depthwise) else 1
    return np.moveaxis(centred_weights(kernel, axis), axis, 0).reshape(kernel.output.shape[3], -1).astype(np.int64)


@dataclass(frozen=True)
class Operands:
    kernel: Filter  # whose accumulator is an I32 that includes the bias, if that could be taken out of its value
    starts: Array  # int32, of each channel's sum
    weights: Array  # [channel, depth], as bytes
    weight_zero_point: int

    @staticmethod
    def of(kernel: Filter, depth: int, dtype: DType = DType.INT8) -> "Operands":
        """With weights of `dtype`, filled up to `depth` with ones that add nothing."""
        rows = _rows(kernel)
        rows = np.pad(rows, ((0, 0), (0, depth - rows.shape[1])))
        least, greatest = dtype.limits
        zero_point = 0 if least <= rows.min() and rows.max() <= greatest else least - int(rows.min())
        kernel, bias = _without_bias(kernel)
        starts = (bias - kernel.input_zero_point * rows.sum(axis=1)).astype("<i4")
        return Operands(kernel, starts, (rows + zero_point).astype(np.uint8), zero_point)

    def block(self, channels: slice, steps: list[int]) -> Array:
        """The starts of some channels, and then for each step that many weights of each channel in turn."""
        pieces = np.split(self.weights[channels], np.cumsum(steps)[:-1], axis=1)
        return np.concatenate([self.starts[channels].view(np.uint8), *(piece.reshape(-1) for piece in pieces)])


def _without_bias(kernel: Filter) -> tuple[Filter, Array]:
    accumulator, channel = kernel.accumulator, kernel.indices[3]
    replaced, bias = accumulator, np.zeros(channel.extent, np.int64)
    users = [node for node in walk(kernel.value) if accumulator in node.args]
    if len(users) == 1 and users[0].op is Op.LINEAR and users[0].type is Type.I32:
        rest = users[0] - accumulator
        if rest.op is Op.LOAD and rest.attr.data is not None and rest.args == (channel,):
            replaced, bias = users[0], rest.attr.data[: channel.extent].astype(np.int64)
    total = variable(Type.I32, replaced.bounds)
    value = substitute(kernel.value, {replaced: total.cast(replaced.type)})
    return replace(kernel, accumulator=total, value=value), bias
