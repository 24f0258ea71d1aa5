"""Circle's INSTANCE_NORM and RMS_NORM: y = gamma × (x − mean) / √(variance + epsilon) + beta.

RMS_NORM takes the mean for zero, and only older files give it a beta. No Circle runtime computes either on quantised
data, so that is ours to define: exact integer sums, then the formula in float64, which every target rounds alike.
"""

import math
from dataclasses import dataclass

import numpy as np

from nnkiln.graph import Array, DType, Shape, Tensor
from nnkiln.ops.fused_activation import NO_ACTIVATION, activation_range, clamp
from nnkiln.ops.movement import QUANTIZED
from nnkiln.ops.node import Node
from nnkiln.ops.registry import Shapes, define
from nnkiln.ops.rescale import round_half_away

_TYPES = (DType.FLOAT32, *QUANTIZED)
_DEFAULTS = {"epsilon": 0.0, **NO_ACTIVATION}


@dataclass(frozen=True)
class Normalization:
    axes: Shape  # that the statistics are taken over
    channel_axis: int  # that gamma and beta run along
    is_centred: bool
    count: int  # of elements in each statistic

    @staticmethod
    def of(node: Node) -> "Normalization":
        x = node.input(0)
        if node.name == "RMS_NORM":
            last = node.axis(-1, x.rank)
            return Normalization((last,), last, False, x.shape[last])
        node.require_rank(x, 3, 4)
        axes, channel_axis = ((1, 2), 3) if x.rank == 4 else ((2,), 1)  # NHWC, but NCL
        return Normalization(axes, channel_axis, True, math.prod(x.shape[axis] for axis in axes))


def steps_of(tensor: Tensor) -> tuple[Array, Array]:
    """The scales, as float64, and the zero points that give a tensor's real values."""
    if tensor.dtype.is_float or tensor.quantization is None:
        return np.ones(1), np.zeros(1, np.int64)
    return tensor.quantization.scales.astype(np.float64), tensor.quantization.zero_points


def _shapes(node: Node) -> Shapes:
    x, epsilon = node.input(0), node.options["epsilon"]
    channels = x.shape[Normalization.of(node).channel_axis]
    node.require_type(node.output, x.dtype)
    node.require(0 <= epsilon < math.inf, f"epsilon is {epsilon}")
    if x.dtype.is_integer:
        node.require_quantized(x, node.output)
        node.require(epsilon > 0, "epsilon must be positive for quantised data")
    for parameter in map(node.input, range(1, len(node.inputs))):
        is_vector = parameter.size in (1, channels) and parameter.size == max(parameter.shape, default=1)
        node.require(is_vector, f"{parameter} must have one element, or one for each of {channels} channel(s)")
        node.require_type(parameter, *([DType.FLOAT32] if x.dtype.is_float else [*QUANTIZED, DType.INT32, DType.INT64]))
        if x.dtype.is_integer:
            quantization = parameter.quantization
            is_usable = quantization and not quantization.block_size and np.isfinite(quantization.scales).all()
            node.require(is_usable, f"{parameter} needs a finite scale, or one for each channel")
    activation_range(node)
    return [x.shape]


@define("INSTANCE_NORM", _shapes, types=_TYPES, inputs=3, defaults=_DEFAULTS)
@define("RMS_NORM", _shapes, types=_TYPES, inputs=(2, 3), defaults=_DEFAULTS)
def _normalize(node: Node, x: Array, *parameters: Array) -> Array:
    norm, output = Normalization.of(node), node.output

    def mean_of(values: Array) -> Array:
        return np.asarray(values.sum(norm.axes, keepdims=True) / norm.count)

    def real(position: int) -> Array:
        scales, zero_points = steps_of(node.input(position))
        values = (parameters[position - 1].reshape(-1).astype(np.float64) - zero_points) * scales
        return np.asarray(values.reshape(-1, *[1] * (x.ndim - 1 - norm.channel_axis)))

    if output.dtype.is_float:
        x = x.astype(np.float64)
        x = x - mean_of(x) if norm.is_centred else x
        normal = x / np.sqrt(mean_of(x * x) + node.options["epsilon"])
    else:
        x, scale = x.astype(np.int64) - node.input(0).zero_point, node.input(0).scale
        mean = mean_of(x) if norm.is_centred else 0.0
        variance = np.maximum(mean_of(x * x) - mean * mean, 0.0) * (scale * scale)
        normal = (x - mean) * (scale / np.sqrt(variance + node.options["epsilon"]))
    y = normal * real(1) + real(2) if len(parameters) == 2 else normal * real(1)
    if output.dtype.is_integer:
        y = round_half_away(y / output.scale) + output.zero_point
    return clamp(y, activation_range(node))
