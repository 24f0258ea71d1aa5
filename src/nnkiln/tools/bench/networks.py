"""Well-known architectures with seeded weights, so that anyone can time the same models without fetching a file."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnkiln.graph import DType, Model, Quantization, Shape, Tensor
from nnkiln.ops.builder import GraphBuilder

_STEP = 6 / 255  # of every quantised activation
# Of MobileNetV2's stages: expansion, channels, blocks and the first stride.
_INVERTED_RESIDUALS = [
    (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1),
]  # fmt: skip


class _Layers:
    """Weights are scaled so that activations keep their size."""

    def __init__(self, dtype: DType) -> None:
        self.b, self._dtype, self._random = GraphBuilder(), dtype, np.random.default_rng(0)

    def like(self, shape: Shape = (), activation: str = "NONE") -> Tensor:
        quantization = Quantization.of(_STEP, 0 if activation == "NONE" else -128)
        return Tensor("input", self._dtype, shape, None if self._dtype.is_float else quantization)

    def channels(self, x: int) -> int:
        return self.b.tensors[x].shape[-1]

    def _weighted(self, name: str, x: int, shape: Shape, axis: int, activation: str, **options: Any) -> int:
        codes, count = self._random.integers(-127, 128, shape, np.int8), shape[axis]
        biases, gain = self._random.integers(-500, 500, count, np.int32), 1 if activation == "NONE" else 2
        scales = math.sqrt(3 * gain * count / codes.size) / 127 * self._random.uniform(0.8, 1.2, count)
        if self._dtype.is_float:
            along = [-1 if each == axis else 1 for each in range(len(shape))]
            reals = codes * scales.reshape(along), biases * scales * _STEP
            constants = (self.b.constant(values, self._dtype) for values in reals)
        else:
            parts = (codes, Quantization.of(scales, 0, axis)), (biases, Quantization.of(scales * _STEP))
            constants = (self.b.constant(values, None, quantization) for values, quantization in parts)
        like = self.like((), activation)
        return self.b.apply(name, x, *constants, like=like, fused_activation_function=activation, **options)

    def conv(self, x: int, channels: int, size: int = 1, stride: int = 1, activation: str = "RELU6") -> int:
        shape = channels, size, size, self.channels(x)
        return self._weighted("CONV_2D", x, shape, 0, activation, **_window(stride))

    def depthwise(self, x: int, stride: int = 1) -> int:
        shape = 1, 3, 3, self.channels(x)
        return self._weighted("DEPTHWISE_CONV_2D", x, shape, 3, "RELU6", depth_multiplier=1, **_window(stride))

    def add(self, x: int, y: int, activation: str = "NONE") -> int:
        return self.b.apply("ADD", x, y, like=self.like((), activation), fused_activation_function=activation)

    def classifier(self, x: int, classes: int) -> Model:
        means = self.b.apply("MEAN", x, self.b.constant([1, 2], DType.INT32))
        return Model((self.b.finish(self._weighted("FULLY_CONNECTED", means, (classes, self.channels(x)), 0, "NONE")),))


def _window(stride: int) -> dict[str, Any]:
    return {"padding": "SAME", "stride_h": stride, "stride_w": stride}


def _keyword_spotter(dtype: DType) -> Model:
    net = _Layers(dtype)
    x = net.conv(net.b.input(net.like((1, 49, 10, 1))), 64, 5, 2)
    for _ in range(4):
        x = net.conv(net.depthwise(x), 64)
    return net.classifier(x, 12)


def _resnet_8(dtype: DType) -> Model:
    net = _Layers(dtype)
    x = net.conv(net.b.input(net.like((1, 32, 32, 3))), 16, 3)
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        y = net.conv(net.conv(x, channels, 3, stride), channels, 3, activation="NONE")
        x = net.add(x if stride == 1 else net.conv(x, channels, 1, stride, "NONE"), y, "RELU6")
    return net.classifier(x, 10)


def _mobilenet_v2(dtype: DType) -> Model:
    net = _Layers(dtype)
    x = net.conv(net.b.input(net.like((1, 224, 224, 3))), 32, 3, 2)
    for expansion, channels, blocks, stride in _INVERTED_RESIDUALS:
        for block in range(blocks):
            wide = x if expansion == 1 else net.conv(x, expansion * net.channels(x))
            y = net.conv(net.depthwise(wide, 1 if block else stride), channels, activation="NONE")
            x = net.add(x, y) if block else y
    return net.classifier(net.conv(x, 1280), 1000)


NETWORKS: dict[str, Callable[[DType], Model]] = {
    "DS-CNN": _keyword_spotter,
    "ResNet-8": _resnet_8,
    "MobileNetV2": _mobilenet_v2,
}
