import numpy as np
import pytest
from support import check, check_fails, check_refused, const, f32, given, i8, i32, i64, single_op


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(
    ("shape", "begin", "size"),
    [((4, 37), (1, 3), (2, 33)), ((4, 5, 6), (1, 0, 2), (-1, -1, 1)), ((4, 5), (4, 1), (0, 2)), ((3,), (0,), (3,))],
)
def test_slice(shape, begin, size, index):
    check(single_op("SLICE", [f32(*shape), const(begin, index()), const(size, index())], f32()))


@pytest.mark.parametrize("index", [i32, i64])
def test_slice_from_a_place_that_is_data(index):
    check(single_op("SLICE", [i8(9, 2, 50), index(3, span=(0, 1)), const([8, 1, 35], index())], i8()), runs=4)


@pytest.mark.parametrize("begin", [[0, 3], [-1, 0], [1, 0], [0, 2**32]])
def test_a_slice_that_sticks_out_fails_the_run(begin):
    check_fails(single_op("SLICE", [f32(2, 5), given(begin, i64()), const([2, 3], i64())], f32()), match="out of range")


def random_strided_slice(rng):
    shape, begin, end, strides = rng.integers(1, 6, rng.integers(1, 5)), [], [], []
    masks = dict.fromkeys(["begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"], 0)
    kinds = list(rng.choice(["range", "range", "shrink"], rng.integers(1, len(shape) + 1)))
    for extra in ("ellipsis", "new_axis"):
        if rng.random() < 0.4 and (extra != "ellipsis" or len(kinds) < len(shape)):
            kinds.insert(rng.integers(len(kinds) + 1), extra)
    for entry, kind in enumerate(kinds):
        reach = shape.min() if kind == "shrink" else 7
        begin.append(rng.integers(-reach, reach))
        end.append(rng.integers(-7, 7))
        strides.append(rng.choice([1, 1, 2, 3, -1, -2]) if kind == "range" else 1)
        if kind != "range":
            masks["shrink_axis_mask" if kind == "shrink" else f"{kind}_mask"] |= 1 << entry
        for mask in ("begin_mask", "end_mask"):
            masks[mask] |= int(rng.random() < 0.5) << entry
    operands = [const(values, i32()) for values in (begin, end, strides)]
    return single_op("STRIDED_SLICE", [f32(*shape.tolist()), *operands], f32(), **masks)


@pytest.mark.parametrize("seed", range(100))
def test_strided_slice(seed):
    check(random_strided_slice(np.random.default_rng(seed)))


def test_an_ellipsis_may_stand_for_no_axis():
    """As in TensorFlow and NumPy. LiteRT reads out of bounds here."""
    inputs = [f32(4), const([0, 1]), const([0, 3]), const([1, 1])]
    check(single_op("STRIDED_SLICE", inputs, f32(), ellipsis_mask=1), expected=lambda x: x[..., 1:3])


def test_strided_slice_by_a_counter_is_compiled():
    """What x[:, i] becomes in a loop."""
    inputs = [f32(3, 5, 19), i32(2, span=(-7, 4)), i32(2), const([1, 1])]
    check(single_op("STRIDED_SLICE", inputs, f32(), begin_mask=1, end_mask=1, shrink_axis_mask=2), runs=12)


@pytest.mark.parametrize("place", [const, given])
@pytest.mark.parametrize(("begin", "size", "step"), [([1, 2], [2, 5], [1, 2]), ([-3, 6], [2, -4], [1, -3])])
def test_strided_slice_with_a_size_for_its_end(begin, size, step, place):
    check(single_op("STRIDED_SLICE", [f32(4, 8), place(begin), const(size), const(step)], f32(), offset=True))


@pytest.mark.parametrize(("begin", "options"), [(4, {"shrink_axis_mask": 1}), (3, {"offset": True})])
def test_a_strided_slice_that_sticks_out(begin, options):
    def model(place):
        return single_op("STRIDED_SLICE", [f32(4), place([begin]), const([2]), const([1])], f32(), **options)

    check_fails(model(given), match="out of range")
    check_refused(model(const), "out of range")


def test_strided_slice_ignores_entries_past_the_last_axis():
    check(single_op("STRIDED_SLICE", [f32(4), const([1, 0]), const([3, 1]), const([1, 1, 1])], f32(), offset=False))


def test_strided_slice_with_extreme_operands():
    inputs = [f32(4, 5), const([2**31 - 1, -(2**31)]), const([-(2**31), 2**31 - 1]), const([-(2**31), 2**31 - 1])]
    check(single_op("STRIDED_SLICE", inputs, f32()), expected=lambda x: x[3:, :1])


@pytest.mark.parametrize(("shape", "axis", "count"), [((4, 6), -1, 3), ((4, 6), 0, 1), ((0, 4), 1, 2), ((6,), [0], 6)])
def test_split(shape, axis, count):
    check(single_op("SPLIT", [const(axis), f32(*shape)], [f32()] * count, num_splits=count))


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize("sizes", [(2, 5), (-1, 0, 3), (7, -1), (7,)])
def test_split_v(sizes, index):
    inputs = [f32(2, 7, 3), const(sizes, index()), const(-2)]
    check(single_op("SPLIT_V", inputs, [f32()] * len(sizes), num_splits=len(sizes)))


@pytest.mark.parametrize(("shape", "axis"), [((3,), 0), ((2, 3, 4), -2), ((2, 3, 4), 2), ((1, 2), 0)])
def test_unpack(shape, axis):
    check(single_op("UNPACK", [f32(*shape)], [f32()] * shape[axis], num=shape[axis], axis=axis))


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize("update", [(1, 1, 19), (2, 7, 11), (2, 9, 19), (2, 0, 3)])
def test_dynamic_update_slice_clamps_its_start(update, index):
    check(single_op("DYNAMIC_UPDATE_SLICE", [f32(2, 9, 19), f32(*update), index(3, span=(-3, 12))], f32()), runs=4)
    check(single_op("DYNAMIC_UPDATE_SLICE", [f32(2, 9, 19), f32(*update), const([1, 4, -1], index())], f32()))


@pytest.mark.parametrize(
    ("name", "inputs", "options", "problem"),
    [
        ("SLICE", [f32(4), const([2]), const([3])], {}, "leaves"),
        ("SLICE", [f32(4), const([-1]), const([-1])], {}, "leaves"),
        ("SLICE", [f32(4), i32(1), const([5])], {}, "leaves"),
        ("SLICE", [f32(4), const([0]), const([-2])], {}, "leaves"),
        ("STRIDED_SLICE", [f32(4), const([0]), const([4]), const([0])], {}, "zero"),
        ("STRIDED_SLICE", [f32(4), *[const([1, 1, 1])] * 3], {"new_axis_mask": 1}, "more entries"),
        ("STRIDED_SLICE", [f32(4, 4), *[const([1, 1])] * 3], {"ellipsis_mask": 3}, "ellipsis"),
        ("SPLIT", [const(0), f32(4)], {"num_splits": 2}, "options say 2"),
        ("SPLIT_V", [f32(4), const([3]), const(0)], {"num_splits": 1}, "does not split"),
        ("UNPACK", [f32(4)], {"num": 1}, "does not split"),
        ("DYNAMIC_UPDATE_SLICE", [f32(4), f32(5), i32(1)], {}, "does not fit"),
    ],
)
def test_refused(name, inputs, options, problem):
    check_refused(single_op(name, inputs, f32(), **options), problem)
