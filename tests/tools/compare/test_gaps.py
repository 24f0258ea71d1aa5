from math import inf, nan

import numpy as np
import pytest

from nnkiln.tools.compare.gaps import largest_gap, magnitude


@pytest.mark.parametrize(
    ("first", "second", "dtype", "gap"),
    [
        ([1, nan, inf], [1.5, nan, inf], np.float16, 0.5),
        ([1, nan], [1, 2], np.float32, inf),
        ([inf], [-inf], np.float32, inf),
        (-128, 127, np.int8, 255),
        ([0], [255], np.uint8, 255),
        ([2**62], [2**62 + 1], np.int64, 1),
        ([True], [False], np.bool_, 1),
        ([3j], [4], np.complex64, 5),
        ([b"a"], [b"a"], object, 0),
        ([b"a"], [b"b"], object, inf),
        ([], [], np.float32, 0),
        ([1], [1, 1], np.int32, inf),
    ],
)
def test_the_largest_gap(first, second, dtype, gap):
    assert largest_gap(np.array(first, dtype), np.array(second, dtype)) == gap


def test_a_magnitude_is_finite_and_does_not_wrap():
    assert (magnitude(np.float32([-3, inf, nan])), magnitude(np.int8([-128]))) == (3, 128)
