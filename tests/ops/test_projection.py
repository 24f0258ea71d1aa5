import numpy as np
import pytest
from support import boolean, check, check_refused, f16, f32, f64, given, i8, i16, i32, single_op, string, u8

pytestmark = pytest.mark.filterwarnings("ignore::nnkiln.FallbackWarning")


@pytest.mark.parametrize("row_bytes", [1, 3, 4, 12, 13, 28, 29, 60, 61, 124, 125])
def test_projection_hashes_keys_of_every_length(row_bytes):
    check(single_op("LSH_PROJECTION", [f32(5, 8), u8(3, row_bytes), f32(3)], i32(), type="DENSE"))


@pytest.mark.parametrize("items", [i32(5, 2), f32(5), f64(2, 2), i8(4, 3), i16(4, 3), boolean(3, 5)])
def test_sparse_projection(items):
    check(single_op("LSH_PROJECTION", [f32(3, 7), items], i32(), type="SPARSE"))


def test_sparse_projection_of_32_bits():
    check(single_op("LSH_PROJECTION", [f32(1, 32), i32(3)], i32(), type="SPARSE"))


@pytest.mark.parametrize("items", [string(3), f16(3, 2), i32(2, 300)])
def test_projection_on_the_reference(items):
    check(single_op("LSH_PROJECTION", [f32(3, 7), items], i32(), type="DENSE"), compiled=False)


@pytest.mark.parametrize("shorter_too", [False, True])
@pytest.mark.parametrize(("size", "skip"), [(1, 0), (2, 0), (3, 2), (4, 9), (9, 1), (0, 0), (2, -1)])
@pytest.mark.parametrize("sentence", [b"the quick  brown\tfox jumps \n", b" lead a b c d", b" one", b"  a b"])
def test_skip_gram(sentence, size, skip, shorter_too):
    options = {"ngram_size": size, "max_skip_size": skip, "include_all_ngrams": shorter_too}
    check(single_op("SKIP_GRAM", [given(np.array([sentence], object))], string(), **options), compiled=False)


@pytest.mark.parametrize(
    ("inputs", "kind", "problem"),
    [
        ([f32(2, 33), i32(2)], "DENSE", "1 to 32"),
        ([f32(2, 2), i32()], "DENSE", "one row"),
        ([f32(2, 2), i32(2), f32(3)], "DENSE", "a weight for each"),
        ([f32(2, 2), i32(2)], "UNKNOWN", "neither"),
    ],
)
def test_refused(inputs, kind, problem):
    check_refused(single_op("LSH_PROJECTION", inputs, i32(), type=kind), problem)
