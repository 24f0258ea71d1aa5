import numpy as np
import pytest
from support import (
    boolean,
    c64,
    check,
    check_refused,
    f16,
    f32,
    f64,
    given,
    i8,
    i16,
    i32,
    i64,
    single_op,
    string,
    u8,
    u16,
    u32,
    u64,
)
from support.quantized import NARROW, SPECIAL_FLOATS, all_pairs, random_quantized

COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]


@pytest.mark.parametrize("kind", [f16, i16, i32, i64])
@pytest.mark.parametrize("name", COMPARISONS)
def test_comparisons(name, kind):
    model = single_op(name, [given([[-2], [0], [3]], kind()), given(np.arange(-5, 6), kind())], boolean())
    check(model, expected=np.not_equal if (name, kind) == ("NOT_EQUAL", i16) else None)  # LiteRT finds all equal


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparing_special_floats(name):
    check(single_op(name, [given([[x] for x in SPECIAL_FLOATS]), given(SPECIAL_FLOATS)], boolean()))


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", COMPARISONS)
def test_comparing_codes_of_different_scales(name, dtype):
    rng = np.random.default_rng(len(name))
    check(single_op(name, all_pairs(random_quantized(dtype, rng), random_quantized(dtype, rng)), boolean()))


def test_comparing_codes_with_scales_that_litert_lacks():
    a, b = all_pairs(u8(scale=4, zero_point=9), u8(scale=1, zero_point=100))
    check(single_op("LESS", [a, b], boolean()), expected=lambda a, b: (a - 9.0) * 4 < b - 100.0)


@pytest.mark.parametrize("name", ["EQUAL", "NOT_EQUAL"])
def test_equality_of_truths_and_strings(name):
    check(single_op(name, [boolean(20), boolean(3, 1)], boolean()))
    words = [given([b"a", b"", b"ab"], string()), given([[b"ab"], [b"a"]], string())]
    check(single_op(name, words, boolean()), compiled=False)


@pytest.mark.parametrize(("name", "count"), [("LOGICAL_AND", 2), ("LOGICAL_OR", 2), ("LOGICAL_NOT", 1)])
def test_logic(name, count):
    check(single_op(name, [boolean(3, 1, 21), boolean(4, 1)][:count], boolean()))


@pytest.mark.parametrize("kind", [i8, u8, i16, u16, i32, u32])
def test_bits(kind):
    whole = kind(5, 9, span=kind().dtype.limits)
    check(single_op("BITWISE_XOR", [whole, whole], kind()))
    amounts = given(np.array([0, 1, 7, 8, 15, 16, 31, 40, -1]).astype(kind().dtype.numpy))
    check(single_op("RIGHT_SHIFT", [whole, amounts], kind()))


@pytest.mark.parametrize("kind", [f16, f32, f64, i8, u8, i16, i32, u32, i64, u64, boolean, c64])
def test_select_v2(kind):
    check(single_op("SELECT_V2", [boolean(4, 1, 9), kind(3, 1), kind(9)], kind()))


@pytest.mark.parametrize("condition", [(), (4,), (4, 3, 4)])
def test_select(condition):
    check(single_op("SELECT", [boolean(*condition), f32(4, 3, 4), f32(4, 3, 4)], f32()), runs=3)


def test_select_among_single_elements():
    check(single_op("SELECT", [boolean(1), i32(), i32(1)], i32(1)), runs=3)


@pytest.mark.parametrize(
    ("name", "inputs", "output", "message"),
    [
        ("LESS", [f32(2), f32(2)], f32(), "must be bool"),
        ("LESS", [f32(2), i32(2)], boolean(), "must be float32"),
        ("SELECT", [boolean(3), f32(2, 3), f32(2, 3)], f32(), "does not fit"),
        ("SELECT", [boolean(2), f32(2, 3), f32(2, 1)], f32(), "one shape"),
        ("SELECT_V2", [i32(2), f32(2), f32(2)], f32(), "must be bool"),
    ],
)
def test_refusals(name, inputs, output, message):
    check_refused(single_op(name, inputs, output), message)
