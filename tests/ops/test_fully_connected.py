from dataclasses import replace

import numpy as np
import pytest
from support import check, check_refused, const, f32, given, i8, i16, i32, run_litert, single_op, tensor, u8, weights
from support.layers import ACTIVATIONS, COMMON, SCHEMES, fully_connected, layer, real, stored, through_floats

from nnkiln.graph import DType, SparseLevel, Sparsity

NAME = "FULLY_CONNECTED"
HYBRID = [scheme for scheme in SCHEMES if "hybrid" in scheme]


@pytest.mark.parametrize("scheme", [scheme for scheme in SCHEMES if "float16" not in scheme])
def test_types(scheme):
    check(fully_connected(scheme, (2, 9, 2, 12), (50, 24)))


@pytest.mark.parametrize("scheme", [*COMMON, "int16x8", "int16x16", "hybrid per channel"])
def test_weights_and_bias_at_run_time(scheme):
    check(fully_connected(scheme, (3, 21), (13, 21), constant=False), runs=2)


@pytest.mark.parametrize("scheme", HYBRID)
def test_asymmetric_inputs(scheme):
    check(fully_connected(scheme, (7, 40), (9, 40), {"asymmetric_quantize_inputs": True}))


@pytest.mark.parametrize("asymmetric", [False, True])
def test_hybrid_rows_of_every_kind(asymmetric):
    ramp = np.linspace(0, 1, 35)
    ties = np.r_[127, -128 if asymmetric else -127, np.arange(33) - 16.5]
    rows = np.stack([ramp * 0, ramp + 1, -ramp - 1, ramp * 0 + 3, ramp * 1e-20, ties]).astype(np.float32)
    identity = const(np.eye(35), i8(scale=1))
    check(single_op(NAME, [given(rows), identity], f32(), asymmetric_quantize_inputs=asymmetric), atol=0)


def test_hybrid_weights_that_old_converters_marked_uint8():
    x, w, bias, y = layer("hybrid", (3, 20), (6, 20))
    check(single_op(NAME, [x, const(w.value.view(np.uint8), u8(scale=w.scale)), bias], y, keep_num_dims=False))


@pytest.mark.parametrize("scheme", ["float", "int8", "hybrid"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_keep_num_dims_and_activation(scheme, activation):
    options = {"keep_num_dims": True, "fused_activation_function": activation}
    check(fully_connected(scheme, (2, 3, 10), (7, 10), options, gain=0.5))


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8", "int16x8", "hybrid"])
def test_without_bias(scheme):
    x, w, _, y = layer(scheme, (12,), (5, 12))
    check(single_op(NAME, [x, w, None], y, keep_num_dims=True))


def test_int8_weights_with_a_zero_point():
    check(fully_connected("int8", (4, 30), (9, 30), zero_points=(5, -20, -3)))


def test_uint8_into_int16():
    x, w, bias, _ = layer("uint8", (4, 30), (9, 30))
    check(single_op(NAME, [x, w, bias], i16(scale=2**-12), keep_num_dims=False))


@pytest.mark.parametrize("scheme", ["float", "int8", "hybrid"])
def test_empty(scheme):
    check(fully_connected(scheme, (0, 4), (3, 4)), expected=np.zeros((0, 3)))
    x, w, bias, y = layer(scheme, (2, 0), (3, 0))
    check(single_op(NAME, [x, w, bias], y), expected=np.tile(stored(y, real(bias, bias.value)), (2, 1)))


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("constant", [True, False])
def test_shuffled_weights(rows, constant):
    x, w, bias, _ = layer("uint8", (rows, 48), (12, 48), zero_points=(128, 128, 0), constant=constant)
    check(single_op(NAME, [x, w, bias], [i16(scale=2**-12), u8(rows, 48)], weights_format="SHUFFLED4x16INT8"))


def block_sparse(w, width):
    """`w` with about half of its blocks of 1×`width` left out."""
    rows, depth = w.shape
    kept = np.random.default_rng(0).random((rows, depth // width)) < 0.5
    segments, indices = np.r_[0, kept.sum(1).cumsum()].astype(np.int32), kept.nonzero()[1].astype(np.int32)
    levels = SparseLevel(rows), SparseLevel(0, segments, indices), SparseLevel(width)
    data = w.value.reshape(rows, -1, width)[kept].reshape(-1).view(np.uint8)
    return replace(w, data=data, sparsity=Sparsity((0, 1, 2), (1,), levels))


@pytest.mark.parametrize("scheme", ["float", "int8", "int8 per channel", "hybrid", "hybrid per channel"])
def test_sparse_weights(scheme):
    x, w, bias, y = layer(scheme, (40, 64), (48, 64))
    check(single_op(NAME, [x, block_sparse(w, 4 if scheme == "float" else 16), bias], y, keep_num_dims=False))


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_blockwise_weights(rows):
    scales = np.random.default_rng(0).uniform(0.01, 0.04, (8, 3)).astype(np.float16)
    w = weights(tensor(DType.INT4, 8, 96, scale=scales, axis=1, block_size=32))
    model = single_op(NAME, [f32(rows, 96), w, weights(f32(8))], f32(), keep_num_dims=False)
    check(model, resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES")  # the reference kernels ignore the blocks' scales


@pytest.mark.parametrize("scheme", ["float16", "float16 weights"])
@pytest.mark.parametrize("constant", [True, False])
def test_float16(scheme, constant):
    model = fully_connected(scheme, (3, 20), (9, 20), constant=constant)
    check(model, expected=through_floats(model))


@pytest.mark.parametrize("dtype", [DType.GGML_Q4_0, DType.GGML_Q8_0])
def test_circles_block_types(dtype):
    w = tensor(dtype).with_value(np.random.default_rng(0).uniform(-0.2, 0.2, (5, 64)))
    check(single_op(NAME, [f32(3, 64), w, None], f32()), format="circle", expected=lambda x: x @ w.value.T)


@pytest.mark.parametrize(
    ("x", "weight_type", "bias_type"),
    [
        (u8(3, 20, scale=0.02, zero_point=100), DType.UINT8, DType.INT32),
        (i16(3, 20, scale=1e-4), DType.UINT4, DType.INT64),
        (f32(3, 20), DType.UINT4, DType.FLOAT32),
    ],
)
def test_circles_zero_point_per_channel(x, weight_type, bias_type):
    top = weight_type.limits[1]
    scales = np.array([0.2, 0.3, 0.25]) / top
    w = weights(tensor(weight_type, 3, 20, scale=scales, zero_point=[0, top // 2, top]))
    bias = weights(tensor(bias_type, 3))

    def expected(rows):
        offsets = bias.value * (x.scale * w.quantization.scales.astype(np.float64) if x.scale else 1)
        return stored(x, real(x, rows) @ real(w, w.value).T + offsets)

    check(single_op(NAME, [x, w, bias], x), format="circle", expected=expected)


def test_rounds_in_float64_where_convolution_rounds_twice():
    """5 × 0.099 is 0.495. Rounding twice first makes that a half, and then a whole."""
    x, w, bias, y = given([[5]], i8(scale=1)), const([[1]], i8(scale=0.099)), const([0], i32(scale=0.099)), i8(scale=1)
    assert check(single_op(NAME, [x, w, bias], y, keep_num_dims=False))[0].item() == 0
    as_images = [given([[[[5]]]], x), w.with_shape((1, 1, 1, 1)), bias]
    assert run_litert(single_op("CONV_2D", as_images, y, padding="SAME"), [as_images[0].sample])[0].item() == 1


@pytest.mark.parametrize(
    ("inputs", "output", "options", "message"),
    [
        ([f32(2, 5), f32(3, 4)], f32(), {}, "rows of 4"),
        ([f32(4, 2), f32(3, 4)], f32(), {"keep_num_dims": True}, "rows of 4"),
        ([f32(2, 4), f32(3, 4, 1)], f32(), {}, "rank 2"),
        ([f32(2, 4), f32(3, 4), f32(4)], f32(), {}, "one per channel"),
        ([f32(2, 4), f32(3, 4)], i8(scale=1), {}, "must be float32"),
        ([f32(2, 4), i32(3, 4, scale=1)], f32(), {}, "must be int8"),
        ([i8(2, 4, scale=1), i8(3, 4, scale=1)], u8(scale=1), {}, "must be int8 or int16"),
        ([i8(2, 4, scale=1), i16(3, 4, scale=1)], i8(scale=1), {}, "needs int16 input"),
        ([i8(2, 4, scale=1), weights(i8(1, 4, scale=[1, 2], axis=1, block_size=2))], i8(scale=1), {}, "blocks"),
        ([u8(1, 16, scale=1), u8(4, 16, scale=1)], [i16(scale=1), u8()], {"weights_format": "SHUFFLED4x16INT8"}, "128"),
    ],
)
def test_refused(inputs, output, options, message):
    check_refused(single_op(NAME, inputs, output, **options), message)
