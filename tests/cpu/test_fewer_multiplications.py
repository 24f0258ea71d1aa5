"""Paired steps and whole-number Winograd transforms rely on ranges, so they are tried at the ends of them."""

from itertools import product

import numpy as np
import pytest
from support import check, random_inputs, single_op
from support.layers import conv, layer, window
from support.programs import full_kernel_names

import nnkiln
from nnkiln.backends.llvm import backend
from nnkiln.backends.llvm.isa.avx2 import Avx2
from nnkiln.backends.llvm.isa.choice import runnable_isas
from nnkiln.backends.llvm.kernels.winograd_math import WHOLE_TRANSFORMS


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


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_a_thread_that_starts_within_a_block_works_out_its_input_products(threads, builds, monkeypatch):
    model = conv("int8 per channel", (1, 4, 4, 512), (400, 1, 1, 512))
    assert full_kernel_names(model, builds, threads)[-1].endswith("paired")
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
