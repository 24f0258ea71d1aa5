import numpy as np
import pytest
from support import check, check_refused, const, f16, f32, given, i8, single_op
from support.layers import activations, through_floats

from nnkiln.graph import DType

BILINEAR, NEAREST = "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"
MODES = [(False, False), (True, False), (False, True)]


def resize(name, x, size, align_corners=False, half_pixel_centers=False):
    return single_op(name, [x, const(size)], x, align_corners=align_corners, half_pixel_centers=half_pixel_centers)


@pytest.mark.parametrize("name", [BILINEAR, NEAREST])
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [(14, 24), (17, 4), (1, 13)])
def test_types_and_modes(name, dtype, mode, size):
    check(resize(name, activations(dtype, 2, 7, 6, 11), size, *mode))


@pytest.mark.parametrize("name", [BILINEAR, NEAREST])
@pytest.mark.parametrize("mode", MODES)
def test_one_pixel_and_the_same_size(name, mode):
    check(resize(name, f32(1, 1, 1, 40), (3, 5), *mode))
    check(resize(name, i8(1, 4, 3, 1, scale=1), (4, 3), *mode))


def test_nearest_with_both_options():
    check(resize(NEAREST, f32(1, 5, 4, 2), (9, 3), True, True))


@pytest.mark.parametrize("name", [BILINEAR, NEAREST])
def test_float16_and_empty(name):
    model = resize(name, f16(1, 3, 4, 5), (7, 6))
    check(model, expected=through_floats(model))
    check(resize(name, f32(0, 3, 4, 5), (7, 6)), expected=np.zeros((0, 7, 6, 5)))


def test_fixed_point_positions_stay_on_the_image():
    """The step rounds up from 10.6 to 11 in 1024, which takes the last positions past the last pixel."""
    x = given(np.full((1, 3, 3, 1), 50), i8(scale=1))
    check(resize(BILINEAR, x, (290, 290)), expected=np.full((1, 290, 290, 1), 50))


def test_refused():
    check_refused(resize(BILINEAR, f32(1, 2, 2, 1), (3, 3), True, True), "rules out")
    check_refused(resize(BILINEAR, f32(2, 2, 1), (3, 3)), "rank 4")
    check_refused(resize(NEAREST, f32(1, 2, 2, 1), (0, 3)), "positive")
    check_refused(resize(NEAREST, f32(1, 2, 2, 1), (3, 3, 3)), "a height and a width")
    check_refused(resize(NEAREST, f32(1, 0, 2, 1), (3, 3)), "no pixels")
