"""Activations and the other functions of one operand."""

import numpy as np
import pytest
from support import c64, check, check_fails, check_refused, f16, f32, f64, given, i8, i16, i32, i64, single_op
from support.models import tensor
from support.quantized import BYTES, NARROW, SPECIAL_FLOATS, all_codes, random_quantized

from nnkiln.graph import DType

SIGNED = [DType.INT8, DType.INT16]
OPTIONS = {"LEAKY_RELU": [{"alpha": 0.2}, {"alpha": -1.3}], "GELU": [{"approximate": False}, {"approximate": True}]}
QUANTIZED_TYPES = {
    "RELU": NARROW, "RELU6": NARROW, "RELU_N1_TO_1": BYTES, "RELU_0_TO_1": BYTES, "LEAKY_RELU": NARROW,
    "LOGISTIC": NARROW, "TANH": NARROW, "ELU": [DType.INT8], "GELU": NARROW, "HARD_SWISH": BYTES, "ABS": SIGNED,
    "NEG": SIGNED, "EXP": SIGNED, "LOG": SIGNED, "SQRT": SIGNED, "RSQRT": SIGNED,
}  # fmt: skip
FLOAT_NAMES = [*QUANTIZED_TYPES, "SIGN", "SQUARE", "SIN", "COS", "FLOOR", "CEIL", "ROUND"]


@pytest.mark.parametrize(("name", "options"), [(n, options) for n in FLOAT_NAMES for options in OPTIONS.get(n, [{}])])
def test_float32(name, options):
    values = np.r_[SPECIAL_FLOATS, np.arange(-120, 120, 0.125), np.random.default_rng(0).normal(size=999)]
    check(single_op(name, [given(values, f32())], f32(), **options))


@pytest.mark.parametrize("name", ["LOGISTIC", "TANH", "GELU", "NEG", "SIN", "COS", "FLOOR", "ROUND"])
def test_float16(name):
    options = {"approximate": False} if name == "GELU" else {}
    # LiteRT rounds each step to float16, whose spacing below 1 is up to 5e-4.
    check(single_op(name, [f16(3, 11)], f16(), **options), atol=5e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("ABS", i16), ("ABS", i32), ("NEG", i8), ("NEG", i16), ("NEG", i32), ("NEG", i64), ("SIGN", i32), ("SIGN", f64)],
)
def test_plain_types(name, kind):
    ends = kind().dtype.limits if kind().dtype.is_integer else (-1e300, np.nan)
    check(single_op(name, [given([*ends, -5, -1, 0, 1, 7], kind())], kind()))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (1, 2, 1, 2, 1, 3)])
def test_any_rank(shape):
    check(single_op("TANH", [f32(*shape)], f32()), expected=np.tanh)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("name", "dtype"), [(n, dtype) for n, dtypes in QUANTIZED_TYPES.items() for dtype in dtypes])
def test_every_code(name, dtype, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    x, output = all_codes(random_quantized(dtype, rng)), random_quantized(dtype, rng)
    if name == "LOGISTIC" or (name, dtype) == ("TANH", DType.INT16):
        output = tensor(dtype, scale=1 / 256, zero_point=dtype.limits[0]) if dtype in BYTES else i16(scale=2**-15)
    if name.endswith("SQRT"):
        x = given(x.sample[x.sample >= x.zero_point], x)
    check(single_op(name, [x], output, **OPTIONS.get(name, [{}] * 2)[seed % 2]))


@pytest.mark.parametrize("scale", [2**-12, 2**-11, 2**-13, 1e-3, 0.7])
@pytest.mark.parametrize("name", ["LOGISTIC", "TANH"])
def test_int16_table_at_its_special_scales(name, scale):
    check(single_op(name, [all_codes(i16(scale=scale))], i16(scale=2**-15)))


@pytest.mark.parametrize("ratio", [1, 0.5, 2])
@pytest.mark.parametrize("name", ["RELU", "RELU6", "ABS"])
def test_ties_and_equal_scales(name, ratio):
    check(single_op(name, [all_codes(i8(scale=0.125 * ratio, zero_point=-9))], i8(scale=0.125, zero_point=-20)))


@pytest.mark.parametrize(
    ("name", "dtype", "function"),
    [
        ("HARD_SWISH", DType.INT16, lambda x: x * np.clip(x + 3, 0, 6) / 6),
        ("ELU", DType.INT16, lambda x: np.where(x < 0, np.expm1(x), x)),
        ("RELU_0_TO_1", DType.INT16, lambda x: np.clip(x, 0, 1)),
        ("SIN", DType.INT8, np.sin),
        ("COS", DType.INT16, np.cos),
    ],
)
def test_types_that_litert_lacks(name, dtype, function):
    x = all_codes(tensor(dtype, scale=4 / 2**dtype.bits))
    wanted = np.rint(function(x.sample * x.scale) / x.scale)
    check(single_op(name, [x], tensor(dtype, scale=x.scale)), expected=wanted, litert_steps=2)  # knots are rounded too


@pytest.mark.parametrize("name", ["REAL", "IMAG", "COMPLEX_ABS"])
def test_complex(name):
    values = [complex(a, b) for a in SPECIAL_FLOATS for b in [*SPECIAL_FLOATS, 2e38, 3e-25]]
    check(single_op(name, [given(values, c64())], f32()), atol=2e-45)  # one subnormal step
    check(single_op(name, [given(values, tensor(DType.COMPLEX128))], f64()), compiled=False)


@pytest.mark.parametrize("name", ["SQRT", "RSQRT"])
@pytest.mark.parametrize("kind", [i8, i16])
def test_the_root_of_a_negative_code_fails_the_run(name, kind):
    check_fails(single_op(name, [given([4, -1], kind(scale=0.1))], kind(scale=0.1)), match="negative")


@pytest.mark.parametrize(
    ("name", "x", "output", "message"),
    [
        ("RELU", i8(2), i8(), "positive scale"),
        ("RELU", f32(2), i8(scale=1), "must be float32"),
        ("FLOOR", i32(2), i32(), "must be float32"),
        ("TANH", i16(2, scale=1e-3), i16(scale=1e-3), "scale 1/32768"),
        ("EXP", i16(2, scale=1e-3, zero_point=1), i16(scale=1e-3), "zero point 0"),
        ("REAL", c64(2), f64(), "must be float32"),
    ],
)
def test_refusals(name, x, output, message):
    check_refused(single_op(name, [x], output), message)
