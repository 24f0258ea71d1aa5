from functools import partial

import numpy as np
import pytest
from support import check, check_fails, check_refused, const, f16, f32, given, i8, i32, single_op, tensor, u8, weights

from nnkiln.graph import DType

i4, i2 = partial(tensor, DType.INT4), partial(tensor, DType.INT2)
IDS = i32(7, span=(0, 4))


@pytest.mark.parametrize("output", [f32, f16])
@pytest.mark.parametrize("scale", [0.013, [0.1, 0.2, 0.03, 4, 0.7]])
@pytest.mark.parametrize("kind", [i8, u8, i4, i2])
def test_embedding_lookup_dequantises(kind, scale, output):
    check(single_op("EMBEDDING_LOOKUP", [IDS, weights(kind(5, 3, 12, scale=scale))], output()), atol=0, ulps=0)


@pytest.mark.parametrize("kind", [i4, i2])
def test_embedding_lookup_by_blocks(kind):
    table = weights(kind(5, 64, scale=np.arange(1, 11) / 16, block_size=32))
    check(single_op("EMBEDDING_LOOKUP", [IDS, table], f32()), atol=0, ulps=0)


def test_embedding_lookup_of_rows_that_end_within_a_byte():
    table = weights(i4(5, 3, scale=0.5))  # LiteRT starts every row at a whole byte, though the file does not
    check(single_op("EMBEDDING_LOOKUP", [IDS, table], f32()), expected=lambda ids: table.value[ids] * 0.5)


def sparse_lookup(places, shape, combiner, ids=None):
    inputs = [ids or i32(len(places), span=(0, 4)), given(places), const(shape), f32(len(places), span=(0.5, 2))]
    return single_op("EMBEDDING_LOOKUP_SPARSE", [*inputs, f32(5, 2, 3)], f32(), combiner=combiner)


@pytest.mark.parametrize("combiner", ["SUM", "MEAN", "SQRTN"])
@pytest.mark.parametrize(
    ("places", "shape"),
    [
        ([[0, 0], [0, 1], [2, 0], [3, 1], [3, 2]], [5, 3]),
        ([[1, 0, 0], [0, 1, 0], [1, 0, 1]], [2, 2, 2]),
        ([[0], [1]], [2]),
    ],
)
def test_sparse_embedding_lookup(places, shape, combiner):
    check(sparse_lookup(places, shape, combiner))


@pytest.mark.parametrize("count", [1, 2, 7, 16])
@pytest.mark.parametrize("order", [np.sort, np.array])
def test_hashtable_lookup(count, order):
    keys = order(np.random.default_rng(count).integers(-9, 9, count))
    check(single_op("HASHTABLE_LOOKUP", [given(range(-10, 10)), given(keys, i32()), f32(count, 3)], [f32(), u8()]))


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_index_out_of_range_fails_the_run(wrong):
    check_fails(single_op("EMBEDDING_LOOKUP", [given([wrong]), f32(5, 2)], f32()), match="out of range")
    check_fails(sparse_lookup([[wrong, 0]], [5, 1], "SUM"), match="out of range")
    check_fails(sparse_lookup([[0, 0]], [5, 1], "SUM", given([wrong])), match="out of range")


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (f32(5), "two axes"),
        (f32(0, 2), "empty"),
        (i32(5, 2), "must be"),
        (i8(5, 2), "needs a scale"),
        (i8(5, 2, scale=1, zero_point=3), "no zero point"),
        (i8(2, 2, scale=[1, 2], axis=1), "each row"),
    ],
)
def test_refused_tables(table, problem):
    check_refused(single_op("EMBEDDING_LOOKUP", [IDS, table], f32()), problem)


def test_refused_shapes():
    check_refused(sparse_lookup([[0, 0]], [5, 1, 1], "SUM"), "no sparse tensor")
    check_refused(single_op("HASHTABLE_LOOKUP", [i32(2), i32(3), f32(4)], [f32(), u8()]), "a row for each")
