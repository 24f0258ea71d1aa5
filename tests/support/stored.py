"""Dense layers in each form of weights that stays as the model stores it."""

import numpy as np

import nnkiln
from nnkiln.graph import DType, Model
from support import f32, single_op, tensor, weights
from support.guard import guarded

RNG = np.random.default_rng(0)


def matrix(dtype, channels, depth, block=0, *, halves=True, zero_point=0, values=None):
    if "GGML" in dtype.name:
        return tensor(dtype).with_value(RNG.uniform(-0.1, 0.2, (channels, depth)))
    scales = RNG.uniform(0.05, 0.2, channels * (depth // block if block else 1)) / dtype.limits[1]
    scales = scales.astype(np.float16 if halves else np.float32)
    described = tensor(dtype, scale=scales, zero_point=zero_point, axis=int(bool(block)), block_size=block)
    codes = RNG.integers(*dtype.limits, (channels, depth), endpoint=True) if values is None else values
    return described.with_value(np.broadcast_to(codes, (channels, depth)))


def layer(w, rows, **options):
    inputs = [f32(rows, w.shape[1]), w, weights(f32(w.shape[0]))]
    return Model((single_op("FULLY_CONNECTED", inputs, f32(), **options).subgraphs[0],))


def assert_as_reference(model, network, x):
    expected = nnkiln.compile(model, backend="reference").run(x)
    for actual, wanted in zip(network.run(guarded(x)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 0, 1e-5 * max(np.abs(wanted).max(), 1e-30))


FORMS = {
    "int4 in blocks": (matrix(DType.INT4, 70, 96, 32), {}),
    "int4 in long blocks with wide scales": (matrix(DType.INT4, 33, 256, 128, halves=False), {}),
    "int2 in blocks": (matrix(DType.INT2, 48, 128, 64), {"fused_activation_function": "RELU"}),
    "int8 in blocks": (matrix(DType.INT8, 17, 512, 256), {}),
    "int4, symmetric rows": (matrix(DType.INT4, 40, 160), {}),
    "int2": (matrix(DType.INT2, 16, 32), {"asymmetric_quantize_inputs": True}),
    "int8": (matrix(DType.INT8, 30, 4160), {"asymmetric_quantize_inputs": True}),
    "int8, symmetric rows": (matrix(DType.INT8, 260, 256), {}),
    "blocks with zero points": (matrix(DType.INT4, 20, 64, 32, zero_point=RNG.integers(-8, 8, 40)), {}),
    "uint4 in blocks": (matrix(DType.UINT4, 20, 64, 64, zero_point=RNG.integers(0, 16, 20)), {}),
    **{name: (matrix(DType[f"GGML_{name}"], 35, 96), {}) for name in ("Q4_0", "Q4_1", "Q8_0", "Q8_1")},
}
