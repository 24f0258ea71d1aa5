"""What Samsung's onert-micro and luci-interpreter run, and LiteRT does not."""

import numpy as np
import pytest
from support import check, check_refused, const, f32, given, i8, i16, i32, single_op, u8, variable, weights
from support.conversions import check_converted

import nnkiln

# The cell of onert-micro's own int8 test (Samsung Electronics, Apache-2.0), with its first steps. By gate: the scale
# and the bytes of the weights on the input, the same for those on the state, and the bias.
GATES = [
    ("67216d3b", "7fdb47d400ba1c49d9b198a7764d90ab195d72fae195070563fb6e59d90e940401723b8e584ad1d6",
     "24567e3b", "7fd4bfc1", 0),
    ("ec45693b", "bd210b84f4c6673f19c25f92194a9aefbb794593091750dd2e5ce35fc981b91a5e4584e1b4e3581b",
     "06a6653b", "f6107f09", 812),
    ("b9bc683b", "03a1302e081d39e1edea19c086e47150c64f05bcf7df93ea94bd00492a2ad05e0681dde0aff97124",
     "3810b83b", "f481111f", 0),
    ("3fac6e3b", "9bf85aaa6c6a2f8a9fe17e8581e1ea6d8928d149826b25481ac6ce0bcdd22451f348f66fe25c365b",
     "5f5f7d3b", "7f5f7e84", 0),
]  # fmt: skip
STEPS = """
-19 -32 -10 -8 -23 -21 -19 -8 -10 -19 -35 -28 -19 -19 -8 -17 -17 -19 5 -19
-30 -21 -30 -8 -28 -37 -30 -17 -10 -28 -30 -17 -19 -21 -19 -19 12 -6 -10 -8
-10 -8 -21 -19 -30 -19 -8 -6 -24 -17 -8 -8 -19 -10 -28 -48 -10 -19 -19 -17
1 -30 -21 -17 12 -19 -1 -19 -17 -1 -30 -19 -19 -28 -1 -10 -32 -19 -19 -21
-19 -39 -8 -6 -12 -21 -28 -19 -15 -26 -19 -17 -19 -19 -19 -19 -28 -19 -17 -30
3 -10 -28 -30 -10 -19 -19 -21 -8 -28 -19 -19 -28 -17 -19 -19 -19 -17 -17 -8
"""
OUTPUTS = [[0, 85], [0, 98], [0, 66], [29, -7], [13, -95], [-5, -90]]


def lstm(x, on_input, on_state, biases, hidden, cell, **options):
    inputs = [x, *on_input, *on_state, *[None] * 3, *biases, None, None, variable(hidden), variable(cell)]
    output = i8(scale=hidden.scale, zero_point=hidden.zero_point)
    return single_op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, output, fused_activation_function="TANH", **options)


def random_lstm(cell_exponent=-12, time_major=False, **options):
    on_input, on_state = ([weights(i8(5, depth, scale=0.01), seed + depth) for seed in range(4)] for depth in (3, 5))
    biases = [weights(i32(5, span=(-3000, 3000)), seed) for seed in range(4)]
    x = i8(*((6, 2) if time_major else (2, 6)), 3, scale=0.02, zero_point=9)
    states = i8(2, 5, scale=1 / 128, zero_point=-3), i16(2, 5, scale=2.0**cell_exponent)
    return lstm(x, on_input, on_state, biases, *states, time_major=time_major, **options)


def test_the_int8_lstm_without_intermediates_gives_onert_micro_s_bytes():
    def scale(digits):
        return float(np.frombuffer(bytes.fromhex(digits), "<f4")[0])

    def matrix(scale_digits, digits):
        return const(np.frombuffer(bytes.fromhex(digits), np.int8).reshape(2, -1), like=i8(scale=scale(scale_digits)))

    x = given(np.array(STEPS.split(), np.int8).reshape(1, 6, 20), like=i8(scale=scale("a336b13e"), zero_point=-26))
    matrices = [matrix(*gate[:2]) for gate in GATES], [matrix(*gate[2:4]) for gate in GATES]
    states = i8(1, 2, scale=scale("1d87fd3b")), i16(1, 2, scale=2.0**-15)
    model = lstm(x, *matrices, [const([gate[4]] * 2) for gate in GATES], *states, cell_clip=10.0)
    check(model, expected=lambda x: np.int8([OUTPUTS]), format="circle")


@pytest.mark.parametrize(
    ("cell_exponent", "time_major", "cell_clip"), [(-15, False, 0.0), (-12, True, 0.7), (-9, False, 0.0)]
)
def test_it_is_within_a_step_of_the_cell_that_litert_is_given(cell_exponent, time_major, cell_clip):
    model = random_lstm(cell_exponent, time_major, cell_clip=cell_clip)
    reference = nnkiln.compile(model, backend="reference")
    check(model, expected=reference.run, format="circle", runs=2)
    check_converted(model, runs=2, steps=1)


def test_it_has_no_optional_parts():
    on_input, on_state = ([None, *(weights(i8(2, 2, scale=0.01)),) * 3] for _ in range(2))
    states = i8(1, 2, scale=0.01), i16(1, 2, scale=2.0**-12)
    model = lstm(i8(1, 1, 2, scale=0.1), on_input, on_state, [None, *(const([0, 0]),) * 3], *states)
    check_refused(model, "four gates", format="circle")


@pytest.mark.parametrize("source", [f32(3, 1), i8(3, 1, scale=0.5)])
def test_the_custom_broadcast(source):
    model = single_op("CUSTOM:BroadcastTo", [source, const([2, 3, 4])], source.with_shape(()))
    check(model, expected=lambda x: np.broadcast_to(x, (2, 3, 4)), format="circle")


@pytest.mark.parametrize(
    ("x", "slopes"),
    [
        (
            i16(2, 9, 3, scale=0.01),
            const(np.int16([[1, -1, 1]]), like=i16(scale=[0.3, 0.002, 0.9], zero_point=0, axis=1)),
        ),
        (
            u8(2, 9, 3, scale=0.01, zero_point=99),
            const(np.uint8([1, 0, 1]), like=u8(scale=[0.3, 0.2, 0.9], zero_point=[0, 1, 0], axis=0)),
        ),
    ],
)
def test_prelu_with_a_scale_for_each_slope(x, slopes):
    def expected(codes):
        steps = codes.astype(np.int64) - x.zero_point
        alpha = (slopes.value - slopes.quantization.zero_points) * slopes.quantization.scales
        return np.clip(np.rint(np.where(steps < 0, steps * alpha, steps)) + x.zero_point, *x.dtype.limits).astype(
            codes.dtype
        )

    model = single_op("PRELU", [x, slopes], x.with_shape(()))
    check(model, expected=expected, format="circle", litert_steps=1)  # fixed point rounds twice
    check_converted(model, steps=1)
