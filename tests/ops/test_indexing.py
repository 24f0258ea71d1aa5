"""Gathers and scatters."""

import numpy as np
import pytest
from support import check, check_fails, check_refused, const, f32, given, i8, i16, i32, i64, single_op, tensor, weights

from nnkiln.graph import DType


@pytest.mark.parametrize("index", [i16, i32, i64])
@pytest.mark.parametrize(
    ("table", "indices", "axis", "batch_dims"),
    [((5, 19), (3, 2), 0, 0), ((3, 5), (37,), -1, 0), ((2, 5, 3), (), 1, 0), ((2, 3, 5, 2), (2, 4), 2, 1),
     ((2, 3, 5), (2, 3, 2), 2, -1), ((2, 5), (2,), 1, 1), ((5, 2), (0,), 0, 0)],
)  # fmt: skip
def test_gather(table, indices, axis, batch_dims, index):
    check(single_op("GATHER", [f32(*table), index(*indices, span=(0, 4))], f32(), axis=axis, batch_dims=batch_dims))


@pytest.mark.parametrize("indices", [3, [4, 2, 0], [1, 1, 1], [[0, 1], [2, 3]], [0, 1, 3]])
def test_gather_by_constants(indices):
    check(single_op("GATHER", [i8(2, 5, 3), const(indices)], i8(), axis=1))


def test_gather_unpacks_its_table():
    rows = i32(9, span=(0, 4))
    check(single_op("GATHER", [weights(tensor(DType.INT4, 5, 6, scale=1)), rows], i8(scale=1), axis=0))
    blocks = weights(tensor(DType.GGML_Q4_0, 5, 32))
    check(single_op("GATHER", [blocks, rows], f32(), axis=0), expected=blocks.value.__getitem__, format="circle")


@pytest.mark.parametrize("index", [i16, i32, i64])
@pytest.mark.parametrize("indices", [(3,), (5, 1), (2, 19, 3), (4, 2), (0, 2)])
def test_gather_nd(indices, index):
    check(single_op("GATHER_ND", [f32(3, 4, 5), index(*indices, span=(0, 2))], f32()))


def test_gather_nd_without_coordinates_repeats_the_table():
    check(single_op("GATHER_ND", [f32(3), i32(2, 0)], f32()), expected=lambda x, _: np.stack([x, x]))


@pytest.mark.parametrize(("indices", "updates"), [((9, 1), (9, 3, 2)), ((4, 5, 2), (4, 5, 2)), ((30, 3), (30,))])
def test_scatter_nd_adds_up_updates_of_one_element(indices, updates):
    check(single_op("SCATTER_ND", [i32(*indices, span=(0, 1)), f32(*updates), const([4, 3, 2])], f32()))


def test_scatter_nd_of_nothing():
    check(single_op("SCATTER_ND", [i64(0, 1), f32(0), const([3])], f32()), expected=np.zeros(3))


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(
    ("indices", "shape", "values"), [((), [5], ()), ((9,), [5], (9,)), ((9, 2), [3, 4], ()), ((9, 3), [3, 4, 3], (9,))]
)
def test_sparse_to_dense(indices, shape, values, index):
    inputs = [index(*indices, span=(0, 2)), const(shape, index()), f32(*values), f32()]
    check(single_op("SPARSE_TO_DENSE", inputs, f32(), validate_indices=False))


@pytest.mark.parametrize("wrong", [-1, 3, 2**32])
def test_an_index_out_of_range_fails_the_run(wrong):
    line, points = given([0, wrong], i64()), given([[0, 1], [0, wrong]], i64())
    for name, inputs in [
        ("GATHER", [f32(3, 2), line]),
        ("GATHER", [f32(3, 2), const([0, wrong], i64())]),
        ("GATHER_ND", [f32(2, 3), points]),
        ("SCATTER_ND", [points, f32(2), const([2, 3])]),
        ("SPARSE_TO_DENSE", [points, const([2, 3]), f32(2), f32()]),
    ]:
        check_fails(single_op(name, inputs, f32()), match="out of range")


@pytest.mark.parametrize(
    ("name", "inputs", "options", "problem"),
    [
        ("GATHER", [f32(0, 2), i32(1)], {}, "empty"),
        ("GATHER", [f32(3), f32(1)], {}, "must be int32"),
        ("GATHER", [f32(3, 2), i32(3, 1)], {"batch_dims": 1}, "batch axes"),
        ("GATHER", [f32(3, 2), i32(2, 1)], {"axis": 1, "batch_dims": 1}, "differ"),
        ("GATHER_ND", [f32(3), i32(1, 2)], {}, "cannot index"),
        ("GATHER_ND", [f32(0), i32(1, 1)], {}, "empty"),
        ("SCATTER_ND", [i32(2, 1), f32(3), const([4])], {}, "must have the shape"),
        ("SCATTER_ND", [i32(2, 1), f32(2), const([0])], {}, "empty"),
        ("SPARSE_TO_DENSE", [i32(2), const([3, 3]), f32(), f32()], {}, "cannot index"),
        ("SPARSE_TO_DENSE", [i32(2), const([3]), f32(3), f32()], {}, "2 element"),
    ],
)
def test_refused(name, inputs, options, problem):
    check_refused(single_op(name, inputs, f32(), **options), problem)
