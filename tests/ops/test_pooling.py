import struct

import numpy as np
import pytest
from support import check, check_refused, f16, f32, given, i8, i16, i32, run_litert, single_op
from support.layers import ACTIVATIONS, activations, pool, through_floats

from nnkiln.graph import DType

TYPES = [DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16]
POOLS = [*((name, dtype) for name in ("AVERAGE_POOL_2D", "MAX_POOL_2D") for dtype in TYPES), ("L2_POOL_2D", TYPES[0])]


@pytest.mark.parametrize(("name", "dtype"), POOLS)
@pytest.mark.parametrize(
    ("size", "padding", "stride"),
    [((2, 2), "VALID", (2, 2)), ((3, 4), "SAME", (2, 1)), ((9, 8), "VALID", (1, 1)), ((30, 1), "SAME", (4, 3))],
)
def test_windows(name, dtype, size, padding, stride):
    check(pool(name, activations(dtype, 2, 9, 8, 11), size, padding, stride))


@pytest.mark.parametrize(("name", "dtype"), POOLS)
def test_activations(name, dtype):
    for activation in ACTIVATIONS[1:]:
        check(pool(name, activations(dtype, 1, 4, 4, 8, reach=9, zero_point=20), (1, 2), activation=activation))


def test_average_rounds_ties_away_from_zero():
    x = given(np.array([1, 2, -1, -2, 0, -1, 127, 126, -128, -127]).reshape(1, 1, 10, 1), i8(scale=1))
    assert check(pool("AVERAGE_POOL_2D", x, (1, 2), "VALID", (1, 2)))[0].ravel().tolist() == [2, -2, -1, 127, -128]


@pytest.mark.parametrize("dtype", [DType.UINT8, DType.INT16])
def test_average_of_extremes_over_every_count(dtype):
    least, greatest = dtype.limits
    values = np.array([least, least + 1, greatest - 1, greatest])
    x = given(values + np.zeros((1, 9, 40, 1), int), activations(dtype))
    for size in ((3, 5), (9, 40)):
        assert (check(pool("AVERAGE_POOL_2D", x, size))[0] == values).all()


def test_average_of_sums_past_32_bits():
    x = given(np.full((1, 300, 300, 1), -32768), i16(scale=1))
    check(pool("AVERAGE_POOL_2D", x, (300, 300), "VALID"), expected=np.full((1, 1, 1, 1), -32768))


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("size", "padding", "stride"), [((5, 5), "SAME", (1, 1)), ((13, 9), "SAME", (1, 2)), ((6, 7), "VALID", (1, 3))]
)
def test_maximum_over_large_windows_that_overlap(dtype, size, padding, stride):
    check(pool("MAX_POOL_2D", activations(dtype, 2, 20, 11, 5), size, padding, stride))


def test_maximum_passes_over_nan():
    x = given(np.array([np.nan, 1, 2, np.nan, np.nan, np.nan, -np.inf, -np.inf], np.float32).reshape(1, 1, 8, 1))
    check(pool("MAX_POOL_2D", x, (1, 2), "VALID", (1, 2)))


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"])
def test_float16_and_empty(name):
    model = pool(name, f16(1, 5, 6, 3), (3, 2))
    check(model, expected=through_floats(model))
    check(pool(name, f32(1, 0, 6, 3), (3, 2)), expected=np.zeros((1, 0, 6, 3)))


def test_refused():
    check_refused(pool("MAX_POOL_2D", f32(4, 4, 1), (2, 2)), "rank 4")
    check_refused(pool("MAX_POOL_2D", f32(1, 4, 4, 1), (0, 2)), "filter size is 0")
    check_refused(pool("AVERAGE_POOL_2D", f32(1, 4, 4, 1), (9, 2), "VALID"), "does not fit")
    check_refused(pool("L2_POOL_2D", i8(1, 4, 4, 1, scale=1), (2, 2)), "must be float32")
    check_refused(single_op("MAX_POOL_2D", [f32(1, 4, 4, 1)], i8(scale=1)), "must be float32")


def pool_struct(size, stride, padding=1, activation=0):
    return struct.pack("<10i", padding, *stride[::-1], *size[::-1], activation, 0, 0, 0, 0)


@pytest.mark.parametrize(("size", "stride"), [((2, 2), (2, 2)), ((3, 4), (2, 1))])
def test_max_pooling_with_argmax(size, stride):
    x = np.random.default_rng(0).integers(-3, 3, (2, 5, 6, 9)).astype(np.float32)  # with many ties
    (greatest,) = run_litert(pool("MAX_POOL_2D", given(x), size, "SAME", stride), [x])
    before = [max((greatest.shape[a + 1] - 1) * stride[a] + size[a] - x.shape[a + 1], 0) // 2 for a in (0, 1)]
    padded = np.pad(x, [(0, 0), (before[0], 9), (before[1], 9), (0, 0)], constant_values=-9)
    positions = np.empty_like(greatest)
    for n, row, column, c in np.ndindex(greatest.shape):
        positions[n, row, column, c] = padded[n, row * stride[0] :, column * stride[1] :, c][
            : size[0], : size[1]
        ].argmax()
    options = pool_struct(size, stride, activation=2)
    model = single_op("CUSTOM:MaxPoolingWithArgmax2D", [given(x)], [f32(), f32()], custom_options=options)
    check(model, expected=[greatest.clip(-1, 1), positions + 0.1])


def test_max_unpooling():
    x = given(np.array([1, 2, 3, 4], np.float32).reshape(1, 2, 2, 1))
    positions = given(np.array([0.1, 5.1, 4, 99], np.float32).reshape(1, 2, 2, 1))
    expected = np.array([[1, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2], [0, 0, 0, 0, 0, 0], [0, 3, 0, 0, 0, 0]])
    model = single_op("CUSTOM:MaxUnpooling2D", [x, positions], f32(), custom_options=pool_struct((2, 3), (2, 3)))
    check(model, expected=expected.reshape(1, 4, 6, 1))


@pytest.mark.parametrize(
    ("positions", "options", "message"),
    [
        (f32(1, 2, 2, 1), b"\1\0", "2 byte"),
        (f32(1, 2, 2, 1), pool_struct((2, 2), (1, 1)), "stride must be"),
        (f32(1, 2, 2, 1), pool_struct((-2, -2), (-2, -2)), "cannot be"),
        (f32(1, 2, 3, 1), pool_struct((2, 2), (2, 2)), "must have the shape"),
        (i32(1, 2, 2, 1), pool_struct((2, 2), (2, 2)), "must be float32"),
    ],
)
def test_max_unpooling_refused(positions, options, message):
    check_refused(
        single_op("CUSTOM:MaxUnpooling2D", [f32(1, 2, 2, 1), positions], f32(), custom_options=options), message
    )
