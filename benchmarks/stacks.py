"""Seeded models of any size, for measuring how costs grow: residual blocks of 3×3, depthwise and 1×1 convolutions."""

import math

import numpy as np

from nnkiln.graph import DType, Model, Quantization, Tensor
from nnkiln.ops.builder import GraphBuilder

_WINDOW = {"padding": "SAME", "stride_h": 1, "stride_w": 1}


def stack(kind: str, side: int, channels: int, blocks: int, batch: int = 1, seed: int = 0) -> Model:
    """`kind` is "float" or "int8". As in a trained model, each layer has weights and scales of its own."""
    random, b = np.random.default_rng(seed), GraphBuilder()

    def activations() -> Tensor:
        shape = batch, side, side, channels
        if kind == "float":
            return Tensor("", DType.FLOAT32, shape)
        return Tensor("", DType.INT8, shape, Quantization.of(random.uniform(0.02, 0.04), random.integers(-20, 20)))

    def layer(name: str, x: int, shape: tuple[int, ...], axis: int, **options: object) -> int:
        weights, bias = random.integers(-127, 128, shape), random.integers(-500, 500, channels)
        scales = random.uniform(0.5, 1, channels) / 127 / math.sqrt(math.prod(shape) / channels)
        if kind == "float":
            constants = [b.constant(values * scales[0], DType.FLOAT32) for values in (weights, bias)]
        else:
            constants = [
                b.constant(weights, DType.INT8, Quantization.of(scales, axis=axis)),
                b.constant(bias, DType.INT32, Quantization.of(scales * b.tensors[x].scale)),
            ]
        return b.apply(name, x, *constants, like=activations(), **_WINDOW, **options)

    x = b.input(activations())
    for _ in range(blocks):
        y = layer("CONV_2D", x, (channels, 3, 3, channels), 0, fused_activation_function="RELU")
        y = layer("DEPTHWISE_CONV_2D", y, (1, 3, 3, channels), 3, depth_multiplier=1)
        x = b.apply("ADD", x, layer("CONV_2D", y, (channels, 1, 1, channels), 0), like=activations())
    return Model((b.finish(x),))
