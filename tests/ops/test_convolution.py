from dataclasses import replace

import numpy as np
import pytest
from support import check, check_refused, const, f32, given, i8, i16, i32, model_of, single_op, tensor, u8, weights
from support.flow import graph, ints
from support.layers import ACTIVATIONS, COMMON, conv, depthwise, layer, through_floats, volume_options, window

from nnkiln.graph import DType, Quantization

WIDE = ["int16x8", "int16x8 per tensor", "int16x8 bias32"]
WINDOWS = [
    window("SAME"),
    window("VALID", (2, 3)),
    window("SAME", (2, 2)),
    window("SAME", (3, 1), (1, 2)),
    window("VALID", (1, 1), (3, 2)),
    window("SAME", (1, 2), (12, 9)),  # only the middle taps ever meet the image
]


@pytest.mark.parametrize("scheme", [*COMMON, *WIDE, "hybrid", "hybrid per channel"])
@pytest.mark.parametrize("constant", [True, False])
def test_conv_types(scheme, constant):
    check(conv(scheme, (2, 9, 8, 6), (10, 3, 2, 6), window("SAME", (2, 1), (1, 2)), constant=constant))


@pytest.mark.parametrize("scheme", ["int8x4", "int16x4", "hybrid int4"])
def test_an_odd_count_of_int4_weights(scheme):
    check(conv(scheme, (2, 9, 8, 5), (11, 3, 1, 5)))


@pytest.mark.parametrize("scheme", [*COMMON, *WIDE[:2], "hybrid per channel"])
@pytest.mark.parametrize("constant", [True, False])
def test_depthwise_types(scheme, constant):
    check(depthwise(scheme, (2, 9, 8, 6), (1, 3, 2, 6), window("SAME", (2, 1), (1, 2)), constant=constant))


@pytest.mark.parametrize("scheme", ["float", "int8 per channel", "uint8"])
@pytest.mark.parametrize("options", WINDOWS)
def test_windows(scheme, options):
    check(conv(scheme, (1, 10, 7, 3), (9, 3, 3, 3), options))
    check(depthwise(scheme, (1, 10, 7, 9), (1, 3, 3, 9), options))


@pytest.mark.parametrize("scheme", ["float", "int8", "uint8", "int16x8", "hybrid per channel"])
@pytest.mark.parametrize("activation", ACTIVATIONS[1:])
def test_activations(scheme, activation):
    check(conv(scheme, (1, 5, 5, 4), (8, 2, 2, 4), window(activation=activation), gain=0.5))


@pytest.mark.parametrize("scheme", [*COMMON, "int16x8", "hybrid per channel"])
@pytest.mark.parametrize(("depth", "channels"), [(3, 10), (1, 6), (1, 12)])
def test_grouped(scheme, depth, channels):
    check(conv(scheme, (2, 6, 5, 6), (channels, 3, 2, depth)))


@pytest.mark.parametrize("scheme", [*COMMON, "int8x4"])
@pytest.mark.parametrize(("depth", "multiplier"), [(1, 8), (5, 2), (3, 7)])
def test_depth_multiplier(scheme, depth, multiplier):
    check(depthwise(scheme, (1, 6, 5, depth), (1, 3, 3, depth * multiplier)))


def test_depth_multiplier_comes_from_the_shapes():
    x, w, bias, y = layer("float", (1, 4, 4, 2), (1, 2, 2, 6), axis=3)
    check(single_op("DEPTHWISE_CONV_2D", [x, w, bias], y, depth_multiplier=0, **window()))


@pytest.mark.parametrize("scheme", ["float", "int8"])
def test_filter_larger_than_the_image(scheme):
    check(conv(scheme, (1, 2, 1, 4), (5, 7, 4, 4)))
    check(depthwise(scheme, (1, 1, 2, 4), (1, 4, 7, 4), window("SAME", (2, 2))))
    check(conv(scheme, (1, 1, 1, 4), (5, 2, 2, 4), window("SAME", (1, 1), (4, 4))))  # no tap meets the image


@pytest.mark.parametrize("scheme", ["float", "int8", "hybrid"])
@pytest.mark.parametrize("shape", [(0, 4, 4, 2), (1, 0, 4, 2)])
def test_empty(scheme, shape):
    check(conv(scheme, shape, (3, 3, 3, 2)), expected=np.zeros((*shape[:3], 3)))


@pytest.mark.parametrize("scheme", ["float", "int8", "int16x8"])
def test_without_bias(scheme):
    x, w, _, y = layer(scheme, (1, 4, 4, 3), (1, 2, 2, 3), axis=3)
    check(single_op("DEPTHWISE_CONV_2D", [x, w], y, depth_multiplier=1, **window()))
    x, w, bias, y = layer(scheme, (1, 4, 4, 3), (5, 2, 2, 3))
    inputs = [np.arange(48).reshape(x.shape) - 20]
    zeros = check(single_op("CONV_2D", [x, w, bias.with_value(bias.value * 0)], y, **window()), inputs)
    check(single_op("CONV_2D", [x, w, None], y, **window()), inputs, expected=zeros)


@pytest.mark.parametrize(("scheme", "fill"), [("float", 0), ("float", 1), ("int8", -7), ("int8", 0)])
def test_a_border_of_zeros_is_not_copied(scheme, fill, builds):
    x, w, bias, y = layer(scheme, (1, 6, 7, 8), (8, 3, 3, 8))

    def chain(b, image):
        padded = b.apply("PADV2", image, ints(b, [[0, 0], [0, 1], [4, 2], [0, 0]]), b.add(const(fill, x)))
        return b.apply("CONV_2D", padded, b.add(w), b.add(bias), like=y, **window("SAME", (2, 2)))

    check(model_of(graph([x], chain)))
    (kernel,) = (kernel for kernel in builds[0].kernels() if kernel.multiply_adds)
    assert kernel.input.shape == (x.shape if fill == x.zero_point else (1, 7, 13, 8))


def test_int16_sums_past_32_bits():
    x = given(np.full((1, 3, 3, 128), -32768), i16(scale=1e-3))
    w = const(np.array([127, -127])[:, None, None, None] * np.ones((3, 3, 128)), i8(scale=1e-3))
    bias = const(np.array([1 << 33, -5]), tensor(DType.INT64, scale=1e-6))
    (y,) = check(single_op("CONV_2D", [x, w, bias], i16(scale=0.2), **window("VALID")))
    assert y.ravel().tolist() == [18979, 23971]


@pytest.mark.parametrize("scheme", ["float16", "float16 weights", "int16x16", "int8x2"])
def test_types_that_litert_lacks(scheme):
    for model in (conv(scheme, (1, 5, 4, 6), (7, 3, 2, 6)), depthwise(scheme, (1, 5, 4, 6), (1, 3, 2, 6))):
        check(model, expected=through_floats(model), litert_steps=1)  # floats round once, and fixed point twice


@pytest.mark.parametrize("x", [u8(1, 5, 4, 6, scale=0.02, zero_point=99), f32(1, 5, 4, 6)])
def test_circles_zero_point_per_channel(x):
    w = weights(u8(3, 2, 2, 6, scale=[0.002, 0.003, 0.004], zero_point=[90, 255, 140]))
    model = single_op("CONV_2D", [x, w, const([0.0] * 3) if x.dtype.is_float else const([0] * 3)], x, **window())
    floats = single_op("CONV_2D", [x, w, const([0.0] * 3)], x, **window())
    check(model, expected=through_floats(floats), format="circle", litert_steps=1)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    ("stride", "dilation"), [((1, 1, 1), (1, 1, 1)), ((2, 1, 3), (1, 2, 1)), ((1, 2, 1), (2, 1, 2))]
)
@pytest.mark.parametrize("constant", [True, False])
def test_conv_3d(padding, stride, dilation, constant):
    x, w, bias, y = layer("float", (2, 6, 5, 7, 3), (3, 2, 3, 3, 5), axis=4, constant=constant)
    inputs = [x, w, bias] if constant else [x, w]
    check(single_op("CONV_3D", inputs, y, **volume_options(padding, stride, dilation, "RELU")))


X, W, BIAS, Y = layer("int8 per channel", (1, 4, 4, 6), (4, 3, 3, 6))


def quantized(tensor, *arguments):
    return replace(tensor, quantization=Quantization.of(*arguments) if arguments else None)


@pytest.mark.parametrize(
    ("inputs", "output", "options", "message"),
    [
        ([X.with_shape((4, 4, 6)), W, BIAS], Y, {}, "rank 4"),
        ([X.with_shape((1, 4, 4, 7)), W, BIAS], Y, {}, "groups"),
        ([X.with_shape((1, 4, 4, 18)), W, BIAS], Y, {}, "groups"),
        ([X.with_shape((1, 1, 4, 6)), W, BIAS], Y, {"padding": "VALID"}, "does not fit"),
        ([X, W, weights(i32(5))], Y, {}, "one per channel"),
        ([X, W, weights(f32(4))], Y, {}, "must be int32"),
        ([X, W, quantized(BIAS, 1, 3)], Y, {}, "zero point 0"),
        ([X, weights(f32(4, 3, 3, 6)), BIAS], Y, {}, "must be int8"),
        ([X, quantized(W), BIAS], Y, {}, "finite scales"),
        ([X, quantized(W, np.nan), BIAS], Y, {}, "finite scales"),
        ([X, quantized(W, -1), BIAS], Y, {}, "negative scale"),
        ([X, quantized(W, 1, 300), BIAS], Y, {}, "out of range"),
        ([X, quantized(W, [1, 2, 3], 0, 1), BIAS], Y, {}, "each output channel"),
        ([quantized(X), W, BIAS], Y, {}, "one positive scale"),
        ([X, W, BIAS], f32(), {}, "must be int8"),
        ([X, W, BIAS], Y, {"stride_w": 0}, "stride is 0"),
        ([X, W, BIAS], Y, {"dilation_h_factor": -1}, "dilation is -1"),
        ([X, W, BIAS], Y, {"dilation_h_factor": 1 << 30}, "too large"),
        ([X, W, BIAS], Y, {"fused_activation_function": "TANH"}, "TANH"),
    ],
)
def test_conv_refused(inputs, output, options, message):
    check_refused(single_op("CONV_2D", inputs, output, **window() | options), message)


def test_other_refusals():
    check_refused(depthwise("float", (1, 4, 4, 4), (1, 3, 3, 6)), "multiple of the channels")
    check_refused(depthwise("float", (1, 4, 4, 4), (2, 3, 3, 4)), "multiple of the channels")
    check_refused(single_op("CONV_3D", [f32(1, 2, 2, 2, 4), f32(1, 1, 1, 2, 3)], f32()), "channels")
    x, w, bias, y = layer("uint8", (1, 4, 4, 6), (4, 3, 3, 6))
    check_refused(single_op("CONV_2D", [x, w, quantized(bias, 1)], y, **window()), "input times weights")
