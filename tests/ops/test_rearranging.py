import numpy as np
import pytest
from support import check, check_fails, check_refused, const, f32, given, i32, i64, single_op, u8


@pytest.mark.parametrize(
    ("shape", "multiples"), [((2, 1, 3), [1, 19, 2]), ((19,), [3]), ((2, 3), [0, 2]), ((2, 3), [1, 1]), ((), [])]
)
def test_tile(shape, multiples):
    check(single_op("TILE", [f32(*shape), const(multiples, i64())], f32()))


@pytest.mark.parametrize("place", [const, given])
@pytest.mark.parametrize("axes", [[0], [-1], [1, 2], [2, 0, 1]])
def test_reverse(axes, place):
    check(single_op("REVERSE_V2", [f32(2, 3, 19), place(axes)], f32()))


def test_reverse_of_axes_that_are_apart():
    check(single_op("REVERSE_V2", [f32(2, 3, 4), const([0, 2])], f32()), expected=lambda x: np.flip(x, (0, 2)))


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize(("along", "batch"), [(0, 2), (2, 0), (1, 0), (1, 2)])
def test_reverse_sequence(along, batch, index):
    shape = (4, 5, 11)
    inputs = [f32(*shape), index(shape[batch], span=(0, shape[along]))]
    check(single_op("REVERSE_SEQUENCE", inputs, f32(), seq_dim=along, batch_dim=batch), runs=2)


def test_data_out_of_range_fails_the_run():
    check_fails(single_op("REVERSE_V2", [f32(2, 3), given([2])], f32()), match="out of range")
    check_fails(single_op("REVERSE_SEQUENCE", [f32(2, 3), given([1, 4])], f32(), seq_dim=1), match="out of range")


@pytest.mark.parametrize("block", [1, 2, 3])
def test_depth_and_space(block):
    check(single_op("DEPTH_TO_SPACE", [f32(2, 3, 2, 5 * block**2)], f32(), block_size=block))
    check(single_op("SPACE_TO_DEPTH", [f32(2, 3 * block, 2 * block, 5)], f32(), block_size=block))


@pytest.mark.parametrize(
    ("shape", "block", "widths"),
    [((2, 5, 4, 9), [3, 2], [[1, 3], [0, 2]]), ((1, 4, 4, 1), [2, 2], [[0, 0], [0, 0]]), ((2, 7, 3), [4], [[1, 0]])],
)
def test_space_and_batch(shape, block, widths):
    like, operands = u8(scale=1, zero_point=9), [const(block), const(widths)]
    (batches,) = check(single_op("SPACE_TO_BATCH_ND", [like.with_shape(shape), *operands], like))
    assert check(single_op("BATCH_TO_SPACE_ND", [f32(*batches.shape), *operands], f32()))[0].shape == shape


@pytest.mark.parametrize(
    ("name", "inputs", "options", "problem"),
    [
        ("TILE", [f32(2), const([-1])], {}, "negative"),
        ("REVERSE_V2", [f32(2), const([1])], {}, "does not exist"),
        ("REVERSE_SEQUENCE", [f32(2, 3), i32(2)], {"seq_dim": 0}, "both"),
        ("REVERSE_SEQUENCE", [f32(2, 3), i32(3)], {"seq_dim": 1}, "2 element"),
        ("DEPTH_TO_SPACE", [f32(1, 1, 1, 6)], {"block_size": 2}, "does not divide"),
        ("SPACE_TO_DEPTH", [f32(1, 2, 3, 1)], {"block_size": 2}, "does not divide"),
        ("SPACE_TO_DEPTH", [f32(1, 2, 2, 1)], {"block_size": 0}, "positive"),
        ("SPACE_TO_BATCH_ND", [f32(1, 3, 1), const([2]), const([[0, 0]])], {}, "does not divide"),
        ("BATCH_TO_SPACE_ND", [f32(3, 3, 1), const([2]), const([[0, 0]])], {}, "does not divide"),
        ("BATCH_TO_SPACE_ND", [f32(2, 1, 1), const([2]), const([[2, 1]])], {}, "crops"),
        ("BATCH_TO_SPACE_ND", [f32(2, 1, 1), const([0]), const([[0, 0]])], {}, "positive"),
    ],
)
def test_refused(name, inputs, options, problem):
    check_refused(single_op(name, inputs, f32(), **options), problem)
