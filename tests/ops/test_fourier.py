import pytest
from support import c64, check, check_refused, const, f32, single_op


@pytest.mark.parametrize(
    ("shape", "lengths"),
    [((4, 4), (4, 4)), ((2, 3, 5, 9), (8, 4)), ((11, 1, 400), (1, 512)), ((7, 3), (2, 16)), ((4, 2), (4, 2))],
)
def test_rfft2d(shape, lengths):
    check(single_op("RFFT2D", [f32(*shape), const(lengths)], c64()))


def test_rfft2d_of_one_column():
    model = single_op("RFFT2D", [f32(2, 3), const([2, 1])], c64())
    check(model, expected=lambda x: [[[x[0, 0] + x[1, 0]], [x[0, 0] - x[1, 0]]]])


@pytest.mark.parametrize("lengths", [(4, 6), (0, 4), (-4, 4)])
def test_lengths_are_powers_of_two(lengths):
    check_refused(single_op("RFFT2D", [f32(4, 4), const(lengths)], c64()), "powers of two")
