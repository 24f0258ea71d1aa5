import struct

import numpy as np
import pytest
from support import check, check_refused, const, f32, run_litert, single_op
from support.layers import ACTIVATIONS, COMMON, layer, through_floats, transpose_conv, volume_options, window

WITH_BIAS = "CUSTOM:Convolution2DTransposeBias"


@pytest.mark.parametrize("scheme", [*COMMON, "int16x8", "int16x8 bias32", "hybrid", "hybrid per channel"])
@pytest.mark.parametrize("constant", [True, False])
def test_types(scheme, constant):
    check(transpose_conv(scheme, (2, 4, 5, 6), (7, 3, 4, 6), (8, 9), window("SAME", (2, 2), None), constant=constant))


@pytest.mark.parametrize("scheme", ["float", "int8 per channel"])
@pytest.mark.parametrize(
    ("taps", "padding", "stride", "size"),
    [
        ((3, 3), "SAME", (1, 1), (4, 5)),
        ((3, 2), "VALID", (1, 1), (6, 6)),
        ((2, 2), "SAME", (2, 2), (8, 10)),
        ((4, 4), "SAME", (2, 2), (7, 10)),
        ((3, 5), "VALID", (2, 3), (10, 17)),
        ((1, 2), "SAME", (2, 3), (8, 15)),  # some pixels meet no tap
        ((7, 1), "SAME", (2, 1), (8, 5)),
        ((8, 8), "SAME", (4, 4), (16, 20)),
        ((5, 16), "SAME", (3, 8), (11, 33)),
    ],
)
@pytest.mark.parametrize("channels", [1, 17])
def test_windows(scheme, taps, padding, stride, size, channels):
    check(transpose_conv(scheme, (1, 4, 5, 3), (channels, *taps, 3), size, window(padding, stride, None)))


@pytest.mark.parametrize("scheme", ["float", "uint8", "int8 per channel"])
@pytest.mark.parametrize("taps", [(1, 2), (20, 33)])
@pytest.mark.parametrize("constant", [True, False])
def test_long_strides(scheme, taps, constant):
    options = window("SAME", (17, 16), None)
    check(transpose_conv(scheme, (1, 2, 3, 2), (3, *taps, 2), (34, 45), options, constant=constant))


@pytest.mark.parametrize("scheme", ["float", "int8"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_without_bias(scheme, activation):
    x, w, _, y = layer(scheme, (1, 3, 3, 8), (4, 2, 2, 8), gain=2)
    check(single_op("TRANSPOSE_CONV", [const([1, 6, 3, 4]), w, x], y, **window("SAME", (2, 1), None, activation)))


def test_the_batch_follows_the_input():
    model = transpose_conv("float", (1, 3, 3, 4), (5, 3, 3, 4), (6, 6), window("SAME", (2, 2), None))
    images = np.random.default_rng(0).uniform(-1, 1, (3, 3, 3, 4)).astype(np.float32)
    check(model, [images], expected=np.concatenate([run_litert(model, [image[None]])[0] for image in images]))


def test_float16():
    model = transpose_conv("float16", (1, 3, 3, 4), (5, 3, 3, 4), (6, 6), window("SAME", (2, 2), None))
    check(model, expected=through_floats(model))


@pytest.mark.parametrize(
    ("padding", "stride", "dilation", "size"),
    [
        ("SAME", (1, 1, 1), (1, 1, 1), (3, 2, 4)),
        ("SAME", (2, 1, 2), (1, 2, 1), (5, 2, 8)),
        ("VALID", (2, 2, 1), (2, 3, 1), (9, 6, 6)),
        ("VALID", (4, 1, 2), (1, 1, 4), (11, 3, 16)),
    ],
)
@pytest.mark.parametrize("constant", [True, False])
def test_conv_3d_transpose(padding, stride, dilation, size, constant):
    x, w, bias, y = layer("float", (2, 3, 2, 4, 3), (3, 2, 3, 5, 3), axis=3, constant=constant)
    options = volume_options(padding, stride, dilation, "RELU6")
    check(single_op("CONV_3D_TRANSPOSE", [const([2, *size, 5]), w, x, bias], y, **options))


@pytest.mark.parametrize(
    ("taps", "padding", "size"), [((2, 2), "SAME", (8, 12)), ((4, 3), "SAME", (8, 12)), ((3, 3), "VALID", (9, 13))]
)
def test_mediapipes_is_the_builtin_with_an_implied_size(taps, padding, size):
    shapes = (1, 4, 6, 5), (2, *taps, 5)
    x, w, bias, y = layer("float", *shapes)
    model = single_op(WITH_BIAS, [x, w, bias], y, custom_options=struct.pack("<3i", 1 + (padding == "VALID"), 2, 2))
    builtin = transpose_conv("float", *shapes, size, window(padding, (2, 2), None))
    check(model, expected=lambda image: run_litert(builtin, [image]))


@pytest.mark.parametrize(
    ("shape", "depth", "message"),
    [
        ([1, 4, 4, 5], 2, "does not suit"),
        ([1, 4, 5, 3], 2, "does not suit"),
        ([1, -4, 4, 3], 2, "does not suit"),
        ([4, 4, 3], 2, "4 elements"),
        (np.array([1, 4, 4, 3], np.int64), 2, "must be int32"),
        ([1, 4, 4, 3], 1, "channels"),
    ],
)
def test_refused(shape, depth, message):
    check_refused(single_op("TRANSPOSE_CONV", [const(shape), f32(3, 2, 2, depth), f32(1, 4, 4, 2)], f32()), message)


@pytest.mark.parametrize(
    ("fields", "message"), [((0, 2, 2), "padding 0"), ((1, 0, 2), "stride is 0"), ((1,), "need 12")]
)
def test_mediapipes_refused(fields, message):
    options = struct.pack(f"<{len(fields)}i", *fields)
    inputs = [f32(1, 4, 4, 2), f32(3, 2, 2, 2), f32(3)]
    check_refused(single_op(WITH_BIAS, inputs, f32(), custom_options=options), message)
