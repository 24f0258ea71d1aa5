import numpy as np
import pytest
from support import check, check_refused, f16, f32, given, i8, i16, single_op
from support.models import tensor
from support.quantized import BYTES, random_quantized

SHAPES = [(1,), (40, 2), (2, 3, 5, 17), (9, 64), (3, 401)]
FLOAT_OPTIONS = {"SOFTMAX": {"beta": 0.7}, "LOG_SOFTMAX": {}, "L2_NORMALIZATION": {"fused_activation_function": "NONE"}}


def probabilities(dtype):
    return tensor(dtype, scale=2.0**-dtype.bits, zero_point=dtype.limits[0])


@pytest.mark.parametrize("shape", [*SHAPES, (0, 3)])
@pytest.mark.parametrize("name", FLOAT_OPTIONS)
def test_float32(name, shape):
    check(single_op(name, [f32(*shape, span=(-9, 9))], f32(), **FLOAT_OPTIONS[name]))


@pytest.mark.parametrize("name", FLOAT_OPTIONS)
def test_masks_and_special_floats(name):
    rows = [[0, -np.inf, 1], [-1e4, 3, -1e30], [np.nan, 0, 1], [np.inf, 0, 1], [-np.inf] * 3, [0, 0, 0], [900, 901, 0]]
    check(single_op(name, [given(rows, f32())], f32(), **FLOAT_OPTIONS[name]))


def test_masked_probabilities_are_exactly_zero():
    check(single_op("SOFTMAX", [given([5.0, -1e4, -np.inf])], f32(), beta=1.0), atol=0, ulps=0)


def test_float16_softmax():
    check(single_op("SOFTMAX", [f16(4, 9)], f16(), beta=1.0))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("widens", [False, True])
@pytest.mark.parametrize("dtype", BYTES)
def test_8_bit_softmax(dtype, widens, shape):
    rng = np.random.default_rng(shape)
    x, output = random_quantized(dtype, rng, *shape, reach=(2, 90)), probabilities(i16().dtype if widens else dtype)
    check(single_op("SOFTMAX", [x], output, beta=rng.choice([1.0, 0.4, 2.5])), runs=5)


@pytest.mark.parametrize("scale", [1e-4, 3.0, 500.0])
def test_8_bit_softmax_at_extreme_scales(scale):
    check(single_op("SOFTMAX", [i8(20, 10, scale=scale, span=(-9, 9))], probabilities(i8().dtype), beta=1.0))


@pytest.mark.parametrize("classes", [600, 1001, 5000, 9000])
def test_flat_rows_on_which_litert_aborts(classes):
    model = single_op("SOFTMAX", [given(np.zeros(classes), i8(scale=0.1))], probabilities(i8().dtype), beta=1.0)
    check(model, expected=np.full(classes, -128))


@pytest.mark.parametrize("shape", SHAPES)
def test_int16_softmax(shape):
    x = random_quantized(i16().dtype, np.random.default_rng(shape), *shape, reach=(2, 60))
    check(single_op("SOFTMAX", [x], i16(scale=2**-15), beta=1.0), runs=5)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", BYTES)
def test_quantized_log_softmax(dtype, shape):
    x = random_quantized(dtype, np.random.default_rng(shape), *shape, reach=(2, 90))
    check(single_op("LOG_SOFTMAX", [x], tensor(dtype, scale=1 / 16, zero_point=dtype.limits[1])), runs=5)


@pytest.mark.parametrize("spread", [1, 100])
@pytest.mark.parametrize("shape", [(40, 1), (200, 3), (2, 3, 5, 17), (3, 20000)])
@pytest.mark.parametrize("dtype", BYTES)
def test_quantized_l2_normalization(dtype, shape, spread):
    middle = dtype.limits[0] + 128
    x = tensor(dtype, *shape, scale=0.1, zero_point=middle + 9, span=(middle + 9 - spread, middle + 9 + spread))
    output = tensor(dtype, scale=1 / 128, zero_point=middle)
    check(single_op("L2_NORMALIZATION", [x], output, fused_activation_function="NONE"))


@pytest.mark.parametrize(("radius", "beta"), [(0, 1.0), (2, 0.75), (5, 0.5), (400, 0.3)])
def test_local_response_normalization(radius, beta):
    options = {"radius": radius, "bias": 1.5, "alpha": 0.4, "beta": beta}
    check(
        single_op("LOCAL_RESPONSE_NORMALIZATION", [f32(2, 3, 2, 19)], f32(), **options),
        resolver="BUILTIN_WITHOUT_DEFAULT_DELEGATES",
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (single_op("SOFTMAX", [f32()], f32(), beta=1.0), "no axis"),
        (single_op("SOFTMAX", [i8(3, scale=1)], i8(scale=1), beta=1.0), "scale 1/256"),
        (single_op("SOFTMAX", [i8(3, scale=1)], probabilities(i8().dtype), beta=-1.0), "negative"),
        (single_op("LOG_SOFTMAX", [i8(3, scale=1)], i8(scale=1 / 16)), "zero point 127"),
        (single_op("L2_NORMALIZATION", [f32(3)], f32(), fused_activation_function="RELU"), "activation"),
        (single_op("LOCAL_RESPONSE_NORMALIZATION", [f32(1, 1, 1, 3)], f32(), radius=-1), "radius"),
    ],
)
def test_refusals(model, message):
    check_refused(model, message)
