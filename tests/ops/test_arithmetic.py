import numpy as np
import pytest
from support import (
    c64,
    check,
    check_fails,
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
    model_of,
    single_op,
    u8,
    u32,
)
from support.flow import graph
from support.models import tensor
from support.quantized import BYTES, NARROW, SPECIAL_FLOATS, all_codes, all_pairs, random_quantized

from nnkiln.graph import DType

FUSED = ["ADD", "SUB", "MUL", "DIV"]
ACTIVATIONS = ["NONE", "RELU", "RELU6", "RELU_N1_TO_1"]
PLAIN_TYPES = {
    "ADD": [f16, f32, i16, i32, i64],
    "SUB": [f32, i32, i64],
    "MUL": [f16, f32, i16, i32, u32, i64, c64],
    "DIV": [f32, i32],
    "FLOOR_DIV": [f32, i8, i16, i32],
    "FLOOR_MOD": [f32, i8, i16, i32, i64],
    "MAXIMUM": [f16, f32, i8, u8, i16, i32, i64],
    "MINIMUM": [f16, f32, i8, u8, i16, i32, i64],
    "SQUARED_DIFFERENCE": [f32, i32],
    "PRELU": [f32],
}
SPECIAL_PAIRS = [given(grid.astype(np.float32)) for grid in np.meshgrid(SPECIAL_FLOATS, SPECIAL_FLOATS)]


def binary(name, inputs, output, activation="NONE", **options):
    if name in FUSED:
        options["fused_activation_function"] = activation
    return single_op(name, inputs, output, **options)


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, kinds in PLAIN_TYPES.items() for kind in kinds])
def test_plain_types(name, kind):
    divisors = given(
        [1, 3, 7, 100, 2, 9, 5, 11, 6] if kind in (u8, u32) else [1, -3, 7, -100, 2, -9, 5, 11, -6], kind()
    )
    check(binary(name, [kind(3, 5, 9), divisors], kind()))


@pytest.mark.parametrize(
    "shapes",
    [((), ()), ((), (19,)), ((2, 1, 3), (17, 1)), ((2, 1, 3, 1, 2, 5), (4, 1, 2, 2, 1)), ((0, 3), (1, 3)), ((1,), ())],
)
def test_broadcasting(shapes):
    check(binary("SUB", [f32(*shapes[0]), f32(*shapes[1])], f32()), expected=np.subtract)


@pytest.mark.parametrize("kind", [f32, i32])
@pytest.mark.parametrize(("name", "activation"), list(zip(FUSED, [*ACTIVATIONS[1:], "RELU6"], strict=True)))
def test_fused_activation(name, activation, kind):
    check(binary(name, [kind(4, 9, span=(-9, 9)), const([1, -2, 3] * 3, kind())], kind(), activation))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL", "PRELU"])
def test_every_pair_of_codes(name, dtype, seed):
    rng = np.random.default_rng([seed, len(name), dtype.bits])
    a, b = all_pairs(random_quantized(dtype, rng), random_quantized(dtype, rng))
    if (name, dtype) == ("PRELU", DType.INT16):
        b = all_codes(random_quantized(DType.INT8, rng))
    a = given(np.broadcast_to(a.sample, (256, 256)), a)
    check(binary(name, [a, b], random_quantized(dtype, rng, reach=(4, 32)), ACTIVATIONS[seed]))


@pytest.mark.parametrize("scales", [(1, 1, 1), (1, 1, 2), (0.5, 1, 4), (0.25, 0.75, 0.5), (1e-4, 1, 1), (1, 1, 1e-3)])
@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
def test_ties_of_both_signs(name, scales):
    a, b, output = (i8(scale=scale / 16, zero_point=point) for scale, point in zip(scales, (3, -7, 5), strict=True))
    check(binary(name, all_pairs(a, b), output))


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize("exponents", [(-12, -15, -12), (-13, -11, -11), (-12, -12, -12)])
@pytest.mark.parametrize("name", ["ADD", "SUB"])
def test_int16_powers_of_two(name, exponents, older):
    a, b, output = (i16(300, scale=2.0**exponent) for exponent in exponents)
    check(binary(name, [a, b], output, pot_scale_int16=older))


@pytest.mark.parametrize("dtype", BYTES)
def test_int16_product_in_8_bits(dtype):
    a, output = i16(5000, scale=2**-15), tensor(dtype, scale=2**-7, zero_point=dtype.limits[0] + 128)
    check(binary("MUL", [a, a], output))


@pytest.mark.parametrize("seed", range(3))
def test_quantized_squared_difference(seed):
    rng = np.random.default_rng(seed)
    a, b = (random_quantized(DType.INT8, rng) for _ in range(2))
    check(binary("SQUARED_DIFFERENCE", all_pairs(a, b), random_quantized(DType.INT8, rng, reach=(8, 200))))


@pytest.mark.parametrize("dtype", NARROW)
def test_quantized_division(dtype):
    rng, point = np.random.default_rng(1), 0 if dtype is DType.INT16 else dtype.limits[0] + 120
    a, b = rng.integers([[20], [1]], 110, (2, 4000)) * rng.choice([-1, 1], (2, 4000)) * (dtype.bits - 7) ** 2 + point
    like = tensor(dtype, scale=0.13, zero_point=point)
    check(binary("DIV", [given(a, like), given(b, like)], tensor(dtype, scale=0.031, zero_point=point)))


@pytest.mark.parametrize("kind", [i8, i16])
@pytest.mark.parametrize("output_scale", [1, 10, 5000])
def test_tiny_quantized_quotients(kind, output_scale):
    """LiteRT shifts these by more than 31 bits, and gives any code. Its reciprocal may miss a tie by a step."""
    a, b = np.meshgrid(np.arange(-128, 128), [-128, -37, -1, 1, 5, 64, 127])
    model = binary("DIV", [given(a, kind(scale=0.1)), given(b, kind(scale=0.1))], kind(scale=output_scale))
    exact = np.clip(a / b / output_scale, *kind().dtype.limits)
    (quotients,) = check(model, expected=np.rint(exact), litert_steps=1)
    assert np.abs(quotients - exact).max() < 0.5001


@pytest.mark.parametrize("name", ["FLOOR_MOD", "MAXIMUM", "MINIMUM", "POW", "ATAN2", "PRELU", "SQUARED_DIFFERENCE"])
def test_special_floats(name):
    check(binary(name, SPECIAL_PAIRS, f32()))


@pytest.mark.parametrize("activation", ["NONE", "RELU"])
@pytest.mark.parametrize("name", FUSED)
def test_arithmetic_stops_at_the_largest_float(name, activation):
    check(binary(name, SPECIAL_PAIRS, f32(), activation))


def test_floor_division_is_of_the_exact_quotient():
    check(binary("FLOOR_DIV", [given([1.0, 7.0, -7.0, 0.3]), given([0.1, -2.0, 2.0, 0.1])], f32()))


def test_floor_mod_is_exact_at_any_magnitude():
    rng = np.random.default_rng(0)
    a, b = (np.exp(rng.uniform(-100, 88, (2, 3000))) * rng.choice([-1, 1], (2, 3000))).astype(np.float32)
    check(binary("FLOOR_MOD", [given(a), given(b)], f32()), atol=0, ulps=0)


@pytest.mark.parametrize("name", ["FLOOR_DIV", "FLOOR_MOD", "DIV"])
def test_the_quotient_that_overflows_does_not_trap(name):
    model = binary(name, [given([-(2**31)] * 9), given([-1] * 9)], i32())
    check(model, expected=np.full(9, 0 if name == "FLOOR_MOD" else -(2**31)))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, 0.5, -0.5, 0.75, -0.75, 1.7, -3])
def test_constant_exponents(exponent):
    check(binary("POW", [given([*SPECIAL_FLOATS, 3.0, 7.25]), const(float(exponent))], f32()))


def test_whole_powers_are_exact():
    inputs = [given(np.arange(-12, 13, dtype=np.float32)[:, None]), given(np.arange(7, dtype=np.float32))]
    check(binary("POW", inputs, f32()), atol=0, ulps=0)


def test_integer_powers():
    bases = given(np.array([-46341, -7, -2, -1, 0, 1, 2, 3, 46340, 2**31 - 1], np.int32)[:, None])
    check(binary("POW", [bases, given([0, 1, 2, 3, 11, 30, 31, 32, 33, 64, 1001])], i32()))


@pytest.mark.parametrize("kind", [f16, f32, f64])
def test_atan2(kind):
    check(binary("ATAN2", [kind(50), kind(50)], kind()), compiled=kind is not f64)


@pytest.mark.parametrize("kind", [f32, i32])
def test_add_n(kind):
    check(single_op("ADD_N", [kind(3, 7)] * 5, kind()))


@pytest.mark.parametrize(
    ("name", "count", "like"),
    [
        ("ADD", 170, f32(9)),
        ("SUB", 40, i8(9, scale=0.05, zero_point=3)),
        ("MUL", 60, i16(9, scale=0.01, span=(95, 105))),
    ],
)
def test_a_long_chain_is_not_fused_past_pythons_stack(name, count, like):
    def chain(builder, x):
        y = x
        for _ in range(count):
            y = builder.apply(name, y, x)
        return [y]

    check(model_of(graph([like], chain)))


@pytest.mark.parametrize(
    ("name", "kind", "second"),
    [("DIV", i32, 0), ("FLOOR_DIV", i32, 0), ("FLOOR_DIV", f32, 0), ("FLOOR_MOD", i64, 0), ("POW", i32, -1)],
)
def test_undefined_results_fail_the_run(name, kind, second):
    check_fails(binary(name, [kind(3), given([1, second, 1], kind())], kind()), match="by zero|negative exponent")


def test_quantized_division_by_zero_fails_the_run():
    like = i8(2, scale=0.1, zero_point=4)
    check_fails(binary("DIV", [like, given([1, 4], like)], like), match="by zero")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (binary("ADD", [f32(2, 3), f32(2)], f32()), "broadcast"),
        (binary("ADD", [f32(2), i32(2)], f32()), "must be float32"),
        (binary("ADD", [f32(2), None], f32()), "missing"),
        (binary("ADD", [f32(2), f32(2)], f32(), "TANH"), "fused activation"),
        (binary("ADD", [i8(2, scale=1), i8(2)], i8(scale=1)), "positive scale"),
        (binary("MUL", [i8(2, scale=[1, 2]), i8(2, scale=1)], i8(scale=1)), "one positive scale"),
        (single_op("ADD_N", [f32(2), f32(1)], f32()), "one shape"),
    ],
)
def test_refusals(model, message):
    check_refused(model, message)
