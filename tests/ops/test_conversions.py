import ml_dtypes
import numpy as np
import pytest
from support import (
    boolean,
    c64,
    check,
    check_refused,
    const,
    f16,
    f32,
    f64,
    given,
    i8,
    i16,
    i32,
    i64,
    single_op,
    u8,
    u16,
    u32,
    u64,
    weights,
)
from support.models import tensor
from support.quantized import BYTES, NARROW, SPECIAL_FLOATS, all_codes, random_quantized

from nnkiln.graph import DType

KINDS = [f16, f32, f64, i8, u8, i16, u16, i32, u32, i64, boolean, c64]


@pytest.mark.parametrize("scale", [0.25, 0.013])
@pytest.mark.parametrize("dtype", NARROW)
def test_quantize_at_and_beside_ties(dtype, scale):
    ties = (np.arange(-700, 700) * (0.5 if dtype in BYTES else 50.5) * np.float32(scale)).astype(np.float32)
    values = np.r_[ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties)]
    check(single_op("QUANTIZE", [given(values)], tensor(dtype, scale=scale, zero_point=7 * (dtype in BYTES))))


def test_quantize_saturates_where_litert_overflows():
    model = single_op("QUANTIZE", [given([np.inf, 1e20, -1e20, -np.inf, np.nan])], i8(scale=0.1, zero_point=3))
    check(model, expected=np.array([127, 127, -128, -128, -128]))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("kind", [i8, u8])
def test_per_channel(kind, axis):
    codes = kind(3, 3, 10, scale=[0.01, 0.02, 0.05], zero_point=[0, 100, 31], axis=axis)
    check(single_op("QUANTIZE", [f32(3, 3, 10)], codes))
    check(single_op("DEQUANTIZE", [codes], f32()), atol=0, ulps=0)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("old", "new"),
    [*((a, b) for a in BYTES for b in BYTES), *((DType.INT16, b) for b in (DType.INT8, DType.INT16, DType.INT32))],
)
def test_requantize(old, new, seed):
    rng = np.random.default_rng(seed)
    output = i32(scale=1e-6 * 7**seed) if new is DType.INT32 else random_quantized(new, rng)
    check(single_op("QUANTIZE", [all_codes(random_quantized(old, rng))], output))


@pytest.mark.parametrize("scale", [0.5, 1, 2, 4])
def test_requantize_ties_and_the_sign_flip(scale):
    check(single_op("QUANTIZE", [all_codes(u8(scale=1, zero_point=128))], i8(scale=scale)))


@pytest.mark.parametrize("kind", [i8, i16])
def test_requantize_int32(kind):
    check(single_op("QUANTIZE", [i32(99, scale=1e-4, span=(-(10**6), 10**6))], kind(scale=0.37)))


@pytest.mark.parametrize("dtype", NARROW)
def test_dequantize_is_exact(dtype):
    x = all_codes(random_quantized(dtype, np.random.default_rng(0)))
    check(single_op("DEQUANTIZE", [x], f32()), atol=0, ulps=0)


@pytest.mark.parametrize("like", [f16(4, 6), tensor(DType.INT4, 4, 6, scale=0.3), i8(4, 6, scale=0.3)])
def test_dequantize_weights(like):
    check(single_op("DEQUANTIZE", [weights(like)], f32()), atol=0, ulps=0)


def test_dequantize_blocks():
    scales = np.array([[1, 2], [4, 0.5]])
    codes = weights(tensor(DType.INT4, 2, 64, scale=scales, axis=1, block_size=32))
    check(single_op("DEQUANTIZE", [codes], f32()), expected=codes.value * scales.repeat(32, 1))


@pytest.mark.parametrize(("low", "high", "bits"), [(-1, 1, 8), (0.1, 1.7, 4), (-3, -0.5, 16), (-0.3, 1.1, 2)])
def test_fake_quant(low, high, bits):
    x = given(np.r_[SPECIAL_FLOATS, np.linspace(-3, 3, 999)], f32())
    check(single_op("FAKE_QUANT", [x], f32(), min=low, max=high, num_bits=bits), atol=0, ulps=0)


@pytest.mark.parametrize("new", KINDS)
@pytest.mark.parametrize("old", KINDS)
def test_cast(old, new):
    dtype = old().dtype
    span = dtype.limits if dtype.is_integer else (0, 120)
    x = np.random.default_rng(0).uniform(*span, 19) * np.r_[0, 1e-2, [1] * 17]
    check(single_op("CAST", [given(x, old())], new()), atol=0, ulps=0)


@pytest.mark.parametrize("new", [i8, u8, i16, u16, i32, u32, i64, boolean, f16])
def test_cast_saturates(new):
    values = [*SPECIAL_FLOATS, 127.9, -128.9, 255.5, 7e4, 2.0**31 - 128, 2.0**31, -(2.0**31), 3e9, 2.0**63, -1e19]
    check(single_op("CAST", [given(values)], new()))


def test_cast_uint64():
    big = np.array([0, 5, 2**63 - 1, 2**63, 2**63 + 2**39 + 1, 2**64 - 1], np.uint64)
    check(single_op("CAST", [given(big)], f32()), expected=big.astype(np.float32), atol=0, ulps=0)
    model = single_op("CAST", [given([-1.0, 7.5, 2.0**63, 1.5 * 2**63, 1e30])], u64())
    check(model, expected=np.array([0, 7, 2**63, 3 * 2**62, 2**64 - 1], np.uint64))


def test_cast_to_bfloat16_rounds_to_even():
    x = np.array([*SPECIAL_FLOATS, 1 + 2**-8, 1 + 3 * 2**-8, 3.14159, 3.4e38], np.float32)
    wanted = x.astype(ml_dtypes.bfloat16).astype(np.float32)
    check(single_op("CAST", [given(x)], tensor(DType.BFLOAT16)), expected=wanted, atol=0, ulps=0)


def test_cast_int4_weights():
    check(single_op("CAST", [const(np.arange(-8, 7), tensor(DType.INT4))], f32()))


@pytest.mark.parametrize(
    ("old", "new"),
    [(f32(9), i32), (i32(9), u32), (u32(9), f32), (f32(3, 2), u8), (i64(5), i16), (i64(5), f32), (i8(9, 4), u32),
     (i16(3, 4), i64), (u8(2), i16), (i32(), i8), (f32(5, 2), f64), (f16(9), i16), (u16(9), f16), (f16(4, 2), i32)],
)  # fmt: skip
def test_bitcast(old, new):
    check(single_op("BITCAST", [old], new()), atol=0, ulps=0, compiled=DType.FLOAT16 not in (old.dtype, new().dtype))


@pytest.mark.parametrize(
    ("name", "x", "output", "message"),
    [
        ("QUANTIZE", f32(2), i8(), "needs a scale"),
        ("QUANTIZE", f32(2), i8(scale=-1), "positive"),
        ("QUANTIZE", f32(2), f32(), "must be int8"),
        ("QUANTIZE", f32(3), i8(2, scale=[1, 2]), "2 scales for 3"),
        ("DEQUANTIZE", i8(2, scale=1, zero_point=300), f32(), "zero point"),
        ("BITCAST", i8(2, 3), i32(), "size 4"),
        ("FAKE_QUANT", f32(2), f32(), "bits"),
    ],
)
def test_refusals(name, x, output, message):
    check_refused(single_op(name, [x], output), message)
