import numpy as np
import pytest
from support import boolean, check, check_refused, const, f32, f64, given, i8, i16, i32, i64, single_op

from nnkiln.graph import DType


@pytest.mark.parametrize(
    ("shape", "count"), [((1,), 1), ((3, 50), 1), ((2, 2, 50), 7), ((50,), 50), ((2, 5), 0), ((0, 5), 2)]
)
def test_top_k_puts_the_earlier_of_equals_first(shape, count):
    check(single_op("TOPK_V2", [i8(*shape, span=(-128, -120)), const(count)], [i8(), i32()]))
    check(single_op("TOPK_V2", [f32(*shape), const(count, i16())], [f32(), i16()]))


def test_top_k_ranks_nan_last():
    model = single_op("TOPK_V2", [given([np.nan, 0.0, -np.inf, -0.0, np.inf]), const(5)], [f32(), i32()])
    check(model, expected=[[np.inf, 0, 0, np.nan, -np.inf], [4, 1, 3, 0, 2]])


@pytest.mark.parametrize("values", [[3.0, -0.0, 3.0, 0.0, -1.0], [7.0], np.zeros(0, np.float32)])
def test_unique(values):
    check(single_op("UNIQUE", [given(values)], [f32(), i64()], idx_out_type=DType.INT64))


@pytest.mark.parametrize("values", [i8(300), i32(97, span=(-20, 20)), i64(500)])
def test_unique_integers(values):
    check(single_op("UNIQUE", [values], [values, i32()], idx_out_type=DType.INT32), runs=2)


def test_all_nans_are_one_element():
    model = single_op("UNIQUE", [given([np.nan, 1.0, -np.nan])], [f32(), i32()], idx_out_type=DType.INT32)
    check(model, expected=[[np.nan, 1], [0, 1, 0]])


@pytest.mark.parametrize(
    "condition", [boolean(2, 3, 4), given([False, False]), given([0.0, -0.0, np.nan, 2.0]), boolean(0), boolean(67)]
)
def test_where(condition):
    check(single_op("WHERE", [condition], i64()), runs=3)


@pytest.mark.parametrize("boundaries", [(0.0,), (-3.0, 0.5, 0.5, 2.0), tuple(np.arange(-9, 9, 0.5).tolist())])
def test_bucketize(boundaries):
    values = [*np.arange(-10, 10, 0.25), np.nan, np.inf, -np.inf, 0.5 - 1e-12]
    for x in (given(values, f32()), given(values, f64()), given(range(-10, 10))):
        check(single_op("BUCKETIZE", [x], i32(), boundaries=boundaries))


def test_bucketize_compares_integers_as_floats():
    check(single_op("BUCKETIZE", [given([2**25 - 2, 2**25 - 1], i64())], i32(), boundaries=(2.0**25,)))


def test_refused():
    check_refused(single_op("TOPK_V2", [f32(3), const(4)], [f32(), i32()]), "no top 4")
    check_refused(single_op("TOPK_V2", [f32(40000), const(1)], [f32(), i16()]), "cannot index")
    check_refused(single_op("UNIQUE", [f32(2, 2)], [f32(), i32()]), "rank 1")
    check_refused(single_op("BUCKETIZE", [f32(2)], i32(), boundaries=(1.0, 0.0)), "not in order")
