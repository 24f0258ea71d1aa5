"""The activation that many operators carry as an option. It is always a clamp."""

import math

import numpy as np

from nnkiln.graph import Array, Tensor
from nnkiln.ops.node import Node

NO_ACTIVATION = {"fused_activation_function": "NONE"}

_REAL_RANGES = {
    "NONE": (-math.inf, math.inf),
    "RELU": (0.0, math.inf),
    "RELU_N1_TO_1": (-1.0, 1.0),
    "RELU6": (0.0, 6.0),
}


def activation_range(node: Node, output: Tensor | None = None) -> tuple[float, float]:
    """The clamp's limits as values of `output`. Shape rules call this too, to refuse an unknown activation."""
    output = output or node.output
    name = node.options.get("fused_activation_function", "NONE")
    if name not in _REAL_RANGES:
        node.refuse(f"the fused activation {name} is none of {', '.join(_REAL_RANGES)}")
    low, high = _REAL_RANGES[name]
    if not output.dtype.is_integer:
        return low, high
    least, greatest = output.dtype.limits
    return (
        least if math.isinf(low) else min(max(least, _stored(low, output)), greatest),
        greatest if math.isinf(high) else max(min(greatest, _stored(high, output)), least),
    )


def clamp(x: Array, limits: tuple[float, float]) -> Array:
    """NaN passes through, as it does in `std::min(std::max(x, low), high)`."""
    return np.asarray(np.minimum(np.maximum(x, limits[0]), limits[1]))


def _stored(real: float, tensor: Tensor) -> int:
    if not tensor.scale > 0 or tensor.dtype.bits > 16:
        return int(real)
    steps = float(np.float32(min(abs(real / tensor.scale), 2.0**31)))  # as a float32 division rounds
    return tensor.zero_point + int(math.copysign(steps + 0.5, real / tensor.scale))
