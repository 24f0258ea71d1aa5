"""Quantised operators where LiteRT's integers overflow, against the real result: collapsed scales and long axes."""

from dataclasses import replace

import numpy as np
import pytest
from support import check, const, given, i8, i16, i32, single_op, u8
from support.firmware import check_exported
from support.layers import bias_type, layer, real, stored, through_floats, window
from support.quantized import all_codes, all_pairs

from nnkiln.compiler import ir
from nnkiln.compiler.ir.rewrite import walk
from nnkiln.graph import Quantization

COLLAPSED = 3e-35


def check_real(name, inputs, output, function, steps=0, **options):
    """`function` gives the real result from the real inputs."""

    def expected(*arrays):
        fed = iter(arrays)
        values = (real(t, next(fed) if t.data is None else t.value) for t in inputs)
        return stored(output, np.asarray(function(*values)))

    return check(single_op(name, inputs, output, **options), expected=expected, litert_steps=steps)[0]


@pytest.mark.parametrize("scale", [COLLAPSED, 1e-12, 1e-8])
@pytest.mark.parametrize("kind", [i8, u8], ids=["int8", "uint8"])
def test_a_product_saturates_at_a_collapsed_scale(kind, scale):
    operands = all_pairs(kind(scale=0.05, zero_point=3), kind(scale=0.02, zero_point=100))
    check_real("MUL", operands, kind(scale=scale, zero_point=7), np.multiply)


@pytest.mark.parametrize(
    ("name", "function", "options"),
    [
        ("RELU", lambda x: np.maximum(x, 0), {}),
        ("LEAKY_RELU", lambda x: np.where(x > 0, x, x / 4), {"alpha": 0.25}),
        ("ABS", np.abs, {}),
        ("QUANTIZE", lambda x: x, {}),
        ("HARD_SWISH", lambda x: x * np.clip(x / 6 + 0.5, 0, 1), {}),
        ("CONCATENATION", lambda x: x, {"axis": 0}),
    ],
)
@pytest.mark.parametrize("scale", [COLLAPSED, 1e-9])
def test_an_int8_function_saturates_at_a_collapsed_scale(name, function, options, scale):
    check_real(name, [all_codes(i8(scale=0.07, zero_point=5))], i8(scale=scale, zero_point=-3), function, **options)


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("ADD", np.add),
        ("SUB", np.subtract),
        ("DIV", np.divide),
        ("SQUARED_DIFFERENCE", lambda a, b: (a - b) ** 2),
        ("PRELU", lambda x, slope: np.where(x > 0, x, x * slope)),
    ],
)
def test_int8_arithmetic_saturates_at_a_collapsed_scale(name, function):
    a, b = np.meshgrid(np.arange(-128, 128), [-128, -37, -1, 1, 5, 127])
    operands = [given(codes, i8(scale=0.125)) for codes in (a, b)]
    check_real(name, operands, i8(scale=COLLAPSED, zero_point=9), function)


@pytest.mark.parametrize(("name", "function"), [("SUM", np.sum), ("MEAN", np.mean)])
def test_an_int8_reduction_saturates_at_a_collapsed_scale(name, function):
    x = given([[1, -1, 0], [1, 0, 0], [-128, 127, 0], [127, 127, 127]], i8(scale=0.5))
    check_real(name, [x, const([1])], i8(scale=COLLAPSED), lambda x, _: function(x, axis=1))


def test_a_quotient_far_below_a_step_is_zero():
    operands = [given([1], u8(scale=0.05)), given([8], u8(scale=0.05))]
    assert check_real("DIV", operands, u8(scale=1), np.divide).tolist() == [0]


def test_int16_products_with_zero_points():
    ends = [given([32767, -32768, 30000, 0], i16(scale=1, zero_point=-32768))] * 2
    check_real("MUL", ends, i16(scale=2**18), np.multiply, steps=1)


def test_requantising_into_and_out_of_int32():
    check_real("QUANTIZE", [given([-32768, -9, 0, 16000, 32767], i16(scale=1))], i32(scale=2**-17), lambda x: x)
    ends = given([-(2**31), 2**31 - 1], i32(scale=1, zero_point=-5))
    check_real("QUANTIZE", [ends], i16(scale=2**17), lambda x: x)
    check_real("QUANTIZE", [ends], i16(scale=1), lambda x: x)


@pytest.mark.parametrize(("name", "function"), [("LOGISTIC", lambda x: (1 + np.tanh(x / 2)) / 2), ("TANH", np.tanh)])
@pytest.mark.parametrize("scale", [6, 1e9])
def test_int16_activations_of_a_coarse_input(name, function, scale):
    x = given([-32768, -3, -2, -1, 0, 1, 2, 32767], i16(scale=scale))
    check_real(name, [x], i16(scale=2**-15), function, steps=1)


def test_int16_softmax_of_a_coarse_input():
    x = given([[-32768, 32767, 32766, 32767]], i16(scale=20))
    check_real(
        "SOFTMAX", [x], i16(scale=2**-15), lambda _: [[0, 0.5, 0, 0.5]], steps=5, beta=1.0
    )  # its table ends at e^-10


def layer_model(name, x, w, bias, y):
    return single_op(name, [x, w, bias], y, **(window() if name == "CONV_2D" else {}), **bias_type(bias))


LAYERS = [("CONV_2D", (1, 6, 6, 16), (16, 3, 3, 16)), ("FULLY_CONNECTED", (5, 40), (16, 40))]
SCHEMES = ["int8 per channel", "uint8", "int16x8", "int16x8 bias32"]


@pytest.mark.parametrize("gain", [1e9, 1e30])
@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("name", "x", "w"), LAYERS)
def test_a_layer_saturates_at_a_collapsed_scale(name, x, w, scheme, gain):
    model = layer_model(name, *layer(scheme, x, w, gain=gain))
    check(model, expected=through_floats(model))


def with_extreme_biases(name, x, w, scheme):
    x, w, bias, y = layer(scheme, x, w)
    extremes = np.resize(np.array([2**31 - 1, -(2**31), 2**31 - 9999, 2**30], np.int32), 16)
    return layer_model(name, x, w, bias.with_value(extremes), y)


@pytest.mark.parametrize("scheme", ["int8 per channel", "uint8"])
@pytest.mark.parametrize(("name", "x", "w"), LAYERS)
def test_a_bias_at_the_end_of_int32_does_not_wrap(name, x, w, scheme):
    model = with_extreme_biases(name, x, w, scheme)
    check(model, expected=through_floats(model))


@pytest.mark.parametrize(("steps", "width"), [(20.2, ir.Type.I32), (20.5, ir.Type.I64)])
def test_a_dead_int8_channel_takes_64_bits_only_at_a_tie(steps, width, builds):
    """Quantisers write such biases for channels whose weights are nearly zero."""
    scales = [steps / 2**31, 0.01]
    w, bias = const([[127], [127]], i8(scale=scales)), const([-(2**31), 5], i32(scale=scales))
    model = layer_model("FULLY_CONNECTED", given([[-128], [127]], i8(scale=1)), w, bias, i8(scale=1))
    check(model, expected=np.array([[-20 - (steps == 20.5), -128], [-20, 127]]))
    (total,) = {node.args[0].type for node in walk(next(builds[0].kernels()).value) if node.op is ir.Op.RESCALE}
    assert total is width


def test_one_collapsed_int8_channel_leaves_the_others_alone():
    x, w, bias, y = layer("int8 per channel", (1, 6, 6, 16), (16, 3, 3, 16))
    inputs = [np.random.default_rng(0).integers(-128, 128, x.shape)]
    (plain,) = check(layer_model("CONV_2D", x, w, bias, y), inputs)
    factors = np.where(np.arange(16) == 3, 1e20, 1)
    w, bias = (replace(t, quantization=Quantization.of(t.quantization.scales * factors)) for t in (w, bias))
    model = layer_model("CONV_2D", x, w, bias, y)
    (result,) = check(model, inputs, expected=through_floats(model), litert_steps=1)
    assert set(result[..., 3].flat) == {-128, 127}
    np.testing.assert_array_equal(np.delete(result, 3, -1), np.delete(plain, 3, -1))


def deep_layer(name, depth=100_000):
    shape = (1, 1) if name == "CONV_2D" else ()
    weights = const(np.repeat([127, -127, 64, 1], depth).reshape(4, *shape, depth), i8(scale=1))
    x = given(np.full((1, *shape, depth), 127), i8(scale=1, zero_point=-128))
    return layer_model(name, x, weights, const([0] * 4, i32(scale=1)), i8(scale=255 * depth))


@pytest.mark.parametrize("name", ["CONV_2D", "FULLY_CONNECTED"])
def test_an_int8_layer_whose_sums_pass_32_bits(name):
    model = deep_layer(name)
    check(model, expected=np.reshape([127, -127, 64, 1], model.subgraphs[0].tensors[-1].shape))


@pytest.mark.parametrize(
    ("kind", "pixels", "code"),
    [(i8, (3000, 4000), 127), (u8, (3000, 4000), 255), (i16, (300, 400), 32767), (i16, (300, 400), -32768)],
    ids=["int8", "uint8", "int16", "int16 negative"],
)
def test_the_mean_and_the_sum_of_a_large_flat_picture(kind, pixels, code):
    like = kind(scale=1 / 255, zero_point=-128 * (kind is i8))
    inputs = [given(np.full((1, *pixels, 1), code), like), const([1, 2])]
    assert check_real("MEAN", inputs, like, lambda x, _: x.mean((1, 2))).item() == code
    total = kind(scale=like.scale * np.prod(pixels) * 3, zero_point=like.zero_point)
    check_real("SUM", inputs, total, lambda x, _: x.sum((1, 2)))


def flat_row(length, kind=i8):
    return [given(np.full((1, length), 100), kind(scale=0.1, zero_point=-128 * (kind is i8)))]


@pytest.mark.parametrize("length", [4096, 9000, 50_000])
def test_int8_normalisations_of_a_long_flat_row(length):
    row = flat_row(length)
    check_real("LOG_SOFTMAX", row, i8(scale=1 / 16, zero_point=127), lambda x: 0 * x - np.log(length))
    check_real("SOFTMAX", row, i16(scale=2**-16, zero_point=-32768), lambda x: 0 * x + 1 / length, beta=1.0)


@pytest.mark.parametrize("length", [42_000, 70_000, 200_000])
def test_int8_l2_normalisation_of_a_long_row(length):
    check_real("L2_NORMALIZATION", flat_row(length), i8(scale=1 / 128), lambda x: x / np.linalg.norm(x))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cortex-m4", "cortex-m55", "rv32", "c"])
def test_exports_saturate_too(target):
    operands = [i8(64, scale=0.05, zero_point=3), i8(64, scale=0.02)]
    check_exported(single_op("MUL", operands, i8(scale=COLLAPSED)), target)
    check_exported(layer_model("CONV_2D", *layer("int8 per channel", *LAYERS[0][1:], gain=1e9)), target)
    for name, x, w in LAYERS:
        check_exported(with_extreme_biases(name, x, w, "int8 per channel"), target)
    check_exported(deep_layer("CONV_2D", 67_000), target)
    picture = given(np.full((1, 260, 260, 1), 32767), i16(scale=1))
    check_exported(single_op("MEAN", [picture, const([1, 2])], i16(scale=1)), target)
