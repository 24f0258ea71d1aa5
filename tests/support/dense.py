"""A stack of dense layers, in floats or as its quantised twin, with a fault where a test wants one."""

from dataclasses import replace

import numpy as np

from nnkiln.graph import DType, Quantization
from nnkiln.ops.builder import GraphBuilder
from support.models import f32, i8, model_of

WIDTH = 16
_UNMERGED = {"fused_activation_function": "RELU_N1_TO_1"}  # with none, float layers would be compiled as one


def dense_stack(layers=10, quantized=False, changed=None, float_ends=False, names=None):
    """One weight of the layer `changed` is off. `names` gives the outputs of some layers other names."""
    rng, b = np.random.default_rng(0), GraphBuilder()
    activations = i8(1, WIDTH, scale=1 / 64) if quantized else f32(1, WIDTH)
    x = b.input(f32(1, WIDTH, name="x") if float_ends else replace(activations, name="x"))
    if float_ends:
        x = b.apply("QUANTIZE", x, like=activations)
    for layer in range(layers):
        weights = np.linalg.qr(rng.normal(size=(WIDTH, WIDTH)))[0]  # so that the activations keep their size
        weights[3, 5] -= np.sign(weights[3, 5]) * 0.9 * (layer == changed)
        if quantized:
            constant = b.constant(np.rint(127 * weights), DType.INT8, Quantization.of(1 / 127))
        else:
            constant = b.constant(weights, DType.FLOAT32)
        x = b.apply("FULLY_CONNECTED", x, constant, None, like=activations, **_UNMERGED)
        b.tensors[x] = replace(b.tensors[x], name=(names or {}).get(layer, b.tensors[x].name))
    return model_of(b.finish(b.apply("DEQUANTIZE", x, like=f32()) if float_ends else x))
