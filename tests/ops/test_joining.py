import numpy as np
import pytest
from support import check, check_refused, const, f32, given, i8, i16, i32, single_op, u8, weights


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [([(2, 3), (2, 37), (2, 1)], -1), ([(1, 5), (0, 5), (3, 5)], 0), ([(2, 2, 3)], 1),
     ([(0, 2), (0, 3)], 1)],
)  # fmt: skip
def test_concatenation(shapes, axis):
    check(single_op("CONCATENATION", [f32(*shape) for shape in shapes], f32(), axis=axis))


def test_scalars_join_into_a_list():
    check(single_op("CONCATENATION", [const(1), const(2)], i32(), axis=0))
    check(single_op("CONCATENATION", [i32(), i32()], i32(), axis=0), expected=lambda a, b: np.stack([a, b]))


def test_concatenation_with_a_constant():
    check(single_op("CONCATENATION", [weights(i32(2, 3)), i32(2, 4)], i32(), axis=1))


@pytest.mark.parametrize("seed", range(8))
def test_concatenation_rescales_bytes(seed):
    rng = np.random.default_rng(seed)
    scales = [*np.exp(rng.uniform(-5, 0, 3)), 0.5 * 0.25, 0.25] if seed else [1e-4, 3, 0.375, 0.125, 0.25]
    points = rng.integers(0, 256, 5)

    def model(kind, shift):
        *sources, output = (kind(scale=s, zero_point=p - shift) for s, p in zip(scales, points, strict=True))
        inputs = [given(np.arange(256) - shift, like) for like in (*sources, output)]
        return single_op("CONCATENATION", inputs, output, axis=0)

    (unsigned,) = check(model(u8, 0))
    check(model(i8, 128), expected=unsigned.astype(int) - 128)  # LiteRT refuses this, and NNAPI defines it so


def test_concatenation_copies_int16_whatever_its_scale():
    check(single_op("CONCATENATION", [i16(3, scale=0.5), i16(4, scale=0.25)], i16(scale=1), axis=0))


@pytest.mark.parametrize(
    ("like", "activation", "limits"),
    [(f32(), "RELU_N1_TO_1", (-1, 1)), (i8(scale=0.1, zero_point=-9), "RELU6", (-9, 51))],
)
def test_concatenation_with_an_activation(like, activation, limits):
    model = single_op("CONCATENATION", [like.with_shape((20,))] * 2, like, fused_activation_function=activation)
    check(model, expected=lambda a, b: np.concatenate([a, b]).clip(*limits))


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((), -1), ((2, 19), 0), ((2, 19), -1), ((2, 19), -2), ((0,), 1)])
def test_pack(shape, axis):
    check(single_op("PACK", [f32(*shape)] * 3, f32(), values_count=3, axis=axis))


@pytest.mark.parametrize(
    ("name", "inputs", "output", "options", "problem"),
    [
        ("CONCATENATION", [f32(2, 3), f32(3, 3)], f32(), {"axis": 1}, "differ only"),
        ("CONCATENATION", [f32(2), f32()], f32(), {"axis": 0}, "differ only"),
        ("CONCATENATION", [f32(2), i32(2)], f32(), {"axis": 0}, "must be"),
        ("CONCATENATION", [f32(2)], f32(), {"fused_activation_function": "TANH"}, "TANH"),
        ("CONCATENATION", [u8(2, scale=1)], u8(), {"axis": 0}, "positive scale"),
        ("PACK", [f32(2), f32(3)], f32(), {"values_count": 2}, "same shape"),
        ("PACK", [f32(2)], f32(), {"values_count": 2}, "options say 2"),
        ("PACK", [i8(2, scale=1)], i8(scale=2), {"values_count": 1}, "same quantisation"),
    ],
)
def test_refused(name, inputs, output, options, problem):
    check_refused(single_op(name, inputs, output, **options), problem)
