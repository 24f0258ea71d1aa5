"""Convolutions and dense layers, all seen as groups of matrices that multiply patches of their input."""

import math

import numpy as np

from nnkiln.graph import OMITTED, Array, DType, Shape, Subgraph
from nnkiln.graph.frozen import frozen

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")


@frozen(eq=False)
class Layer:
    name: str
    weights: Array  # as the operator has them
    bias: Array
    groups: int

    @property
    def data_at(self) -> int:
        return 2 if self.name == "TRANSPOSE_CONV" else 0

    @property
    def bias_at(self) -> int:
        return 3 if self.name == "TRANSPOSE_CONV" else 2

    @property
    def axis(self) -> int:
        """Of the weights' output channels."""
        return 3 if self.name == "DEPTHWISE_CONV_2D" else 0

    @property
    def taps(self) -> int:
        return math.prod(self.weights.shape[1:-1])

    @property
    def depth(self) -> int:
        """The input channels of a group."""
        return 1 if self.axis else self.weights.shape[-1]

    @property
    def matrices(self) -> Array:
        """[groups, their output channels, their input channels, taps]"""
        by_output = self.weights.swapaxes(0, self.axis)
        return by_output.reshape(self.groups, -1, self.taps, self.depth).swapaxes(2, 3)

    def arranged(self, matrices: Array) -> Array:
        """Back from `matrices`."""
        shape: Shape = self.weights.swapaxes(0, self.axis).shape
        by_tap = matrices.reshape(self.groups, -1, self.depth, self.taps).swapaxes(2, 3)
        return by_tap.reshape(shape).swapaxes(0, self.axis)

    def columns(self, patches: Array) -> Array:
        """From [rows, taps, channels] to [groups, rows, their input channels × taps]."""
        by_group = patches.reshape(len(patches), self.taps, self.groups, self.depth).transpose(2, 0, 3, 1)
        return np.ascontiguousarray(by_group).reshape(self.groups, len(patches), -1)


def layers_of(graph: Subgraph) -> dict[int, Layer]:
    """By their operators' indices, those whose weights and bias are finite float32 constants."""
    layers = {}
    for index, op in enumerate(graph.operators):
        if op.name not in LAYERS:
            continue
        is_transposed = op.name == "TRANSPOSE_CONV"
        x, weights = graph.tensors[op.inputs[2 * is_transposed]], graph.tensors[op.inputs[1]]
        given = [weights, *(graph.tensors[n] for n in op.inputs[2 + is_transposed :] if n != OMITTED)]
        if any(t.dtype is not DType.FLOAT32 for t in (x, *given)) or x.data is not None:
            continue
        values = [t.value for t in given if t.value is not None and not t.is_variable and t.size]
        if len(values) < len(given) or not all(np.isfinite(value).all() for value in values):
            continue
        is_depthwise, channels = op.name == "DEPTHWISE_CONV_2D", x.shape[-1] if x.shape else 0
        if op.name in LAYERS[:2] and (not channels or -1 in (x.shape_signature or ())[3:]):
            channels = weights.shape[3] // (op.options.get("depth_multiplier") or 1)
        groups = channels if is_depthwise else channels // weights.shape[3] if op.name == "CONV_2D" else 1
        bias = values[1].reshape(-1) if values[1:] else np.zeros(weights.shape[3 * is_depthwise], np.float32)
        if groups and not len(bias) % groups:
            layers[index] = Layer(op.name, values[0], bias, groups)
    return layers
