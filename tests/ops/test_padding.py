import numpy as np
import pytest
from support import check, check_refused, const, f32, i8, i16, i32, i64, single_op

WIDTHS = [
    ((2, 5, 7, 3), [[0, 0], [1, 2], [3, 0], [0, 0]]),
    ((3, 35), [[0, 1], [18, 3]]),
    ((2, 2, 2, 2, 2), [[1, 0], [0, 1], [1, 1], [0, 0], [1, 0]]),
    ((4,), [[0, 0]]),
]


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(("shape", "widths"), WIDTHS)
def test_pad(shape, widths, index):
    check(single_op("PAD", [f32(*shape), const(widths, index())], f32()))


@pytest.mark.parametrize("index", [i8, i16])
def test_pad_with_narrow_widths(index):
    check(single_op("PAD", [f32(2), const([[100, 127]], index())], f32()))


@pytest.mark.parametrize(("shape", "widths"), WIDTHS)
def test_pad_fills_with_the_zero_point(shape, widths):
    check(single_op("PAD", [i8(*shape, scale=1, zero_point=-7), const(widths)], i8(scale=1, zero_point=-7)))


@pytest.mark.parametrize("fill", [const(-0.0), const([-np.inf]), f32()])
def test_pad_with_a_fill(fill):
    (output,) = check(single_op("PADV2", [f32(3, 9), const([[1, 1], [0, 2]]), fill], f32()))
    assert fill.value is None or np.signbit(output[0]).all()


def test_pad_of_nothing_is_all_border():
    check(single_op("PADV2", [f32(0, 2), const([[1, 1], [0, 1]]), const(3.0)], f32()), expected=np.full((2, 3), 3))


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
@pytest.mark.parametrize(("shape", "widths"), WIDTHS)
def test_mirror_pad(shape, widths, mode):
    check(single_op("MIRROR_PAD", [f32(*shape), const(widths, i64())], f32(), mode=mode))


def test_symmetric_padding_may_mirror_a_whole_axis():
    check(single_op("MIRROR_PAD", [i32(1, 3), const([[1, 1], [3, 3]])], i32(), mode="SYMMETRIC"))


@pytest.mark.parametrize(("shape", "steps"), [((3, 4), [2, 3]), ((2, 1, 19), [3, 5, 1]), ((5,), [1])])
def test_dilate(shape, steps):
    check(single_op("DILATE", [f32(*shape), const(steps), f32()], f32()))


@pytest.mark.parametrize(
    ("name", "inputs", "output", "problem"),
    [
        ("PAD", [f32(3), const([[-1, 0]])], f32(), "negative"),
        ("PAD", [f32(3), const([1, 0])], f32(), "the shape"),
        ("PAD", [i8(3, scale=1), const([[1, 0]])], i8(scale=1, zero_point=200), "zero point"),
        ("PADV2", [f32(3), const([[1, 0]]), f32(2)], f32(), "one element"),
        ("PADV2", [i8(3, scale=1), const([[1, 0]]), i8(scale=2)], i8(scale=1), "quantisation"),
        ("MIRROR_PAD", [f32(3), const([[3, 0]])], f32(), "too short"),
        ("DILATE", [f32(3), const([0]), f32()], f32(), "positive"),
    ],
)
def test_refused(name, inputs, output, problem):
    check_refused(single_op(name, inputs, output), problem)
