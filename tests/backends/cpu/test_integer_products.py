"""Paired steps, byte products and whole-number Winograd transforms rely on ranges, so they are tried at their ends."""

from itertools import product

import numpy as np
import pytest
from support import check, random_inputs, single_op, tensor
from support.layers import conv, fully_connected, layer, window
from support.programs import full_kernel_names

import nnkiln
from nnkiln.backends.cpu import backend
from nnkiln.backends.cpu.isa.avx2 import Avx2
from nnkiln.backends.cpu.isa.choice import runnable_isas
from nnkiln.backends.cpu.kernels import packing
from nnkiln.compiler.schedule.winograd import WHOLE_TRANSFORMS
from nnkiln.graph import DType


@pytest.fixture(autouse=True)
def avx2(monkeypatch):
    monkeypatch.setenv("NNKILN_ISA", next(name for name in runnable_isas() if name.startswith(Avx2.name)))


def conv_with(scheme, input_shape, values, options=None, **fields):
    x, w, bias, y = layer(scheme, input_shape, values.shape, **fields)
    return single_op("CONV_2D", [x, w.with_value(values.astype(w.dtype.numpy)), bias], y, **(options or window()))


def extremes(rng, dtype, shape):
    return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max], shape).astype(dtype)


@pytest.mark.parametrize(
    ("scheme", "shape", "weights", "options"),
    [
        ("int8 per channel", (2, 5, 7, 256), (70, 1, 1, 256), {}),
        ("uint8", (1, 9, 9, 200), (48, 1, 1, 200), {"activation": "RELU6"}),
        ("int8", (1, 13, 11, 40), (64, 3, 3, 40), {"stride": (2, 2)}),
        ("int8 per channel", (1, 8, 9, 32), (64, 3, 2, 32), {"dilation": (2, 2)}),
        ("int8 per channel", (1, 6, 6, 512), (128, 1, 1, 256), {}),
    ],
)
def test_paired_steps(scheme, shape, weights, options, builds):
    rng, dtype = np.random.default_rng(0), np.uint8 if scheme == "uint8" else np.int8
    for model in (
        conv(scheme, shape, weights, window(**options)),
        conv_with(scheme, shape, extremes(rng, dtype, weights), window(**options), gain=0.2),
    ):
        assert full_kernel_names(model, builds)[-1].endswith("paired")
        check(model)
        check(model, [extremes(rng, dtype, shape)])


def test_inputs_that_leave_no_room_for_a_weight_are_not_paired(builds):
    model = conv("int16x8 bias32", (1, 8, 8, 256), (64, 1, 1, 256))
    assert not full_kernel_names(model, builds)[-1].endswith("paired")
    check(model, [extremes(np.random.default_rng(0), np.int16, (1, 8, 8, 256))])


AFTER_RELU = {"zero_points": (-128, 0, 0)}


@pytest.mark.parametrize(
    ("shape", "weights", "options"),
    [
        ((2, 5, 7, 256), (70, 1, 1, 256), {}),
        ((1, 9, 9, 144), (48, 1, 1, 144), {"activation": "RELU"}),
        ((1, 13, 11, 16), (64, 3, 3, 16), {"stride": (2, 2)}),
        ((1, 8, 9, 32), (64, 3, 2, 32), {"dilation": (2, 2)}),
        ((1, 6, 6, 512), (128, 1, 1, 256), {}),
    ],
)
def test_byte_products_are_exact_on_large_inputs_too(shape, weights, options, builds):
    rng = np.random.default_rng(0)
    values = extremes(rng, np.int8, weights)
    model = conv_with("int8 per channel", shape, values, window(**options), gain=0.1, **AFTER_RELU)
    assert full_kernel_names(model, builds)[-1].startswith("contraction_uint8")
    compiled, reference = nnkiln.compile(model), nnkiln.compile(model, backend="reference")
    small = rng.integers(0, 60, shape)
    rare = [np.where(rng.random(shape) < share, 255, small) for share in (0, 0.002, 0.05, 1)]
    at_the_limit = [rng.choice(pair, shape) for pair in ([128, 128], [128, 129], [1, 255], [2, 255], [0, 255])]
    for x in (*rare, *at_the_limit):
        expected = reference.run((x - 128).astype(np.int8))[0]
        assert len(np.unique(expected)) > 10
        np.testing.assert_array_equal(compiled.run((x - 128).astype(np.int8))[0], expected)
    check(model)


@pytest.mark.parametrize("weight_zero_point", [0, 100, 128, 135, 255])
def test_byte_products_with_uint8_weights(weight_zero_point, builds):
    model = conv("uint8", (1, 7, 7, 16), (72, 3, 3, 16), window(stride=(2, 2)), zero_points=(0, weight_zero_point, 128))
    assert full_kernel_names(model, builds)[-1].startswith("contraction_uint8")
    check(model)
    check(model, [np.random.default_rng(0).integers(0, 9, (1, 7, 7, 16), np.uint8)])


def test_byte_products_with_int4_weights_for_few_pixels(builds):
    model = conv("int8x4", (1, 2, 4, 512), (320, 1, 1, 512), **AFTER_RELU)
    assert full_kernel_names(model, builds)[-1].startswith("contraction_uint8")
    check(model)


def test_byte_products_of_a_few_rows_with_int4_weights(builds, monkeypatch):
    monkeypatch.setattr(packing, "_CACHED_WEIGHTS", 0)
    model = fully_connected("int8x4", (8, 512), (128, 512), gain=0.3, **AFTER_RELU)
    assert full_kernel_names(model, builds)[-1].startswith("contraction_uint8")
    check(model)


@pytest.mark.parametrize("pair", [(128, 128), (128, 129), (129, 128), (1, 255), (255, 2), (255, 255)])
@pytest.mark.parametrize("weight", [-128, 127])
def test_one_pair_at_the_limit_is_not_off_by_one(pair, weight, builds):
    """The bias cancels the exact sum, and the output shows each unit of what is left."""
    x = tensor(DType.INT8, 1, 4, 5, 128, scale=1.0, zero_point=-128)
    w = tensor(DType.INT8, 64, 1, 1, 128, scale=1.0).with_value(np.full((64, 1, 1, 128), weight, np.int8))
    bias = tensor(DType.INT32, 64, scale=1.0).with_value(np.arange(64, dtype=np.int32) - weight * sum(pair))
    model = single_op("CONV_2D", [x, w, bias], tensor(DType.INT8, scale=1.0), **window())
    assert full_kernel_names(model, builds)[-1].startswith("contraction_uint8")
    inputs = np.zeros((20, 128), int)
    for pixel in range(20):
        inputs[pixel, 6 * pixel : 6 * pixel + 2] = pair
    (y,) = nnkiln.compile(model).run((inputs - 128).astype(np.int8).reshape(x.shape))
    np.testing.assert_array_equal(y, np.broadcast_to(np.arange(64), y.shape))


@pytest.mark.parametrize("threads", [2, 3, 7])
@pytest.mark.parametrize(("fields", "mark"), [({}, "paired"), (AFTER_RELU, "uint8")])
def test_a_thread_that_starts_within_a_block_prepares_its_inputs(fields, mark, threads, builds, monkeypatch):
    model = conv("int8 per channel", (1, 4, 4, 512), (400, 1, 1, 512), **fields)
    assert mark in full_kernel_names(model, builds, threads)[-1]
    monkeypatch.setattr(backend, "allowed_cores", lambda: 64)
    alone, shared = nnkiln.compile(model, threads=1), nnkiln.compile(model, threads=threads)
    for seed in range(3):
        x = random_inputs(model, np.random.default_rng(seed))
        np.testing.assert_array_equal(shared.run(*x)[0], alone.run(*x)[0])


@pytest.mark.parametrize("transform", WHOLE_TRANSFORMS)
def test_a_whole_transform_gives_a_multiple_of_the_sum(transform):
    def combine(terms):
        return sum(factor * value for factor, value in terms)

    matrix, rng = transform.filter_matrix(), np.random.default_rng(0)
    data, taps = rng.integers(-255, 256, transform.size), rng.integers(-128, 128, 3)
    assert (matrix == matrix.round()).all()
    result = transform.result(combine, list(matrix @ taps * transform.data(combine, list(data))))
    gain = (transform.odd_factor << transform.shift) ** 0.5  # along one axis
    np.testing.assert_array_equal(result, gain * np.correlate(data, taps))


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "tile"), [(32, "4x4"), (112, "4x4"), (128, "2x2")])
def test_winograd_with_the_largest_tiles_and_sums(depth, tile, builds):
    """With 128 channels, the sum may pass the 26 bits that F(4, 3) leaves."""
    shape, values = (1, 16, 16, depth), extremes(np.random.default_rng(0), np.int8, (32, 3, 3, depth))
    values[0], values[1] = -128, 127
    model = conv_with("int8", shape, values, zero_points=(-128, 0, 0), gain=1 / depth)
    assert full_kernel_names(model, builds)[-1].endswith(tile)
    waves = [np.resize(wave, 16) for wave in ([1], [1, -1], [1, 1, -1, -1], [-1, 1, 1, -1])]
    patterns = [np.outer(down, across) > 0 for down, across in product(waves, repeat=2)]
    compiled, reference = nnkiln.compile(model), nnkiln.compile(model, backend="reference")
    for pattern in patterns:
        x = np.broadcast_to(np.where(pattern, 127, -128).astype(np.int8)[None, :, :, None], shape)
        np.testing.assert_array_equal(compiled.run(x)[0], reference.run(x)[0])
    check(model)
