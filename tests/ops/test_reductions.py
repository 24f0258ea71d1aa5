import numpy as np
import pytest
from support import boolean, check, check_fails, check_refused, const, f16, f32, given, i8, i16, i32, i64, single_op, u8
from support.models import tensor
from support.quantized import NARROW, random_quantized

from nnkiln.graph import DType

NAMES = ["SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"]
AXES = [[1, 2], [-1], [0, 3, -4], [0, 1, 2, 3], [], [2]]
UNSORTED = [f"UNSORTED_SEGMENT_{how}" for how in ("SUM", "PROD", "MAX", "MIN")]


def reduction(name, x, axes, output=None, keep_dims=False):
    return single_op(name, [x, const(axes, i32())], output or x, keep_dims=keep_dims)


@pytest.mark.parametrize("axes", AXES)
@pytest.mark.parametrize("name", NAMES)
def test_float32(name, axes):
    span = (0.8, 1.2) if name == "REDUCE_PROD" else None
    check(reduction(name, f32(2, 3, 1, 19, span=span), axes, keep_dims=len(axes) % 2 == 0))


@pytest.mark.parametrize("kind", [i32, i64])
@pytest.mark.parametrize("name", NAMES)
def test_integers(name, kind):
    check(reduction(name, kind(4, 3, 9), [1]))


@pytest.mark.parametrize("kind", [i8, u8, i16])
@pytest.mark.parametrize("name", ["REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"])
def test_narrow_integers_without_a_scale(name, kind):
    check(reduction(name, kind(4, 3, 9), [1]))


def test_narrow_sums_without_a_scale_wrap():
    """LiteRT gives zeros, having divided by the missing scale."""
    check(reduction("SUM", i8(9, 5), [1]), expected=lambda x: x.sum(1, np.int8))


def test_float16_sums_in_float32():
    check(reduction("MEAN", f16(5000, span=(1, 2)), [0]), expected=lambda x: x.astype(np.float64).mean())


def test_int32_mean_does_not_overflow():
    check(reduction("MEAN", i32(9, 20, span=(2**30, 2**31 - 1)), [1]))


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
@pytest.mark.parametrize("name", ["REDUCE_ANY", "REDUCE_ALL"])
def test_truths(name, axes):
    check(reduction(name, boolean(2, 3), axes), runs=6)


@pytest.mark.parametrize("seed", range(len(AXES)))
@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["SUM", "MEAN"])
def test_quantized_sums(name, dtype, seed):
    rng = np.random.default_rng(seed)
    x = random_quantized(dtype, rng, 3, 7, 2 + seed, 21)
    scale = x.scale * (rng.uniform(3, 30) if name == "SUM" else rng.uniform(0.3, 1.5))
    check(reduction(name, x, AXES[seed], tensor(dtype, scale=scale, zero_point=x.zero_point), seed % 2 == 0), runs=3)


@pytest.mark.parametrize("count", [1, 2, 4, 49])
@pytest.mark.parametrize("name", ["SUM", "MEAN"])
def test_equal_scales_and_ties(name, count):
    check(reduction(name, i8(1, count, 1, 300, scale=0.1, zero_point=-3), [1, 2], keep_dims=True))


@pytest.mark.parametrize("axes", [[1], [2, 0], []])
@pytest.mark.parametrize("dtype", [DType.INT8, DType.INT16])
def test_quantized_product(dtype, axes):
    x = tensor(dtype, 2, 5, 3, scale=3 / 2**dtype.bits, zero_point=5 * (dtype.bits == 8))
    check(reduction("REDUCE_PROD", x, axes, tensor(dtype, scale=1.7 / 2**dtype.bits)), runs=5)


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("name", ["REDUCE_MAX", "REDUCE_MIN"])
def test_quantized_extremes(name, dtype):
    check(reduction(name, random_quantized(dtype, np.random.default_rng(0), 5, 37), [1]))


@pytest.mark.parametrize("name", NAMES)
def test_special_floats(name):
    check(reduction(name, given([[np.nan, 1], [1, np.nan], [-np.inf] * 2, [np.inf] * 2, [np.nan] * 2]), [1]))


@pytest.mark.parametrize("x", [f32(), f32(2, 0), f32(0, 2), i32(2, 0), i8(2, 0, scale=0.1, zero_point=3)])
@pytest.mark.parametrize("name", ["SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN"])
def test_scalars_and_empty_tensors(name, x):
    check(reduction(name, x, [-1]))


def test_the_empty_product_is_one():
    check(reduction("REDUCE_PROD", f32(2, 0), [1]))
    check(reduction("REDUCE_PROD", i8(2, 0, scale=0.1, zero_point=3), [1]), expected=np.array([13, 13]))


@pytest.mark.parametrize(("name", "options"), [("SUM", {"keep_dims": False}), ("CUMSUM", {"reverse": True})])
def test_axis_at_run_time(name, options):
    check(single_op(name, [f32(2, 3, 4), i32(span=(-3, 2))], f32(), **options), runs=4)


@pytest.mark.parametrize(("axis", "output"), [(0, i32), (1, i64), (-1, i32)])
@pytest.mark.parametrize("x", [f32(3, 4, 37), i8(3, 4, 37, span=(-2, 2)), u8(3, 1, 37), i32(3, 4, 5), boolean(3, 4, 5)])
@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
def test_positions(name, x, axis, output):
    check(single_op(name, [x, const(axis, output())], output(), output_type=output().dtype.name))


@pytest.mark.parametrize("name", ["ARG_MAX", "ARG_MIN"])
def test_positions_ignore_nan(name):
    x = given([[np.nan, 1, 2], [1, np.nan, 2], [-np.inf, -np.inf, np.nan], [np.nan] * 3, [0.0, -0.0, 0.0]])
    check(single_op(name, [x, const(1)], i32(), output_type="INT32"))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize(("kind", "axis"), [(f32, -1), (i32, 0), (i64, 1)])
def test_cumsum(kind, axis, exclusive, reverse):
    check(single_op("CUMSUM", [kind(3, 4, 5), const(axis)], kind(), exclusive=exclusive, reverse=reverse))


@pytest.mark.parametrize("known", [const, given])
@pytest.mark.parametrize("kind", [f32, i32])
def test_segment_sum(kind, known):
    check(single_op("SEGMENT_SUM", [kind(6, 2, 3), known([0, 0, 1, 2, 2, 2])], kind()))


@pytest.mark.parametrize("kind", [f32, i32])
@pytest.mark.parametrize("name", UNSORTED)
def test_unsorted_segments(name, kind):
    check(single_op(name, [kind(2, 3, 5), given([[3, 0, -1], [3, 3, 1]]), const(5)], kind()))


def test_segments_without_rows():
    check(single_op("UNSORTED_SEGMENT_PROD", [f32(0, 3), i32(0), const(2)], f32()), expected=np.ones((2, 3)))


def test_a_segment_out_of_range_fails_the_run():
    check_fails(single_op("UNSORTED_SEGMENT_SUM", [f32(2, 3), given([0, 2]), const(2)], f32()), match="segment number")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (reduction("SUM", f32(2, 3), [2]), "axis 2"),
        (single_op("SUM", [f32(2), const(0.0)], f32()), "must be int32"),
        (reduction("REDUCE_MAX", i8(2, scale=1), [0], i8(scale=2)), "one scale"),
        (single_op("ARG_MAX", [f32(2, 0), const(1)], i32()), "empty"),
        (single_op("ARG_MAX", [f32(2, 2), const([0, 1])], i32()), "one axis"),
        (single_op("CUMSUM", [f32(), const(0)], f32()), "axis 0"),
        (single_op("SEGMENT_SUM", [f32(2), const([1, 0])], f32()), "sorted"),
        (single_op("UNSORTED_SEGMENT_SUM", [f32(2), i32(3), const(1)], f32()), "must start with"),
        (single_op("UNSORTED_SEGMENT_SUM", [f32(2), i32(2), const(-1)], f32()), "negative"),
    ],
)
def test_refusals(model, message):
    check_refused(model, message)
