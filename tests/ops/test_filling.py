import numpy as np
import pytest
from support import check, check_refused, const, f32, given, i8, i32, i64, single_op


@pytest.mark.parametrize("shape", [(), (3, 19), (2, 0)])
@pytest.mark.parametrize("value", [const(1.5), f32()])
def test_fill(shape, value):
    check(single_op("FILL", [const(shape, i64()), value], f32()))


def test_quantised_zeros_are_the_zero_point():
    check(single_op("ZEROS_LIKE", [i8(3, scale=1)], i8(scale=1, zero_point=-5)), expected=np.full(3, -5))


@pytest.mark.parametrize(
    ("kind", "operands"),
    [(i32, (0, 10, 3)), (i32, (5, -6, -2)), (i32, (4, 4, 1)), (i64, (2**40, 2**40 + 9, 4)), (f32, (0.1, 30, 0.1)),
     (f32, (1, -1, -0.3)), (f32, (0, 0.9, 0.3))],
)  # fmt: skip
def test_range(kind, operands):
    check(single_op("RANGE", [const(value, kind()) for value in operands], kind()), atol=0, ulps=0)


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(("shape", "axis"), [((), -1), ((3, 4), 0), ((3, 4), 1), ((19,), -1), ((0,), -1)])
def test_one_hot(shape, axis, index):
    check(single_op("ONE_HOT", [index(*shape, span=(-1, 11)), const(10), const(2.0), f32()], f32(), axis=axis))


def test_one_hot_of_nothing_allocates_nothing():
    depth = 2**31 - 1
    check(single_op("ONE_HOT", [i32(0), const(depth), f32(), f32()], f32(), axis=-1), expected=np.empty((0, depth)))


def test_one_hot_of_wide_indices():
    check(single_op("ONE_HOT", [given([2**32 + 1, 1], i64()), const(3), const(1), const(0)], i32(), axis=-1))


@pytest.mark.parametrize("shape", [(1,), (2, 3, 9)])
def test_matrix_diag(shape):
    check(single_op("MATRIX_DIAG", [f32(*shape)], f32()))


@pytest.mark.parametrize(("rows", "columns"), [(3, 3), (2, 11), (11, 2)])
def test_matrix_set_diag(rows, columns):
    check(single_op("MATRIX_SET_DIAG", [f32(2, rows, columns), f32(2, min(rows, columns))], f32()))


@pytest.mark.parametrize(
    ("name", "inputs", "problem"),
    [
        ("FILL", [const([2, -1]), f32()], "negative"),
        ("FILL", [const([2]), f32(2)], "one element"),
        ("RANGE", [const(0.0), const(1.0), const(0.0)], "do not lead"),
        ("RANGE", [const(0.0), const(1.0), const(-1.0)], "do not lead"),
        ("RANGE", [const(0.0), const(float("inf")), const(1.0)], "never end"),
        ("ONE_HOT", [i32(2), const(-1), f32(), f32()], "negative"),
        ("MATRIX_DIAG", [f32()], "one axis"),
        ("MATRIX_SET_DIAG", [f32(2, 3), f32(3)], "must have the shape"),
    ],
)
def test_refused(name, inputs, problem):
    check_refused(single_op(name, inputs, f32()), problem)
