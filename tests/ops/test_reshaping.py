from itertools import permutations

import numpy as np
import pytest
from support import check, check_fails, check_refused, const, f32, given, i8, i32, i64, single_op
from support.graphs import block_sparse

from nnkiln.graph import DType


@pytest.mark.parametrize(
    ("old", "new"),
    [((2, 3, 4), (4, -1)), ((6,), (1, -1, 1)), ((1, 1), ()), ((), (1, 1)), ((), (-1,)), ((0, 3), (-1, 2)),
     ((0, 6), (0, -1, 2)), ((4, 0), (2, 0, 7))],
)  # fmt: skip
def test_reshape(old, new):
    check(single_op("RESHAPE", [f32(*old), const(np.array(new, np.int32))], f32()))
    check(single_op("RESHAPE", [f32(*old)], f32(), new_shape=new))


def test_reshape_prefers_a_list_of_integers_to_its_options():
    check(single_op("RESHAPE", [f32(6), const([2, 3])], f32(), new_shape=(3, 2)))
    check(single_op("RESHAPE", [f32(6), const([[2, 3]])], f32(), new_shape=(3, 2)))
    check(single_op("RESHAPE", [f32(6), const(np.array([-1, 3]))], f32()), expected=lambda x: x.reshape(2, 3))


def test_reshape_to_a_scalar_as_old_converters_wrote_it():
    assert check(single_op("RESHAPE", [f32(1, 1)], f32(), new_shape=(0,)))[0].shape == ()


def test_reshape_without_a_shape_takes_the_declared_one():
    check(single_op("RESHAPE", [f32(6)], f32(3, 2)), expected=lambda x: x.reshape(3, 2))


@pytest.mark.parametrize("axes", [(), (0,), (-1, 2), (0, 0)])
def test_squeeze(axes):
    check(single_op("SQUEEZE", [f32(1, 3, 1, 2, 1)], f32(), squeeze_dims=axes))


@pytest.mark.parametrize(("shape", "axis"), [((), 0), ((2, 3), -1), ((2, 3), -3), ((2, 3), [2]), ((0, 3), 1)])
def test_expand_dims(shape, axis):
    check(single_op("EXPAND_DIMS", [f32(*shape), const(axis)], f32()))
    check(single_op("EXPAND_DIMS", [f32(*shape), const(axis, i64())], f32()))


@pytest.mark.parametrize("axes", list(permutations(range(3))))
def test_transpose(axes):
    check(single_op("TRANSPOSE", [i8(3, 17, 33), const(axes)], i8()))


@pytest.mark.parametrize(
    ("shape", "axes"), [((2, 3, 2, 3, 2, 9), (5, 0, 3, 1, 4, 2)), ((9, 17), (-1, -2)), ((0, 3), (1, 0))]
)
def test_transpose_of_any_rank(shape, axes):
    check(single_op("TRANSPOSE", [f32(*shape), const(axes, i32())], f32()))


def test_transpose_of_a_scalar():
    check(single_op("TRANSPOSE", [f32(), const([], i32())], f32()), expected=lambda x: x)  # LiteRT writes nothing


@pytest.mark.parametrize(("old", "new"), [((), (3, 2)), ((3, 1), (2, 3, 19)), ((1, 2), (0, 2)), ((2,), (2,))])
def test_broadcast_to(old, new):
    check(single_op("BROADCAST_TO", [f32(*old), const(new, i64())], f32(), version=2))


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(("a", "b"), [([3, 1, 2], [5, 1]), ([], [4]), ([1, 0], [7, 2, 1])])
def test_broadcast_args(a, b, index):
    check(single_op("BROADCAST_ARGS", [given(a, index()), given(b, index())], index()))


def test_shapes_that_do_not_broadcast_fail_the_run():
    check_fails(single_op("BROADCAST_ARGS", [given([3, 2]), given([3])], i32()), match="do not broadcast")


@pytest.mark.parametrize("shape", [(), (2, 0, 3)])
def test_shape_and_rank(shape):
    check(single_op("SHAPE", [f32(*shape)], i64(), out_type=DType.INT64))
    check(single_op("RANK", [f32(*shape)], i32()))


def test_densify():
    check(single_op("DENSIFY", [block_sparse()], f32()))


@pytest.mark.parametrize(
    ("name", "inputs", "options", "problem"),
    [
        ("RESHAPE", [f32(6), const([4, -1])], {}, "does not fit"),
        ("RESHAPE", [f32(6), const([0, -1])], {}, "does not fit"),
        ("RESHAPE", [f32(6), const([-1, -1])], {}, "more than one"),
        ("RESHAPE", [f32(6), const([-2, -3])], {}, "negative"),
        ("RESHAPE", [i32(6), const([6])], {}, "must be int32"),
        ("SQUEEZE", [f32(2, 1)], {"squeeze_dims": (0,)}, "not all 1"),
        ("EXPAND_DIMS", [f32(2), const(2)], {}, "does not exist"),
        ("TRANSPOSE", [f32(2, 2), const([0, -2])], {}, "repeats"),
        ("TRANSPOSE", [f32(2, 2), const([0])], {}, "2 element"),
        ("BROADCAST_TO", [f32(2, 3), const([3])], {}, "does not broadcast"),
        ("BROADCAST_TO", [f32(2), const([1])], {}, "does not broadcast"),
        ("SHAPE", [f32(2)], {}, "must be int32"),
    ],
)
def test_refused(name, inputs, options, problem):
    check_refused(single_op(name, inputs, f32(), **options), problem)
